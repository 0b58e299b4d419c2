"""Q-learning on a table (Watkins), and the bins that give continuous observations one."""

import numpy as np

from qfleet_core.records import LearnerState
from qfleet_core.spec import Array

_NO_REAL_BOUND = 1e6  # many environments write the largest float32 for "unbounded"


def bin_edges(low: Array, high: Array, seen: Array, bins: int) -> Array:
    """Cuts each of D dimensions into equal bins. [D], [D], [N, D] -> [D, bins − 1]

    A dimension spans its declared bounds, and where it has none, the observations `seen`. If those
    take both signs, as a velocity does, the span is centred on zero so that no bin mixes them.
    """
    least, most = seen.min(0), seen.max(0)
    reach, signed = np.maximum(-least, most), (least < 0) & (most > 0)
    low = np.where(low > -_NO_REAL_BOUND, low, np.where(signed, -reach, least))
    high = np.where(high < _NO_REAL_BOUND, high, np.where(signed, reach, most))
    edges: Array = low[:, None] + (high - low)[:, None] * np.arange(1, bins) / bins
    return edges


def hopeful_value(mean_reward: float, gamma: float, steps: int) -> float:
    """What the mean reward would add up to over `steps`, or 0 if it is a cost.

    A table that starts here tries every action. One that starts below what any action earns
    keeps to the first that it tried.
    """
    horizon = steps if gamma == 1 else min(steps, 1 / (1 - gamma))
    return max(0.0, mean_reward) * horizon


class TableLearner:
    """Moves Q(s, a) toward r + discount × max Q(s′), by 1/√n of the way on its nth visit."""

    def __init__(self, cells: int, actions: int, start: float) -> None:
        self.q = np.full((cells, actions), start)
        self._visits = np.zeros(self.q.shape, np.int64)
        self.updates = 0

    def state(self) -> LearnerState:
        return LearnerState(self.updates, {"q": self.q.copy(), "visits": self._visits.copy()})

    def restore(self, state: LearnerState) -> None:
        """A single number stands for every entry."""
        self.updates = state.updates
        self.q[:], self._visits[:] = state.tensors["q"], state.tensors["visits"]

    def update(
        self, cells: Array, actions: Array, rewards: Array, discounts: Array, next_cells: Array
    ) -> None:
        """Learns from [B] transitions, one after another: several may share an entry."""
        targets = rewards + discounts * self.q[next_cells].max(1)
        for cell, action, target in zip(cells.tolist(), actions.tolist(), targets, strict=True):
            self._visits[cell, action] += 1
            error = target - self.q[cell, action]
            self.q[cell, action] += error / self._visits.item(cell, action) ** 0.5
        self.updates += len(targets)

    def learned(self) -> Array:
        """The table, with zeros for the cells in which no action was ever taken."""
        return np.where(self._visits.any(1, keepdims=True), self.q, 0)
