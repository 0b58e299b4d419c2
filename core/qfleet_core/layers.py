"""Building blocks of Q-networks."""

import math

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

from qfleet_core.kernels import linear

Noise = torch.Generator | None
"""The source of a noisy layer's noise. None switches the noise off."""


def noise_term(
    x: Tensor, weight_sigma: Tensor, bias_sigma: Tensor, noise_in: Tensor, noise_out: Tensor
) -> Tensor:
    """What factorised Gaussian noise adds to a linear layer (Fortunato et al., Noisy Networks).

    x, noise_in: [..., I]; weight_sigma: [O, I]; bias_sigma: [O]; noise_out: [..., O]. The noisy
    matrix is never built, so each row can have noise of its own.
    """

    def shaped(noise: Tensor) -> Tensor:
        return noise.sign() * noise.abs().sqrt()

    return linear(x * shaped(noise_in).to(x.dtype), weight_sigma, bias_sigma) * shaped(noise_out)


def cosine_features(fractions: Tensor, count: int) -> Tensor:
    """cos(π i τ) for i = 1..count (Dabney et al., Implicit Quantile Networks).

    [B, N] -> [B, N, count]
    """
    frequencies = torch.arange(1, count + 1, device=fractions.device) * math.pi
    return torch.cos(fractions.unsqueeze(-1) * frequencies)


def dueling(value: Tensor, advantages: Tensor, axis: int = -1) -> Tensor:
    """Q = V + A − mean A (Wang et al., Dueling Networks). `axis` has 1 value and A advantages."""
    return advantages + (value - advantages.mean(axis, keepdim=True))


class Conv(nn.Conv2d):
    """A convolution in the dtype of its input. The weights stay float32."""

    def forward(self, x: Tensor) -> Tensor:
        assert self.bias is not None
        y: Tensor = self._conv_forward(x, self.weight.to(x.dtype), self.bias.to(x.dtype))
        return y


class Dense(nn.Linear):
    """A linear layer with optional noise and, if it is hidden, optional LayerNorm and a ReLU.

    It gives float32. Only a hidden layer multiplies in the dtype of its input.
    """

    def __init__(
        self, inputs: int, outputs: int, *, hidden: bool, norm: bool = False, noisy: bool = False
    ) -> None:
        super().__init__(inputs, outputs)
        self.hidden, self.noisy = hidden, noisy
        self.norm = nn.LayerNorm(outputs) if norm else None
        if noisy:
            sigma = 0.5 / math.sqrt(inputs)
            self.weight_sigma = nn.Parameter(torch.full((outputs, inputs), sigma))
            self.bias_sigma = nn.Parameter(torch.full((outputs,), sigma))

    def forward(self, x: Tensor, noise: Noise = None) -> Tensor:
        x = x if self.hidden else x.float()
        y = linear(x, self.weight, self.bias).float()
        if self.noisy and noise is not None:
            # One draw a sample, shared by its quantiles.
            shape = (len(x), *[1] * (x.dim() - 2), self.in_features + self.out_features)
            draws = torch.randn(shape, generator=noise, device=x.device)
            noise_in, noise_out = draws.split([self.in_features, self.out_features], -1)
            y = y + noise_term(x, self.weight_sigma, self.bias_sigma, noise_in, noise_out)
        if self.norm is not None:
            y = self.norm(y)
        return y.relu_() if self.hidden else y


class PositionBias(nn.Module):
    """Adds a learned number to each of a feature map's `size` elements."""

    _GAIN = 4
    """Each place is seldom the one that matters, so it learns faster than a shared bias."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(size))

    def forward(self, x: Tensor) -> Tensor:
        _, channels, height, width = x.shape
        bias = (self._GAIN * self.bias).to(x.dtype).view(1, height, width, channels)
        return x + bias.permute(0, 3, 1, 2)


class ResidualConv(Conv):
    """x + ReLU(a padded 3×3 convolution of x)"""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x).relu_()


class Residual(nn.Module):
    """Impala's residual block (Espeholt et al.), with spectral norm as in Beyond The Rainbow."""

    def __init__(self, channels: int, normalised: bool) -> None:
        super().__init__()
        convolutions: list[nn.Module] = [Conv(channels, channels, 3, padding=1) for _ in "12"]
        self.first, self.second = map(spectral_norm, convolutions) if normalised else convolutions

    def forward(self, x: Tensor) -> Tensor:
        change: Tensor = self.second(self.first(x.relu()).relu_())
        return x + change
