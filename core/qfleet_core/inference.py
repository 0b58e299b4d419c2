"""A network that only acts: NumPy in, NumPy out."""

import torch
from torch import nn

from qfleet_core.networks import set_weights
from qfleet_core.records import Weights
from qfleet_core.spec import Array


class Inference:
    """Gives Q-values by the weights last loaded. Noisy layers are on only with a `noise_seed`."""

    def __init__(self, network: nn.Module, device: str = "cpu", noise_seed: int | None = None):
        self._network = network.to(device).eval().requires_grad_(False)
        self._device = device
        self._noise = (
            None if noise_seed is None else torch.Generator(device).manual_seed(noise_seed)
        )
        self.version = 0

    def load(self, weights: Weights) -> None:
        set_weights(self._network, weights)
        self.version = weights.version

    def __call__(self, stacks: Array) -> Array:
        """[B, stack, *frame] -> [B, actions]"""
        with torch.inference_mode():
            q = self._network(torch.from_numpy(stacks).to(self._device), self._noise)
        values: Array = q.cpu().numpy()
        return values
