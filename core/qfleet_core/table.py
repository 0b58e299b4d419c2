"""A table of Q-values that can stand wherever a Q-network does."""

import math

import torch
from torch import Tensor, nn

from qfleet_core.inputs import Stacks
from qfleet_core.layers import Noise
from qfleet_core.spec import Spec


class QTable(nn.Module):
    """One row for each Discrete state, or for each cell of a Box cut into `bins` a dimension."""

    q: Tensor
    """[cells, actions]"""
    edges: Tensor
    """[dimensions, bins − 1] Where each dimension is cut. The outer bins have no far edge."""
    strides: Tensor

    def __init__(self, spec: Spec, bins: int | None) -> None:
        super().__init__()
        self._first_state, self._binned = spec.first_state, bins is not None
        dimensions = math.prod(spec.frame_shape)
        cells = spec.states if bins is None else bins**dimensions
        assert cells is not None
        self.register_buffer("q", torch.zeros(cells, spec.actions))
        if bins is not None:
            self.register_buffer("edges", torch.zeros(dimensions, bins - 1))
            strides = bins ** torch.arange(dimensions - 1, -1, -1)
            self.register_buffer("strides", strides, persistent=False)

    def cells(self, stacks: Tensor) -> Tensor:
        """Each observation's row. [B, 1, *frame] as stored -> [B]"""
        observations = stacks.flatten(1)
        if not self._binned:
            return observations[:, 0].long() - self._first_state
        bins = (observations.float().unsqueeze(2) >= self.edges).sum(2)
        return (bins * self.strides).sum(1)

    def forward(self, stacks: Stacks, noise: Noise = None) -> Tensor:
        """Q-values. [B, 1, *frame] as stored -> [B, actions]"""
        lone = stacks[0] if isinstance(stacks, list) else stacks
        return self.q.index_select(0, self.cells(lone))
