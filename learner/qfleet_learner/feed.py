"""From a draw of compressed chunks to batches of stacks on the learner's device."""

from collections.abc import Iterator
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from qfleet_core import chunks
from qfleet_core.config import Config
from qfleet_core.records import CacheState, Draw
from qfleet_core.spec import Array, Spec
from qfleet_learner.losses import importance_weights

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


class Feed:
    """Keeps each shard's newest chunks decoded in a ring, and gathers stacks from the rings.

    One tensor holds the rings, then room for one batch's misses, then a frame of zeros for padding.
    Draws must be read whole and in order, since each one moves the rings on.
    """

    def __init__(self, config: Config, spec: Spec, slots: int, device: torch.device) -> None:
        self._spec, self._device = spec, device
        self._shards, self._slots = config.shards, slots // config.shards
        self._batch_size = config.learner.batch_size
        self._beta = config.replay.importance_exponent if config.prioritised else None
        self._chunk_frames = config.chunk_frames
        self._span = spec.stack + config.learner.n_step
        self._scratch = slots * self._chunk_frames
        frames = self._scratch + self._batch_size * self._span + 1
        dtype = getattr(torch, spec.dtype)
        self._frames = torch.empty((frames, *spec.frame_shape), dtype=dtype, device=device)
        self._frames[-1] = 0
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
        return sum(map(len, self._held)) * self._chunk_frames * self._spec.frame_bytes

    def read(self, draw: Draw) -> Iterator[Batch]:
        """Takes in the draw's new chunks at once, and gathers each batch when it is asked for."""
        for part in draw.parts:
            for number, blob in enumerate(part.arrivals, part.held.stop - len(part.arrivals)):
                self._put(self._first_frame(part.shard, number), self._decode(blob))
            self._held[part.shard] = part.held
        return self._batches(draw)

    def _first_frame(self, shard: int, number: _Numbers) -> _Numbers:
        slot: _Numbers = shard * self._slots + number % max(self._slots, 1)
        return slot * self._chunk_frames

    def _batches(self, draw: Draw) -> Iterator[Batch]:
        shape = (sum(len(part.places) for part in draw.parts) // self._batch_size, self._batch_size)
        transitions = np.empty(shape, chunks.TRANSITION)
        starts, missed, probabilities = np.empty(shape, int), np.empty(shape, bool), np.ones(shape)
        blobs = np.empty(shape if any(part.misses for part in draw.parts) else 0, object)
        for part in draw.parts:
            numbers = part.transitions["chunk"]
            outside = (numbers < part.held.start) | (numbers >= part.held.stop)
            transitions.put(part.places, part.transitions)
            starts.put(
                part.places, self._first_frame(part.shard, numbers) + part.transitions["row"]
            )
            missed.put(part.places, outside)
            if part.probabilities is not None:
                probabilities.put(part.places, part.probabilities)
            for place, number in zip(part.places[outside], numbers[outside].tolist(), strict=True):
                blobs.flat[place] = part.misses[number]
        starts = np.where(missed, self._scratch + (missed.cumsum(1) - 1) * self._span, starts)
        positions = chunks.stack_positions(transitions, self._spec.stack)
        padding = len(self._frames) - 1
        rows = np.where(positions == chunks.PADDING, padding, positions + starts[:, None, :, None])

        indices = self._upload(rows.reshape(len(rows), -1), np.int64)
        actions = self._upload(transitions["action"], np.int64)
        rewards = self._upload(transitions["reward"], np.float32)
        discounts = self._upload(transitions["discount"], np.float32)
        weights = None
        if self._beta is not None:
            beta = self._beta.at(draw.env_steps)
            weights = self._upload(importance_weights(probabilities, beta), np.float32)

        for k in range(len(transitions)):
            if blobs.size:
                self._decode_misses(blobs[k][missed[k]], transitions["row"][k][missed[k]])
            stacks = self._frames.index_select(0, indices[k]).view(2, -1, *self._spec.stack_shape)
            weight = None if weights is None else weights[k]
            yield Batch(stacks[0], actions[k], rewards[k], discounts[k], stacks[1], weight)

    def _decode_misses(self, blobs: Array, rows: Array) -> None:
        span, spec = self._span, self._spec
        count = len(blobs) * span
        on_host = self._device.type == "cpu"
        needed = (
            self._frames.numpy()[self._scratch : self._scratch + count]
            if on_host
            else np.empty((count, *spec.frame_shape), spec.dtype)
        )
        for index, (blob, row) in enumerate(zip(blobs, rows.tolist(), strict=True)):
            needed[index * span : (index + 1) * span] = self._decode(blob)[row : row + span]
        if not on_host:
            self._put(self._scratch, needed)

    def _decode(self, blob: bytes) -> Array:
        return chunks.decompress(blob, self._spec, self._chunk_frames)

    def _put(self, start: int, frames: Array) -> None:
        place = self._frames[start : start + len(frames)]
        if self._device.type == "cpu":
            place.numpy()[:] = frames
        else:
            place.copy_(torch.tensor(frames))

    def _upload(self, values: Array, dtype: type[np.generic]) -> Tensor:
        return torch.from_numpy(values.astype(dtype)).to(self._device)
