"""The user's own network, standing wherever the built-in one does."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qfleet_core import kwargs
from qfleet_core.config_sections import NetworkConfig
from qfleet_core.errors import BadInputError
from qfleet_core.imports import explain, import_callable
from qfleet_core.inputs import Readers, Stacks
from qfleet_core.layers import Noise
from qfleet_core.spec import Spec
from qfleet_core.units import ValueScale

_EXACT_IN_FLOAT32 = 2**24


class OwnNetwork(nn.Module):
    """Makes `Network(shape, actions, **kwargs)`, and calls it with floats for Q-values.

    For a Dict or Tuple, the shape and the input are dicts, with an entry for each leaf.
    """

    quantiles = histogram = None

    def __init__(self, config: NetworkConfig, spec: Spec) -> None:
        super().__init__()
        self.spec = spec
        self.readers = Readers(spec, spec.leaves, config)
        make = import_callable(config.kind, "network.kind")
        shapes = self._arranged([reader.shape for reader in self.readers.each])
        self.own = kwargs.call(
            partial(make, shapes, spec.actions), config.kwargs, kwargs.tuple_parameters(make)
        )
        self.value_scale = ValueScale() if config.scale_values else None
        if not isinstance(self.own, nn.Module):
            raise BadInputError(
                f"network.kind={config.kind} should make a torch.nn.Module, and made a "
                f"{type(self.own).__name__}."
            )
        with torch.no_grad():  # lazy layers take their shapes
            self.eval()(blank_stacks(spec, 2))
        self.train()
        for tensor in (*self.own.parameters(), *self.own.buffers()):
            tensor.data = tensor.data.contiguous()

    def forward(self, stacks: Stacks, noise: Noise = None) -> Tensor:
        if self.training:  # dropout and BatchNorm stay out of passes that train nothing
            self.own.train(torch.is_grad_enabled())
        # Copies, because the user's layers may work in place, or `view` what they are given.
        inputs = [x.clone(memory_format=torch.contiguous_format) for x in self.readers.read(stacks)]
        q: Tensor = self.own(self._arranged(inputs))
        return q if self.value_scale is None else self.value_scale.forward(q)

    def returns(self, stacks: Stacks, fractions: Tensor | None, noise: Noise = None) -> Tensor:
        return self.forward(stacks).unsqueeze(1)

    def _arranged(self, values: list[Any]) -> Any:
        names = [".".join(map(str, leaf.path)) for leaf in self.spec.leaves]
        return dict(zip(names, values, strict=True)) if names != [""] else values[0]


def blank_stacks(spec: Spec, count: int) -> Tensor:
    return torch.zeros((count, *spec.stack_shape), dtype=getattr(torch, spec.dtype))


def check(config: NetworkConfig, spec: Spec, batch_size: int) -> None:
    """Refuses a network that could not be trained, copied to actors and saved."""
    try:
        with torch.random.fork_rng(devices=[]):
            fault = _fault(config, spec, batch_size)
    except BadInputError:
        raise
    except Exception as error:
        raise BadInputError(
            f"network.kind={config.kind} failed on {spec} with {explain(error)}. It is made as "
            "Network(shape, actions, **network.kwargs), and called with a batch of observations."
        ) from error
    if fault:
        raise BadInputError(f"network.kind={config.kind} {fault}.")


def _fault(config: NetworkConfig, spec: Spec, batch_size: int) -> str | None:
    config = config.model_copy(update={"scale_values": False})  # to see the output as it is
    network, twin = OwnNetwork(config, spec), OwnNetwork(config, spec)
    for name, tensor in network.own.state_dict().items():
        if not isinstance(tensor, Tensor):
            return f"keeps {name}, which is not a tensor. Only tensors are saved"
        if tensor.dtype != torch.float32 and (tensor.is_floating_point() or tensor.is_complex()):
            return f"has {name} as {tensor.dtype}. Make it float32"
        if not tensor.isfinite().all():
            return f"has NaN or infinity in {name}. Register it with persistent=False"
        if not tensor.is_floating_point() and (tensor.long().abs() > _EXACT_IN_FLOAT32).any():
            return f"has integers beyond {_EXACT_IN_FLOAT32:,} in {name}, and they travel as floats"
    for name, parameter in network.own.named_parameters():
        if not parameter.is_floating_point():
            return f"has {name} as a parameter of {parameter.dtype}. Make it a buffer"
    if not any(parameter.requires_grad for parameter in network.parameters()):
        return "has no parameter to train"

    def ones(count: int) -> list[Tensor]:
        return [torch.ones(count, spec.stack, *leaf.shape) for leaf in spec.leaves]

    for count, training in ((1, False), (min(batch_size, 3), True)):
        q, wanted = network.train(training)(ones(count)), (count, spec.actions)
        if not isinstance(q, Tensor) or q.shape != wanted or q.dtype != torch.float32:
            got = f"{q.dtype} {tuple(q.shape)}" if isinstance(q, Tensor) else type(q).__name__
            return f"should return float32 Q-values of shape {wanted}, and returned {got}"
    if not q.requires_grad:
        return "returns Q-values that have no gradient"
    q.sum().backward()
    twin.load_state_dict(network.state_dict())
    if not torch.allclose(copy.deepcopy(twin).eval()(ones(2)), network.eval()(ones(2))):
        return (
            "gives other Q-values when its weights are copied, so actors would not follow the "
            "learner. Register every random tensor as a buffer, and draw no noise in eval mode"
        )
    return None
