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
    if spec.masked and mask_name(spec) == "action_mask":
        ports.append(Port("action_mask", "bool", (spec.mask_size,)))
    return ports + _history(spec, "history")


def mask_name(spec: Spec) -> str:
    """The input that holds the mask. One that the network reads too is not asked for twice."""
    read = spec.mask_in_observation and any(x.path == ("action_mask",) for x in spec.leaves)
    return "observation.action_mask" if read else "action_mask"


def outputs_of(spec: Spec) -> list[Port]:
    shape = spec.combinations.shape if spec.combinations else ()
    ports = [Port("action", "int64", shape), Port("q_values", "float32", (spec.actions,))]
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
            pairs = zip(rows.split(sizes, 2), spec.leaves, strict=True)
            stacks = [part.reshape(-1, spec.stack, *leaf.shape) for part, leaf in pairs]
            later = [rows[:, 1:]]
        q, parts = self.q(stacks), spec.combinations
        if spec.masked:
            mask = inputs[[port.name for port in inputs_of(spec)].index(mask_name(spec))]
            allowed = mask.flatten(1).float()
            if parts:
                allowed = allowed[:, torch.from_numpy(parts.mask_entries)].amin(2)
            q = q.masked_fill(allowed == 0, -torch.inf)
        best = q.argmax(1)
        action = torch.from_numpy(parts.values).long()[best] if parts else best + spec.first_action
        return action, q, *later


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
