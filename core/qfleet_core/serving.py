"""A policy as one pure function of tensors, which is what an exported graph computes."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from qfleet_core.networks import set_weights
from qfleet_core.policy import q_module
from qfleet_core.saved_policy import SavedPolicy
from qfleet_core.spec import Spec


class Port(NamedTuple):
    """An input or output. Its shape leaves out the batch axis, which comes first."""

    name: str
    dtype: str
    shape: tuple[int, ...]


def inputs_of(spec: Spec) -> list[Port]:
    ports = [Port(x.name, "int64" if x.states else x.dtype, x.shape) for x in spec.leaves]
    ports += [Port("action_mask", "bool", (spec.actions,))] * spec.masked
    return ports + _history(spec, "history")


def outputs_of(spec: Spec) -> list[Port]:
    ports = [Port("action", "int64", ()), Port("q_values", "float32", (spec.actions,))]
    return ports + _history(spec, "next_history")


def _history(spec: Spec, name: str) -> list[Port]:
    width = sum(math.prod(leaf.shape) for leaf in spec.leaves)
    return [Port(name, "float32", (spec.stack - 1, width))] * (spec.stack > 1)


class Served(nn.Module):
    """Takes `inputs_of(spec)` and gives `outputs_of(spec)`."""

    def __init__(self, saved: SavedPolicy) -> None:
        super().__init__()
        self.spec, self.q = saved.info.spec, q_module(saved.info)
        set_weights(self.q, saved.weights)
        self.eval().requires_grad_(False)
        for module in list(self.modules()):
            for name in list(getattr(module, "parametrizations", ())):
                parametrize.remove_parametrizations(module, name)
            for name, child in module.named_children():
                if type(child) is nn.AdaptiveMaxPool2d and not child.return_indices:
                    setattr(module, name, _SlicedMaxPool(child).eval())

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        spec = self.spec
        stacks, later = [x.float().unsqueeze(1) for x in inputs[: len(spec.leaves)]], []
        if spec.stack > 1:
            sizes = [math.prod(leaf.shape) for leaf in spec.leaves]
            newest = [x.reshape(-1, 1, size) for x, size in zip(stacks, sizes, strict=True)]
            rows = torch.cat([inputs[-1], torch.cat(newest, 2)], 1)
            parts = zip(rows.split(sizes, 2), spec.leaves, strict=True)
            stacks = [part.reshape(-1, spec.stack, *leaf.shape) for part, leaf in parts]
            later = [rows[:, 1:]]
        q = self.q(stacks)
        if spec.masked:
            q = q.masked_fill(~inputs[len(spec.leaves)], -torch.inf)
        return q.argmax(1) + spec.first_action, q, *later


class _SlicedMaxPool(nn.Module):
    """Adaptive max pooling, for which ONNX has no operator, as a maximum over each window."""

    def __init__(self, pool: nn.AdaptiveMaxPool2d) -> None:
        super().__init__()
        size = pool.output_size
        self._counts = size if isinstance(size, tuple) else (size, size)

    def forward(self, x: Tensor) -> Tensor:
        for axis, wanted in zip((-2, -1), self._counts, strict=True):
            length = x.shape[axis]
            count = wanted or length
            windows = [(i * length // count, -(-(i + 1) * length // count)) for i in range(count)]
            x = torch.cat([x.narrow(axis, a, b - a).amax(axis, True) for a, b in windows], axis)
        return x
