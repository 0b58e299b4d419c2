"""Which of the stored transitions to train on."""

from typing import Protocol

import numpy as np

from qfleet_core.spec import Array
from qfleet_replay.store import ring_runs
from qfleet_replay.sum_tree import SumTree

PRIORITY_FLOOR = 1e-6
"""Added to every |TD error|, so that each transition can still be drawn."""


class Sampler(Protocol):
    def mass(self, live: range) -> float:
        """The sum of the live transitions' sampling weights."""

    def find(self, live: range, fractions: Array) -> tuple[Array, Array | None]:
        """The keys at these fractions of the mass, and their chances unless all are alike."""


class UniformSampler:
    def mass(self, live: range) -> float:
        return len(live)

    def find(self, live: range, fractions: Array) -> tuple[Array, None]:
        offsets = (fractions * len(live)).astype(np.int64)
        return live.start + np.minimum(offsets, len(live) - 1), None


class InOrderSampler:
    """No replay: each transition once."""

    def __init__(self) -> None:
        self.next = 0

    def mass(self, live: range) -> float:
        return len(live)

    def find(self, live: range, fractions: Array) -> tuple[Array, None]:
        start = max(self.next, live.start)
        self.next += len(fractions)
        # Wraps round only if the memory budget has evicted transitions before their turn.
        return live.start + (start - live.start + np.arange(len(fractions))) % len(live), None


class PrioritisedSampler:
    """Proportional prioritisation (Schaul et al.)."""

    def __init__(self, capacity: int, exponent: float) -> None:
        self._capacity, self._exponent = capacity, exponent
        self.tree = SumTree(capacity)

    def mass(self, live: range) -> float:
        return self.tree.total

    def find(self, live: range, fractions: Array) -> tuple[Array, Array]:
        total = self.tree.total
        slots = self.tree.find(fractions * total)
        return live.start + (slots - live.start) % self._capacity, self.tree.leaves[slots] / total

    def get_run(self, keys: range) -> Array:
        return np.concatenate([self.tree.leaves[at] for at, _ in ring_runs(keys, self._capacity)])

    def follow(self, before: range, live: range, errors: Array) -> None:
        """Follows an insert that moved the live keys. `errors` are those of the newest keys."""
        added = range(max(before.stop, live.start), live.stop)
        cleared = range(before.start, min(before.stop, live.start))
        if live.start <= before.stop:  # every new key is kept, and overwrites its slot
            cleared = range(max(cleared.start, live.stop - self._capacity), cleared.stop)
        self.set_run(cleared, np.zeros(len(cleared)))
        self.set_run(added, self._weights(errors[len(errors) - len(added) :]))

    def set_run(self, keys: range, weights: Array) -> None:
        for slots, part in ring_runs(keys, self._capacity):
            self.tree.set_run(slots.start, weights[part])

    def update(self, keys: Array, errors: Array) -> None:
        self.tree.set(keys % self._capacity, self._weights(errors))

    def _weights(self, errors: Array) -> Array:
        return (errors.astype(np.float64) + PRIORITY_FLOOR) ** self._exponent
