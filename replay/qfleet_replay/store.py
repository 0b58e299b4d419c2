"""Transitions and their compressed chunks, first in and first out."""

from bisect import bisect_left
from collections.abc import Iterator

import numpy as np

from qfleet_core.chunks import TRANSITION
from qfleet_core.spec import Array

CHUNK_OVERHEAD_BYTES = 160
"""What Python spends on a chunk beyond its data: the bytes object, its number and a dict entry."""


def ring_runs(keys: range, capacity: int) -> Iterator[tuple[slice, slice]]:
    """The one or two runs of slots that consecutive keys fill, each with its part of `keys`."""
    start = keys.start % capacity
    before_wrap = min(len(keys), capacity - start)
    yield slice(start, start + before_wrap), slice(0, before_wrap)
    if before_wrap < len(keys):
        yield slice(0, len(keys) - before_wrap), slice(before_wrap, len(keys))


class Store:
    """A transition's key is its place in the order of arrival, so no key is used twice.

    Chunks are numbered likewise. A chunk is dropped with the last of its transitions.
    """

    def __init__(self, capacity: int, max_chunk_bytes: int) -> None:
        self.capacity = capacity
        self._max_chunk_bytes = max_chunk_bytes
        self._transitions = np.zeros(capacity, TRANSITION)
        self.chunks: dict[int, bytes] = {}
        self.keys = range(0)
        self.chunk_numbers = range(0)
        self.chunk_bytes = 0
        self.evicted_for_memory = 0

    def get(self, keys: Array) -> Array:
        return self._transitions.take(keys % self.capacity)

    def start_at(self, key: int, chunk_number: int) -> None:
        """Makes an empty store go on from where a saved one began."""
        self.keys, self.chunk_numbers = range(key, key), range(chunk_number, chunk_number)

    def append(self, transitions: Array, chunks: list[bytes]) -> None:
        """Adds transitions whose `chunk` is a position in `chunks`, evicting the oldest to fit."""
        first_chunk = self.chunk_numbers.stop
        self.chunks.update(enumerate(chunks, first_chunk))
        self.chunk_numbers = range(self.chunk_numbers.start, first_chunk + len(chunks))
        self.chunk_bytes += sum(map(len, chunks)) + CHUNK_OVERHEAD_BYTES * len(chunks)

        stop = self.keys.stop + len(transitions)
        kept = transitions[-self.capacity :]
        for slots, part in ring_runs(range(stop - len(kept), stop), self.capacity):
            self._transitions[slots] = kept[part]
            self._transitions["chunk"][slots] += first_chunk
        self.keys = range(self.keys.start, stop)
        self.evict_before(stop - self.capacity)
        if self.chunk_bytes > self._max_chunk_bytes:
            self._evict_for_memory()

    def evict_before(self, key: int) -> None:
        self.keys = range(max(self.keys.start, key), self.keys.stop)
        oldest = self._oldest_chunk()
        while self.chunk_numbers.start < oldest:
            self._drop_chunk()

    def _oldest_chunk(self) -> int:
        return int(self._transitions["chunk"][self.keys.start % self.capacity])

    def _drop_chunk(self) -> None:
        self.chunk_bytes -= len(self.chunks.pop(self.chunk_numbers.start)) + CHUNK_OVERHEAD_BYTES
        self.chunk_numbers = self.chunk_numbers[1:]

    def _evict_for_memory(self) -> None:
        while self.chunk_bytes > self._max_chunk_bytes and len(self.chunk_numbers) > 1:
            self._drop_chunk()
        numbers, oldest = self._transitions["chunk"], self.chunk_numbers.start
        gone = bisect_left(self.keys, oldest, key=lambda key: numbers[key % self.capacity])
        self.keys = self.keys[gone:]
        self.evicted_for_memory += gone
