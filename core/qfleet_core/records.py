"""The messages that roles exchange."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from qfleet_core.spec import Array


@dataclass(frozen=True)
class Packet:
    """Actor to replay: one chunk from each environment, and the transitions in them."""

    sender: int
    """Names one life of one actor. With `sequence`, it tells a retry from new data."""
    sequence: int
    weights_version: int
    """The oldest weights that chose any of these actions."""
    chunks: list[bytes]
    transitions: Array
    """TRANSITION records, sorted by chunk. Every chunk has at least one."""
    priorities: Array
    """|TD error| of each transition, by the actor's own Q-values."""


class CacheState(NamedTuple):
    """The chunks of one shard that the learner holds decoded, and how many it has room for."""

    held: range
    slots: int


class Request(NamedTuple):
    """One shard's share of a draw."""

    places: Array
    """Where its samples go, among all the draw's batches laid end to end."""
    fractions: Array
    """For each sample, a point in [0, 1) along the shard's cumulative priority."""
    share: float
    """The shard's chance of being chosen."""
    cache: CacheState


@dataclass(frozen=True)
class Part:
    """A shard's answer: samples, with every chunk that they need and the learner lacks."""

    shard: int
    replay_id: int
    """Names one life of the shard. Keys mean nothing to another."""
    places: Array
    keys: Array
    transitions: Array
    probabilities: Array | None
    """Each sample's chance among all shards, or None if all are alike."""
    held: range
    """What the cache holds once it has taken in `arrivals`, which are the end of this range."""
    arrivals: list[bytes]
    misses: dict[int, bytes]
    """Sampled chunks outside `held`."""


class Draw(NamedTuple):
    """Replay to learner: several batches."""

    env_steps: int
    parts: list[Part]


@dataclass(frozen=True)
class Priorities:
    """Learner to shard: the new |TD error| of transitions that it trained on."""

    shard: int
    replay_id: int
    keys: Array
    errors: Array


class LearnerState(NamedTuple):
    """Both networks, the optimiser and the noise generator."""

    updates: int
    tensors: dict[str, Array]


class ReplayFile(NamedTuple):
    """One piece of a shard's checkpoint, ready to be written."""

    keys: range
    """The transitions that a segment holds; for the shard's state, all that were live."""
    is_segment: bool
    data: bytes


Layout = tuple[tuple[str, tuple[int, ...]], ...]
"""Names and shapes."""


@dataclass(frozen=True)
class Weights:
    """A network's parameters and buffers, as one float32 buffer."""

    version: int
    """How many updates made them."""
    flat: Array
    layout: Layout

    @classmethod
    def from_tensors(cls, version: int, tensors: dict[str, Array]) -> "Weights":
        flat = np.concatenate([tensor.ravel() for tensor in tensors.values()], dtype=np.float32)
        return cls(version, flat, tuple((name, t.shape) for name, t in tensors.items()))

    def tensors(self) -> dict[str, Array]:
        """Named views into the buffer."""
        views, start = {}, 0
        for name, shape in self.layout:
            stop = start + math.prod(shape)
            views[name] = self.flat[start:stop].reshape(shape)
            start = stop
        return views


@dataclass(frozen=True)
class Halved:
    """Learner to actors: weights whose large matrices are bfloat16, which NumPy holds as int16."""

    version: int
    arrays: dict[str, Array]

    def tensors(self) -> dict[str, Array]:
        return self.arrays


@dataclass(frozen=True)
class ActorReport:
    """What one actor did since its last report."""

    index: int
    scores: list[float]
    """True scores of the whole episodes that ended."""
    exploration: float
    """The mean ε, or the temperature."""
    busy_seconds: float
    steps: int = 0
    """Times that its environments have stepped, or as many of them as could soon."""
    packets: int = 0


@dataclass(frozen=True)
class LearnerReport:
    """The learner's totals, and its means since the last report (None without an update)."""

    updates: int
    samples: int
    device: str
    update_method: str | None
    cache_bytes: int
    busy_seconds: float
    loss: float | None = None
    q_mean: float | None = None
    td_error: float | None = None
    gradient_norm: float | None = None
    gradient_below_epsilon: float | None = None
    targets_beyond_bins: float | None = None
    gpu_busy: float | None = None
    gpu_used_bytes: float | None = None
    gpu_total_bytes: float | None = None


@dataclass(frozen=True)
class ReplayReport:
    """One shard's totals."""

    shard: int
    replay_size: int
    replay_bytes: int
    evicted_for_memory: int
    """Transitions that the memory budget, not the capacity, pushed out."""
    stale_priorities: int
    """Priority updates dropped because their transitions had gone."""
    age_seconds: float
    """Since the oldest transition was stored or restored."""
    busy_seconds: float
    """Since the last report."""


@dataclass(frozen=True)
class GateReport:
    env_steps: int
    weight_lag_updates: int
    """Updates between the newest weights and those behind the latest packet."""
    sampler_state: dict[str, Any] | None
    """The state of the generator that picks samples."""


@dataclass(frozen=True)
class Evaluation:
    """Whole episodes, played by one frozen policy."""

    weights_version: int
    scores: list[float]
    capped: int
    """Episodes cut off by one of `eval`'s limits or by the environment's own."""
    steps: int
    busy_seconds: float

    @property
    def mean(self) -> float:
        return math.fsum(self.scores) / len(self.scores)
