"""Speeding an update step up, as far as it still agrees with the plain float32 one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from qfleet_core.precision import VALUE_TOLERANCE
from qfleet_learner.capture import Recorder, captured
from qfleet_learner.feed import Batch, mapped
from qfleet_learner.optimiser import part_for
from qfleet_learner.update import UpdateStep

_BFLOAT16_TOLERANCE = {"values": VALUE_TOLERANCE, "gradient": 0.5, "movement": 0.7}
"""Rounding flips some ReLUs and argmaxes. A wrong kernel gives a distance near 1, or NaN."""
_GRAPH_TOLERANCE = {"values": 0.02, "gradient": 0.1, "movement": 0.2}
"""The kernels are the same, but they may add in another order."""


def speed_up(
    step: UpdateStep, batch: Batch, dtype: torch.dtype, record: Recorder | None
) -> list[str]:
    """Tries bfloat16 and then a graph on a real batch, keeps each that passes, and describes both.

    The trials leave no trace in the networks, the optimiser or the generator.
    """
    notes, eager = ["float32"], step.descend
    if dtype == torch.float32 and not record:
        return notes
    # Recorded on one batch and tried on another, so that an input fixed in the graph shows.
    other = mapped(batch, lambda tensor: tensor.roll(1, 0))
    unit = step.online.value_scale.scale if step.online.value_scale else 1
    other = other._replace(rewards=batch.rewards + unit, discounts=batch.discounts / 2)
    wanted = _effects(step, other)

    def trial(switch_on: Callable[[], None], tolerances: dict[str, float]) -> str | None:
        """Says what is wrong with a speed-up. One that passes is the next one's standard."""
        # A failed capture can leave its generator unusable.
        spare = torch.Generator(step.generator.device).set_state(step.generator.get_state())
        try:
            with _undone(step):
                switch_on()
            found = _effects(step, other)
        except RuntimeError as error:
            step.generator = spare
            return str(error).partition("\n")[0]
        if not (fault := _disagreement(found, wanted, tolerances)):
            wanted.update(found)
        return fault

    def capture() -> None:
        assert record is not None
        step.optimiser.learning_rate.zero_()
        step.descend = captured(eager, batch, step.generator, record)

    if dtype != torch.float32:
        if fault := trial(lambda: step.compute_in(dtype), _BFLOAT16_TOLERANCE):
            step.compute_in(torch.float32)
        notes = ["float32", f"bfloat16 refused ({fault})"] if fault else ["bfloat16"]
    if record:
        if fault := trial(capture, _GRAPH_TOLERANCE):
            step.descend = eager
        notes.append(f"graph refused ({fault})" if fault else "graph")
    return notes


def _effects(step: UpdateStep, batch: Batch) -> dict[str, Tensor]:
    """What an update does. It is run twice, because a graph must also be right when repeated."""
    with _undone(step):
        adam, before = step.optimiser, step.online_flat.clone()
        adam.learning_rate.zero_()
        adam.mean.zero_()
        step.descend(batch)
        adam.learning_rate.fill_(1e-4)
        _, priorities, metrics = step.descend(batch)
        values = torch.cat([priorities, *(each for each in metrics.values() if each.dim())])
        effects = {"values": values, "movement": step.online_flat - before}
        # Layer by layer, because the head's gradient would hide a wrong one in the torso.
        for name, parameter in step.online.named_parameters():
            if parameter.dim() > 1:
                effects[f"gradient of {name}"] = part_for(parameter, adam.mean).clone()
        return effects


def _disagreement(
    found: dict[str, Tensor], wanted: dict[str, Tensor], tolerances: dict[str, float]
) -> str | None:
    for name, right in wanted.items():
        distance, length = (found[name] - right).norm(), right.norm()
        if not distance <= tolerances[name.partition(" ")[0]] * length:
            return f"{name} off by {float(distance / length):.0%}"
    return None


@contextmanager
def _undone(step: UpdateStep) -> Iterator[None]:
    tensors = [step.online_flat, step.target_flat, *step.optimiser.tensors]
    saved, noise = [tensor.clone() for tensor in tensors], step.generator.get_state()
    try:
        yield
    finally:
        for tensor, value in zip(tensors, saved, strict=True):
            tensor.copy_(value)
        step.generator.set_state(noise)
