"""From an observation and its action mask to a frame, for training, evaluation and policies."""

from typing import Any

import numpy as np

from qfleet_core.errors import BadInputError
from qfleet_core.spec import Array, Leaf, Spec

_FEW_STATES = 16
"""Up to this many are checked several times quicker without NumPy."""


class MisfitError(BadInputError):
    """An observation or a mask is not what the spec describes."""


def pick(observation: Any, leaf: Leaf) -> Array:
    """A leaf's numbers, in whatever shape they came."""
    try:
        for key in leaf.path:
            observation = observation[key]
    except (LookupError, TypeError):
        raise MisfitError(f"{leaf.name} is missing") from None
    try:
        values = np.asarray(observation)
    except ValueError:
        raise MisfitError(f"{leaf.name} is ragged, and should have shape {leaf.shape}") from None
    if values.dtype.kind not in "fiub":
        raise MisfitError(f"{leaf.name} should be numbers, and is {observation!r:.60}")
    return values


class Encoder:
    """Copies whatever it is given, so an environment may reuse its buffers."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._ranges = {leaf.path: np.array(leaf.states).T for leaf in spec.leaves if leaf.states}

    def write(self, frames: Array, row: int, observation: Any, mask: Any = None) -> bool:
        """Fills `frames[row]`, and says whether the mask allows any action.

        No mask, and one that allows nothing, are both stored as allowing everything.
        """
        spec = self._spec
        if not spec.packed:
            frames[row] = self._checked(observation, spec.leaves[0])
            return True
        frame = frames[row]
        for leaf, place in zip(spec.packed, spec.places, strict=False):
            frame[place].view(leaf.dtype)[:] = self._checked(observation, leaf).ravel()
        if not spec.masked:
            return True
        mask = mask_in(observation) if spec.mask_in_observation else mask
        barred = np.False_ if mask is None else barred_by(mask, spec)
        playable = bool(np.count_nonzero(barred) < spec.actions)  # far quicker than `all`
        frame[spec.places[-1]] = barred if playable else 0
        return playable

    def _checked(self, observation: Any, leaf: Leaf) -> Array:
        values = pick(observation, leaf)
        if values.shape != leaf.shape:
            if values.size != 1 or leaf.shape not in ((), (1,)):
                raise MisfitError(
                    f"{leaf.name} has shape {values.shape}, but its space has shape {leaf.shape}"
                )
            values = values.reshape(leaf.shape)
        if leaf.states:
            self._check_states(values, leaf)
        elif leaf.dtype == "uint8" and values.dtype.char not in "B?":
            wrong = (values < 0) | (values > np.int64(255)) | (values != values.round())
            if wrong.any():
                first = f"{values[wrong].flat[0]:g}".replace("nan", "NaN")
                raise MisfitError(
                    f"{leaf.name} holds {first}, but its space is whole numbers "
                    "from 0 to 255. qfleet scales them itself"
                )
        return values

    def _check_states(self, values: Array, leaf: Leaf) -> None:
        flat = values.ravel()
        if len(flat) <= _FEW_STATES:
            for value, (first, count) in zip(flat.tolist(), leaf.states, strict=True):
                if not first <= value < first + count or value % 1:
                    break
            else:
                return
        firsts, counts = self._ranges[leaf.path]
        wrong = (flat < firsts) | (flat >= firsts + counts) | (flat % 1 != 0)
        if wrong.any():
            first, count = leaf.states[at := int(wrong.argmax())]
            raise MisfitError(
                f"{leaf.name} holds {flat[at]:g}, which is not a state: its states are {first} to "
                f"{first + count - 1}"
            )


def mask_in(observation: Any) -> Any:
    try:
        return observation["action_mask"]
    except (LookupError, TypeError):
        raise MisfitError("observation.action_mask is missing") from None


def barred_by(mask: Any, spec: Spec) -> Array:
    """True for each action that `mask` forbids. -> [actions]"""
    parts = spec.combinations
    in_pieces = parts and isinstance(mask, tuple | list) and len(mask)
    values = np.hstack(mask) if in_pieces else np.ravel(mask)
    if values.shape == (spec.mask_size,) and values.dtype.kind in "fiub":
        barred: Array = np.logical_not(values)
        if values.dtype.kind == "b" or np.count_nonzero(values == 1) == np.count_nonzero(values):
            return np.asarray(barred[parts.mask_entries].any(1)) if parts else barred
    entries = "values of the action's parts" if parts else "actions"
    raise MisfitError(
        f"action_mask should be a 0 or a 1 for each of the {spec.mask_size} {entries}, and is "
        f"{mask!r:.80}"
    )


def forbidden(spec: Spec, frames: Any) -> Any:
    """The actions that each frame forbids, as an array or a tensor, or None if there are no masks.

    [..., *frame] -> [..., actions]
    """
    return frames[..., spec.places[-1]] != 0 if spec.masked else None


def floats(spec: Spec, frames: Array) -> Array:
    """Every number in some frames that could be NaN or infinite."""
    if not spec.packed:
        return frames if spec.dtype == "float32" else frames[:0]
    size = sum(leaf.bytes for leaf in spec.packed if leaf.dtype == "float32")
    return frames[..., :size].view(np.float32)


def without(q: Array, barred: Array | None) -> Array:
    """Q-values, with −∞ for forbidden actions."""
    return q if barred is None else np.where(barred, -np.inf, q)
