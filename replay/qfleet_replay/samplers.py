"""Which of the stored transitions to train on."""

from typing import Protocol

import numpy as np

from qfleet_core.spec import Array
from qfleet_replay.store import ring_runs
from qfleet_replay.sum_tree import SumTree

PRIORITY_FLOOR = 1e-6
"""Added to every |TD error|, so that each transition can still be drawn."""


class Sampler(Protocol):
    def draw(self, live: range, shape: tuple[int, int]) -> tuple[Array, Array | None]:
        """Keys of shape [batches, batch size], and their probabilities unless all are alike."""


class UniformSampler:
    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng

    def draw(self, live: range, shape: tuple[int, int]) -> tuple[Array, None]:
        return self._rng.integers(live.start, live.stop, shape), None


class InOrderSampler:
    """No replay: each transition once."""

    def __init__(self) -> None:
        self._next = 0

    def draw(self, live: range, shape: tuple[int, int]) -> tuple[Array, None]:
        count = shape[0] * shape[1]
        start = max(min(self._next, live.stop - count), live.start)
        self._next = start + count
        return live.start + (start - live.start + np.arange(count).reshape(shape)) % len(live), None


class PrioritisedSampler:
    """Proportional prioritisation, stratified within each batch (Schaul et al.)."""

    def __init__(self, capacity: int, exponent: float, rng: np.random.Generator) -> None:
        self._capacity, self._exponent, self._rng = capacity, exponent, rng
        self.tree = SumTree(capacity)

    def draw(self, live: range, shape: tuple[int, int]) -> tuple[Array, Array]:
        total = self.tree.total
        slots = self.tree.find((np.arange(shape[1]) + self._rng.random(shape)) * (total / shape[1]))
        keys = live.start + (slots - live.start) % self._capacity
        return keys, self.tree.leaves[slots] / total

    def follow(self, before: range, live: range, errors: Array) -> None:
        """Follows an insert that moved the live keys. `errors` are those of the newest keys."""
        added = range(max(before.stop, live.start), live.stop)
        # Slots that the new keys overwrite need no clearing.
        cleared = range(max(before.start, live.stop - self._capacity), min(before.stop, live.start))
        self.set_run(cleared, np.zeros(len(cleared)))
        self.set_run(added, self._weights(errors[len(errors) - len(added) :]))

    def set_run(self, keys: range, weights: Array) -> None:
        for slots, part in ring_runs(keys, self._capacity):
            self.tree.set_run(slots.start, weights[part])

    def update(self, keys: Array, errors: Array) -> None:
        self.tree.set(keys % self._capacity, self._weights(errors))

    def _weights(self, errors: Array) -> Array:
        return (errors.astype(np.float64) + PRIORITY_FLOOR) ** self._exponent
