"""What lets a network learn alike in any units. The statistics are buffers, so they travel with
the weights: to every actor, into each policy and checkpoint, and into an exported graph.
"""

import torch
from torch import Tensor, nn

_LEAST_SCALE = 1e-30
"""The scale of a feature that has not varied yet. Any larger guess would assume units."""
_MEMORY_BATCHES = 4096
"""Statistics weigh all batches alike up to this many, and then forget the oldest."""
_SEEN_LIMIT, _UNSEEN_LIMIT = 5.0, 10.0
"""No feature just seen is further than the first from zero, and none ever beyond the second."""
_REWARD_LIMIT = 10.0
"""No reward that is trained on is more than this many times the scale of values."""


class Moments(nn.Module):
    """A running mean and standard deviation."""

    mean: Tensor
    scale: Tensor
    batches: Tensor

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("scale", torch.ones(shape))
        self.register_buffer("batches", torch.zeros(()))

    def absorb(self, mean: Tensor, variance: Tensor, least_scale: Tensor, batches: int) -> None:
        """Takes in the float64 moments of new samples, which stand for so many batches."""
        share = batches / (self.batches.double() + batches)
        shift = mean - self.mean
        earlier = self.scale.double().square() + share * shift.square()
        scale = torch.lerp(earlier, variance, share).sqrt()
        self.scale.copy_(scale.maximum(least_scale).clamp_min(_LEAST_SCALE))
        self.mean.copy_(self.mean + share * shift)
        self.batches.add_(batches).clamp_max_(_MEMORY_BATCHES)


class Standardiser(Moments):
    """Gives each feature of a leaf zero mean and unit variance.

    The features along `pooled`, which are a picture's height and width, share their statistics.
    """

    def __init__(self, shape: tuple[int, ...], pooled: tuple[int, ...] = ()) -> None:
        super().__init__(shape)
        self._axes = (0, *pooled)

    def forward(self, x: Tensor, centre: Tensor | None = None) -> Tensor:
        """[..., *leaf], likewise. `centre` takes the mean's place."""
        mean, scale = self.mean if centre is None else centre, self.scale
        if x.dtype != mean.dtype:
            mean, scale = mean.to(x.dtype), scale.to(x.dtype)
        return (x - mean).div_(scale).clamp_(-_UNSEEN_LIMIT, _UNSEEN_LIMIT)

    def observe(self, x: Tensor, batches: int) -> None:
        """x: [B, *leaf]"""
        x = x.double()
        mean = x.mean(self._axes, keepdim=True)
        squares = (x - mean).square_()
        reach = squares.amax(self._axes, keepdim=True).sqrt_()
        variance = squares.mean(self._axes, keepdim=True)
        self.absorb(mean[0], variance[0], reach[0] / _SEEN_LIMIT, batches)


class ValueScale(Moments):
    """Turns a network's outputs into values, by the root mean square of the rewards.

    The mean stays zero. Nothing bootstrapped enters the scale, so it cannot feed on itself.
    """

    def forward(self, outputs: Tensor) -> Tensor:
        return outputs * self.scale

    def observe(self, rewards: Tensor, batches: int) -> None:
        """Before they are trained on, so that a first large reward never meets a tiny scale."""
        squares = rewards.double().square()
        least = squares.max().sqrt() / _REWARD_LIMIT
        self.absorb(self.mean.double(), squares.mean(), least, batches)
