"""From a draw of compressed chunks to batches of stacks on the learner's device."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from qfleet_core import chunks
from qfleet_core.config import Config
from qfleet_core.records import CacheState, Draw, Part
from qfleet_core.spec import Array, Spec
from qfleet_learner import staging
from qfleet_learner.losses import importance_weights

MAX_TRANSFER_BYTES = 2**22
"""Arrivals go to the device in pieces of this size, whose memory is soon used again."""

_Numbers = TypeVar("_Numbers", int, Array)


class Batch(NamedTuple):
    observations: Tensor
    """[B, stack, *frame], in the stored dtype."""
    actions: Tensor
    rewards: Tensor
    discounts: Tensor
    next_observations: Tensor
    weights: Tensor | None
    """Importance weights, unless sampling was uniform."""


def mapped(batch: Batch, change: Callable[[Tensor], Tensor]) -> Batch:
    return Batch._make(None if tensor is None else change(tensor) for tensor in batch)


class Feed:
    """Keeps each shard's newest chunks decoded in a ring, and gathers stacks from the rings.

    Draws must be read whole and in order, since each one moves the rings on. All batches share the
    memory of their stacks: clone whatever must outlive the request for the next batch.
    """

    def __init__(self, config: Config, spec: Spec, slots: int, device: torch.device) -> None:
        self._spec, self._device = spec, device
        self._shards, self._slots = config.shards, slots // config.shards
        self._batch_size = size = config.learner.batch_size
        self._beta = config.replay.importance_exponent if config.prioritised else None
        self._chunk_frames = config.chunk_frames
        self._chunk_bytes = config.chunk_frames * spec.frame_bytes

        width = math.prod(spec.frame_shape)
        rings = (max(slots, 1), self._chunk_frames, width)
        self._rings = staging.allocate(rings, spec.dtype, device)
        # Row i is the stack that begins at frame i, so that a stack is gathered in one piece.
        self._windows = self._rings.view(-1).unfold(0, spec.stack * width, width)
        self._stacks = staging.allocate((2, size, spec.stack * width), spec.dtype, device)
        self._rows, self._frames = self._stacks.flatten(0, 1), self._stacks.view(-1, width)
        self._on_host = staging.writable_by_host(self._stacks)
        self._now, self._next = self._stacks.view(2, size, *spec.stack_shape)
        self._decoded = memoryview(bytearray(self._chunk_bytes))
        self.forget()

    def forget(self) -> None:
        """Empties the cache. A restored replay gives old chunk numbers to new chunks."""
        self._held = [range(0)] * self._shards

    @property
    def state(self) -> list[CacheState]:
        return [CacheState(held, self._slots) for held in self._held]

    @property
    def used_bytes(self) -> int:
        """How much of the rings is in use."""
        return sum(map(len, self._held)) * self._chunk_bytes

    def read(self, draw: Draw) -> Iterator[Batch]:
        """Takes in the draw's new chunks at once, and gathers each batch when it is asked for."""
        for part in draw.parts:
            self._take_in(part)
        return self._batches(draw)

    def _slot(self, shard: int, number: _Numbers) -> _Numbers:
        slot: _Numbers = shard * self._slots + number % max(self._slots, 1)
        return slot

    def _take_in(self, part: Part) -> None:
        blobs, most = part.arrivals, max(1, MAX_TRANSFER_BYTES // self._chunk_bytes)
        while blobs:
            number = part.held.stop - len(blobs)
            count = min(len(blobs), most, self._slots - number % self._slots)
            first = self._slot(part.shard, number)
            with staging.filling(self._rings[first : first + count]) as run:
                for place, blob in zip(run, blobs[:count], strict=True):
                    chunks.decompress(blob, place.data.cast("B"))
            blobs = blobs[count:]
        self._held[part.shard] = part.held

    def _batches(self, draw: Draw) -> Iterator[Batch]:
        shape = (sum(len(part.places) for part in draw.parts) // self._batch_size, self._batch_size)
        transitions = np.empty(shape, chunks.TRANSITION)
        slots, missed, probabilities = np.empty(shape, int), np.empty(shape, bool), np.ones(shape)
        blobs = np.empty(shape if any(part.misses for part in draw.parts) else 0, object)
        for part in draw.parts:
            numbers = part.transitions["chunk"]
            outside = (numbers < part.held.start) | (numbers >= part.held.stop)
            transitions.put(part.places, part.transitions)
            slots.put(part.places, self._slot(part.shard, numbers))
            missed.put(part.places, outside)
            if part.probabilities is not None:
                probabilities.put(part.places, part.probabilities)
            if part.misses:
                blobs.put(part.places, np.fromiter(map(part.misses.get, numbers.tolist()), object))
        starts = chunks.stack_starts(transitions)
        padding = chunks.stack_padding(transitions, self._spec.stack)

        windows = self._upload(starts + self._chunk_frames * slots[:, None], torch.int64)
        actions = self._upload(transitions["action"], torch.int64)
        rewards = self._upload(transitions["reward"], torch.float32)
        discounts = self._upload(transitions["discount"], torch.float32)
        weights = None
        if self._beta is not None:
            beta = self._beta.at(draw.env_steps)
            weights = self._upload(importance_weights(probabilities, beta), torch.float32)

        for k in range(len(transitions)):
            (rest,) = missed[k].nonzero()
            if self._on_host and 2 * len(rest) > self._batch_size:
                rest = np.arange(self._batch_size)  # a gather would mostly be overwritten
            else:
                torch.index_select(self._windows, 0, windows[k].view(-1), out=self._rows)
            if len(rest):
                sources = map(self._chunk, blobs[k, rest], slots[k, rest].tolist())
                self._copy_singly(sources, starts[k][:, rest], rest)
            self._pad(padding[k].ravel())
            weight = None if weights is None else weights[k]
            yield Batch(self._now, actions[k], rewards[k], discounts[k], self._next, weight)

    def _chunk(self, blob: bytes | None, slot: int) -> memoryview:
        """The bytes of a missed chunk, valid until the next call, or else of a cached one."""
        if blob is None:
            cached: memoryview = self._rings.numpy()[slot].data.cast("B")
            return cached
        chunks.decompress(blob, self._decoded)
        return self._decoded

    def _copy_singly(self, sources: Iterator[memoryview], starts: Array, places: Array) -> None:
        """Gives these places in the batch their stacks from these chunks. starts: [2, places]"""
        if self._on_host:
            self._cut_out(sources, starts, self._stacks.numpy(), places)
            return
        stacks = self._stacks.new_empty((2, len(places), self._stacks.shape[2]))
        with staging.filling(stacks) as staged:
            self._cut_out(sources, starts, staged, np.arange(len(places)))
        self._stacks.index_copy_(1, self._upload(places, torch.int64), stacks)

    def _cut_out(
        self, sources: Iterator[memoryview], starts: Array, stacks: Array, places: Array
    ) -> None:
        """Copies each chunk's two stacks to `stacks[:, place]` while the CPU's cache holds it."""
        size = self._spec.stack * self._spec.frame_bytes
        now, following = (half.data.cast("B") for half in stacks)
        offsets = (places * size).tolist(), *(starts * self._spec.frame_bytes).tolist()
        for chunk, place, first, second in zip(sources, *offsets, strict=True):
            now[place : place + size] = chunk[first : first + size]
            following[place : place + size] = chunk[second : second + size]

    def _pad(self, counts: Array) -> None:
        """Zeroes so many frames at the start of each of the batch's stacks. counts: [2 B]"""
        (stacks,) = counts.nonzero()
        if not len(stacks):
            return
        which, positions = (np.arange(self._spec.stack) < counts[stacks, None]).nonzero()
        frames = stacks[which] * self._spec.stack + positions
        if self._on_host:  # where torch would fill them element by element
            self._frames.numpy()[frames] = 0
        else:
            self._frames.index_fill_(0, self._upload(frames, torch.int64), 0)

    def _upload(self, values: Array, dtype: torch.dtype) -> Tensor:
        return staging.upload(values, dtype, self._device)
