"""Optimising on one flat buffer, so that a step is a few kernels however many layers there are."""

from collections.abc import Collection

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from qfleet_core.config_sections import LearnerConfig
from qfleet_learner import muon

_BETA_2 = 0.999
_FAR_BELOW = 0.1


def flatten(network: nn.Module, leading: Collection[str] = ()) -> Tensor:
    """Moves a network's parameters, then its float buffers, into one tensor, and returns that.

    The parameters named in `leading` come first.
    """
    named = sorted(network.named_parameters(), key=lambda pair: pair[0] not in leading)
    tensors: list[Tensor] = [parameter for _, parameter in named]
    tensors += [buffer for buffer in network.buffers() if buffer.dtype == torch.float32]
    sizes = [tensor.numel() for tensor in tensors]
    flat = tensors[0].new_empty(sum(sizes))
    for tensor, part in zip(tensors, flat.split(sizes), strict=True):
        tensor.data = part.as_strided(tensor.shape, tensor.stride()).copy_(tensor.detach())
    return flat


def part_for(parameter: Tensor, moments: Tensor) -> Tensor:
    """The view of one of the optimiser's flat tensors that belongs to a flattened parameter."""
    return moments.as_strided(parameter.shape, parameter.stride(), parameter.storage_offset())


class FlatOptimiser:
    """Clips the gradient, then takes Muon's step in `matrices` and fused Adam's in the rest.

    `flatten` must have put the network in `flat`, with those matrices leading.
    """

    def __init__(
        self,
        config: LearnerConfig,
        network: nn.Module,
        flat: Tensor,
        matrices: Collection[str] = (),
    ) -> None:
        self._config, named = config, dict(network.named_parameters())
        self._weights = flat[: sum(parameter.numel() for parameter in named.values())]
        self._gradient = torch.zeros_like(self._weights)
        self._decay = torch.zeros_like(self._weights) if config.weight_decay else None
        for parameter in named.values():
            parameter.grad = part_for(parameter, self._gradient)
            if self._decay is not None and parameter.requires_grad:
                part_for(parameter, self._decay).fill_(config.weight_decay)
        self.mean = torch.zeros_like(self._weights)
        self.variance = torch.zeros_like(self._weights)
        self.steps = flat.new_zeros(())
        self.learning_rate = flat.new_zeros(())
        """On the device, where a captured step reads it anew each time."""
        self.tensors = [self._gradient, self.mean, self.variance, self.steps]
        self.dtype = torch.float32
        """What Muon multiplies in."""

        state, start = (self._weights, self._gradient, self.mean, self.variance), 0
        self._matrices = []
        for matrix in (named[name] for name in named if name in matrices):
            place = slice(start, start := start + matrix.numel())
            self._matrices.append([each[place].view(len(matrix), -1) for each in state[:3]])
        self._rest = [each[start:] for each in state]
        self._layers = [p for name, p in named.items() if p.dim() > 1 and name not in matrices]

    def step(self) -> Tensor:
        """Applies and clears the gradient, and returns its norm before clipping."""
        config, norm = self._config, self._gradient.dot(self._gradient).sqrt_()
        longest = config.max_gradient_norm
        excess = (norm / longest).clamp_min_(1) if longest else None
        if self._decay is not None:
            self._weights.addcmul_(self._weights * self._decay, self.learning_rate, value=-1)
        for weights, gradient, momentum in self._matrices:
            clipped = gradient if excess is None else gradient.div_(excess)
            muon.step(weights, clipped, momentum, self.learning_rate, self.dtype)
        weights, gradient, mean, variance = self._rest
        adam(
            [weights],
            [gradient],
            [mean],
            [variance],
            [],
            [self.steps],
            fused=True,
            grad_scale=excess,
            amsgrad=False,
            beta1=0.9,
            beta2=_BETA_2,
            lr=self.learning_rate,
            weight_decay=0.0,
            eps=config.adam_epsilon,
            maximize=False,
        )
        self._gradient.zero_()
        return norm

    def share_below_epsilon(self) -> Tensor:
        """The most of any layer's gradient that lies far below Adam's ε, and so hardly moves it.

        Each weight counts by its gradient's size, so that dead units raise no alarm.
        """
        unbiased = (1 - _BETA_2**self.steps).sqrt()
        threshold, shares = _FAR_BELOW * self._config.adam_epsilon * unbiased, [0 * unbiased]
        for layer in self._layers:
            sizes = part_for(layer, self.variance).sqrt()
            shares.append((sizes * (sizes < threshold)).sum() / sizes.sum().clamp_min(1e-30))
        return torch.stack(shares).max()
