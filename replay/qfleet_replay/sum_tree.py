"""Sampling in proportion to weights that keep changing."""

import numpy as np

from qfleet_core.spec import Array

TOP_LEVELS = 11
"""Levels that one running sum replaces, since each level costs several NumPy calls."""


class SumTree:
    """Float64 binary trees side by side in one array, under a running sum of their roots.

    Parents are recomputed from their children, so that none drifts.
    """

    def __init__(self, capacity: int) -> None:
        depth = (capacity - 1).bit_length()
        self._levels, self._first_leaf = max(0, depth - TOP_LEVELS), 1 << depth
        self._first_root = self._first_leaf >> self._levels
        self._nodes = np.zeros(2 * self._first_leaf)
        self.leaves = self._nodes[self._first_leaf : self._first_leaf + capacity]
        self._roots = self._nodes[self._first_root : 2 * self._first_root]

    @staticmethod
    def bytes_for(capacity: int) -> int:
        return 16 << (capacity - 1).bit_length()

    @property
    def total(self) -> float:
        return float(self._roots.sum())

    def set(self, indices: Array, weights: Array) -> None:
        """Sets scattered leaves. Of repeated indices, the last counts."""
        nodes, at = self._nodes, indices + self._first_leaf
        nodes[at] = weights
        for _ in range(self._levels):
            sums = nodes.take(at) + nodes.take(at ^ 1)
            at >>= 1
            nodes[at] = sums

    def set_run(self, start: int, weights: Array) -> None:
        """Sets consecutive leaves, which is much cheaper."""
        if not len(weights):
            return
        nodes, low = self._nodes, start + self._first_leaf
        high = low + len(weights)
        nodes[low:high] = weights
        for _ in range(self._levels):
            low, high = low >> 1, (high + 1) >> 1
            left, right = nodes[2 * low : 2 * high : 2], nodes[2 * low + 1 : 2 * high : 2]
            np.add(left, right, out=nodes[low:high])

    def find(self, masses: Array) -> Array:
        """The leaf on which each cumulative mass falls. Rounding never leads to an empty one."""
        ends = self._roots.cumsum()
        roots = np.minimum(ends.searchsorted(masses, "right"), ends.searchsorted(ends[-1]))
        masses = masses - np.append(0, ends).take(roots)
        nodes, at = self._nodes, roots + self._first_root
        for _ in range(self._levels):
            at <<= 1
            left = nodes.take(at)
            go_right = (masses >= left) & (nodes.take(at + 1) > 0)
            masses -= left * go_right
            at += go_right
        leaves: Array = at - self._first_leaf
        return leaves
