"""A policy as one pure function of tensors, which is what an exported graph computes."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from qfleet_core.agent import Agent, advance, blank_memory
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
    return ports + memory_of(spec)


def mask_name(spec: Spec) -> str:
    """The input that holds the mask. One that the network reads too is not asked for twice."""
    read = spec.mask_in_observation and any(x.path == ("action_mask",) for x in spec.leaves)
    return "observation.action_mask" if read else "action_mask"


def outputs_of(spec: Spec) -> list[Port]:
    shape = spec.combinations.shape if spec.combinations else ()
    ports = [Port("action", "int64", shape), Port("q_values", "float32", (spec.actions,))]
    return ports + memory_of(spec, "next_")


def memory_of(spec: Spec, prefix: str = "") -> list[Port]:
    """The agent's memory. In a graph, a frame is one row of floats: each leaf in turn."""
    frames = torch.zeros(1, sum(math.prod(leaf.shape) for leaf in spec.leaves))
    parts = blank_memory(spec, frames).items()
    return [Port(prefix + name, "float32", tuple(part.shape[1:])) for name, part in parts]


class Served(nn.Module):
    """Takes `inputs_of(spec)` and gives `outputs_of(spec)`."""

    def __init__(self, saved: SavedPolicy) -> None:
        super().__init__()
        agent = Agent(saved.info.network, saved.info.spec, 1)
        agent.load(saved.weights)
        self.spec, self.q = saved.info.spec, agent.network
        self.eval()
        for module in list(self.modules()):
            for name in list(getattr(module, "parametrizations", ())):
                parametrize.remove_parametrizations(module, name)
            for name, child in module.named_children():
                if type(child) is nn.AdaptiveMaxPool2d and not child.return_indices:
                    setattr(module, name, _SlicedMaxPool(child).eval())

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        spec, parts = self.spec, self.spec.combinations
        given = {port.name: x for port, x in zip(inputs_of(spec), inputs, strict=True)}
        sizes = {leaf: math.prod(leaf.shape) for leaf in spec.leaves}

        def q_of(stacks: Tensor) -> Tensor:
            pairs = zip(stacks.split([*sizes.values()], 2), sizes, strict=True)
            q: Tensor = self.q([x.reshape(-1, spec.stack, *leaf.shape) for x, leaf in pairs])
            return q

        frames = torch.cat([given[x.name].float().reshape(-1, n) for x, n in sizes.items()], 1)
        q, memory = advance(q_of, frames, {port.name: given[port.name] for port in memory_of(spec)})
        if spec.masked:
            allowed = given[mask_name(spec)].flatten(1).float()
            if parts:
                allowed = allowed[:, torch.from_numpy(parts.mask_entries)].amin(2)
            q = q.masked_fill(allowed == 0, -torch.inf)
        best = q.argmax(1)
        action = torch.from_numpy(parts.values).long()[best] if parts else best + spec.first_action
        return action, q, *memory.values()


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
