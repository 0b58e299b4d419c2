"""From a draw of compressed chunks to batches of stacks on the learner's device."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qfleet_core import chunks
from qfleet_core.config import Config
from qfleet_core.records import CacheState, Draw
from qfleet_core.spec import Array, Spec
from qfleet_learner.losses import importance_weights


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
    """Keeps the newest chunks decoded in a ring, and gathers stacks from it.

    One tensor holds the ring, then room for one batch's misses, then a frame of zeros for padding.
    Draws must be read whole and in order, since each one moves the ring on.
    """

    def __init__(self, config: Config, spec: Spec, slots: int, device: torch.device) -> None:
        self._spec, self._device, self.slots = spec, device, slots
        self._beta = config.replay.importance_exponent
        self._chunk_frames = config.chunk_frames
        self._span = spec.stack + config.learner.n_step
        self._scratch = slots * self._chunk_frames
        frames = self._scratch + config.learner.batch_size * self._span + 1
        dtype = getattr(torch, spec.dtype)
        self._frames = torch.empty((frames, *spec.frame_shape), dtype=dtype, device=device)
        self._frames[-1] = 0
        self._held = range(0)

    @property
    def state(self) -> CacheState:
        return CacheState(self._held, self.slots)

    @property
    def bytes(self) -> int:
        """How much of the ring is in use."""
        return len(self._held) * self._chunk_frames * self._spec.frame_bytes

    def read(self, draw: Draw) -> Iterator[Batch]:
        """Takes in the draw's new chunks at once, and gathers each batch when it is asked for."""
        for number, blob in enumerate(draw.arrivals, draw.held.stop - len(draw.arrivals)):
            self._put(number % self.slots * self._chunk_frames, self._decode(blob))
        self._held = draw.held
        return self._batches(draw)

    def _batches(self, draw: Draw) -> Iterator[Batch]:
        transitions, numbers = draw.transitions, draw.transitions["chunk"]
        missed = (numbers < draw.held.start) | (numbers >= draw.held.stop)
        starts = np.where(
            missed,
            self._scratch + (missed.cumsum(1) - 1) * self._span,
            numbers % max(self.slots, 1) * self._chunk_frames + transitions["row"],
        )
        positions = chunks.stack_positions(transitions, self._spec.stack)
        padding = len(self._frames) - 1
        rows = np.where(positions == chunks.PADDING, padding, positions + starts[:, None, :, None])

        indices = self._upload(rows.reshape(len(rows), -1), np.int64)
        actions = self._upload(transitions["action"], np.int64)
        rewards = self._upload(transitions["reward"], np.float32)
        discounts = self._upload(transitions["discount"], np.float32)
        weights = None
        if draw.probabilities is not None:
            beta = self._beta.at(draw.env_steps)
            weights = self._upload(importance_weights(draw.probabilities, beta), np.float32)

        for k in range(len(transitions)):
            if draw.misses:
                self._decode_misses(transitions[k][missed[k]], draw.misses)
            stacks = self._frames.index_select(0, indices[k]).view(2, -1, *self._spec.stack_shape)
            weight = None if weights is None else weights[k]
            yield Batch(stacks[0], actions[k], rewards[k], discounts[k], stacks[1], weight)

    def _decode_misses(self, transitions: Array, blobs: dict[int, bytes]) -> None:
        span, spec = self._span, self._spec
        count = len(transitions) * span
        on_host = self._device.type == "cpu"
        needed = (
            self._frames.numpy()[self._scratch : self._scratch + count]
            if on_host
            else np.empty((count, *spec.frame_shape), spec.dtype)
        )
        places = zip(transitions["chunk"].tolist(), transitions["row"].tolist(), strict=True)
        for index, (number, row) in enumerate(places):
            needed[index * span : (index + 1) * span] = self._decode(blobs[number])[
                row : row + span
            ]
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
