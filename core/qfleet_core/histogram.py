"""A value as a histogram, learned by cross-entropy (HL-Gauss: Farebrother et al., Stop Regressing).

The bins are evenly spaced in asinh(value), so they are narrow near zero and still reach far.
"""

import math

import torch
from torch import Tensor, nn

LIMIT = 100.0
"""Values are held between ± this: what rewards of 1 add up to at γ = 0.99."""
_SPARE_BINS = 3
"""Beyond the limit on each side, for the tails."""
_SPREAD_BINS = 0.8
_PRIOR_SLOPE = 3.0


class Histogram(nn.Module):
    places: Tensor
    values: Tensor
    prior: Tensor

    def __init__(self, bins: int) -> None:
        super().__init__()
        width = 2 * math.asinh(LIMIT) / (bins - 1 - 2 * _SPARE_BINS)
        self._spread = _SPREAD_BINS * width
        places = (torch.arange(bins) - (bins - 1) / 2) * width
        # For a normal x, the mean of sinh(x) is sinh(μ) exp(σ² / 2).
        values = places.sinh() * math.exp(-(self._spread**2) / 2)
        # Added to the logits, or the far bins would swamp an untrained network's values.
        prior = -_PRIOR_SLOPE * places.abs()
        for name, tensor in {"places": places, "values": values, "prior": prior}.items():
            self.register_buffer(name, tensor, persistent=False)

    def mean(self, logits: Tensor) -> Tensor:
        """[..., bins] -> [...]"""
        return logits.softmax(-1) @ self.values

    def around(self, values: Tensor) -> Tensor:
        """The bell of probabilities whose mean is each value. [...] -> [..., bins]"""
        centres = values.clamp(-LIMIT, LIMIT).asinh().unsqueeze(-1)
        exponents = ((self.places - centres) / self._spread).square_().mul_(-0.5)
        # The floor keeps the tails above float32's denormals, on which a CPU is slow.
        return exponents.clamp_min_(-40).softmax(-1)
