"""A table of Q-values that can stand wherever a Q-network does."""

import math

import torch
from torch import Tensor, nn

from qfleet_core.inputs import Stacks, split
from qfleet_core.layers import Noise
from qfleet_core.spec import Spec


class QTable(nn.Module):
    """One row for each combination of categories, or each cell of a Box cut into `bins` a side."""

    q: Tensor
    """[cells, actions]"""
    edges: Tensor
    """[dimensions, bins − 1] Where each dimension is cut. The outer bins have no far edge."""
    firsts: Tensor
    strides: Tensor

    def __init__(self, spec: Spec, bins: int | None) -> None:
        super().__init__()
        self._spec, self._binned = spec, bins is not None
        if bins is None:
            firsts, counts = zip(*spec.categories, strict=True)
            self.register_buffer("firsts", torch.tensor(firsts), persistent=False)
        else:
            counts = (bins,) * math.prod(spec.frame_shape)
        self.register_buffer("q", torch.zeros(math.prod(counts), spec.actions))
        if bins is not None:
            self.register_buffer("edges", torch.zeros(len(counts), bins - 1))
        strides = [math.prod(counts[index + 1 :]) for index in range(len(counts))]
        self.register_buffer("strides", torch.tensor(strides), persistent=False)

    def cells(self, stacks: Stacks) -> Tensor:
        """Each observation's row, the last dimension changing fastest. [B, 1, *frame] -> [B]"""
        values = torch.cat([leaf.flatten(1) for leaf in split(self._spec, stacks)], 1)
        if self._binned:
            indices = (values.float().unsqueeze(2) >= self.edges).sum(2)
        else:
            indices = values.long() - self.firsts
        return (indices * self.strides).sum(1)

    def forward(self, stacks: Stacks, noise: Noise = None) -> Tensor:
        """Q-values. [B, 1, *frame] as stored -> [B, actions]"""
        return self.q.index_select(0, self.cells(stacks))
