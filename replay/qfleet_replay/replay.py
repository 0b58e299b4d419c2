"""The replay role: one shard. It keeps chunks compressed and never decodes a frame."""

import secrets

import numpy as np

from qfleet_core.config import Config
from qfleet_core.errors import DivergedError
from qfleet_core.records import Packet, Part, Priorities, ReplayReport, Request
from qfleet_core.spec import Array
from qfleet_replay.memory import table_bytes
from qfleet_replay.meter import Meter, timed
from qfleet_replay.samplers import InOrderSampler, PrioritisedSampler, Sampler, UniformSampler
from qfleet_replay.store import Store

MAX_ARRIVALS = 4096
"""The most chunks that one draw adds to the learner's cache, so that a refill comes in pieces."""


class Replay:
    """Stores packets and answers requests. Nothing here waits: the `Gate` says when to call.

    `budget_bytes`, like the capacity, is that of all shards together.
    """

    def __init__(self, config: Config, budget_bytes: int, shard: int = 0) -> None:
        capacity = len(range(shard, config.replay.capacity, config.shards))
        self._shard, self._id = shard, secrets.randbits(62)
        self._table_bytes = table_bytes(capacity, config.prioritised)
        self.store = Store(capacity, budget_bytes // config.shards - self._table_bytes)
        self.priorities = None
        self.sampler: Sampler = UniformSampler() if config.replay.enabled else InOrderSampler()
        if config.prioritised:
            self.priorities = PrioritisedSampler(capacity, config.replay.priority_exponent)
            self.sampler = self.priorities
        self._sequences: dict[int, int] = {}
        self.stale_priorities = 0
        self.meter = Meter()

    @property
    def mass(self) -> float:
        return self.sampler.mass(self.store.keys)

    def claim(self, packet: Packet) -> bool:
        """True the first time that a packet is seen, and False for a retry.

        An actor sends a packet only once its last was accepted, so a retry is never the newer.
        """
        if packet.sequence <= self._sequences.get(packet.sender, 0):
            return False
        self._sequences[packet.sender] = packet.sequence
        return True

    @timed
    def insert(self, packet: Packet, count: int | None = None) -> None:
        """Stores the packet, or its first `count` transitions."""
        transitions, errors = packet.transitions[:count], packet.priorities[:count]
        _require_finite(errors, "an actor")
        before = self.store.keys
        self.store.append(transitions, packet.chunks[: transitions["chunk"][-1] + 1])
        if self.priorities:
            self.priorities.follow(before, self.store.keys, errors)

    @timed
    def draw(self, request: Request) -> Part:
        """Samples, and brings the learner's cache up to the newest chunks."""
        store, cache = self.store, request.cache
        keys, chances = self.sampler.find(store.keys, request.fractions)
        transitions = store.get(keys)

        stored = store.chunk_numbers
        start = max(cache.held.stop, stored.start, stored.stop - cache.slots)
        stop = min(stored.stop, start + MAX_ARRIVALS)
        oldest = cache.held.start if start == cache.held.stop else start
        held = range(max(oldest, stop - cache.slots), stop)
        numbers = transitions["chunk"]
        missed = numbers[(numbers < held.start) | (numbers >= held.stop)]
        return Part(
            shard=self._shard,
            replay_id=self._id,
            places=request.places,
            keys=keys,
            transitions=transitions,
            probabilities=None if chances is None else chances * request.share,
            held=held,
            arrivals=[store.chunks[number] for number in range(start, stop)],
            misses={number: store.chunks[number] for number in missed.tolist()},
        )

    @timed
    def update_priorities(self, update: Priorities) -> None:
        """Applies what is still of use, and counts the rest as stale."""
        assert self.priorities is not None
        _require_finite(update.errors, "the learner")
        live = (update.keys >= self.store.keys.start) & (update.replay_id == self._id)
        self.stale_priorities += int(live.size - live.sum())
        self.priorities.update(update.keys[live], update.errors[live])

    def report(self) -> ReplayReport:
        return ReplayReport(
            shard=self._shard,
            replay_size=len(self.store.keys),
            replay_bytes=self._table_bytes + self.store.chunk_bytes,
            evicted_for_memory=self.store.evicted_for_memory,
            stale_priorities=self.stale_priorities,
            age_seconds=self.meter.age_seconds(self.store.keys),
            busy_seconds=self.meter.take_busy_seconds(),
        )


def _require_finite(errors: Array, source: str) -> None:
    if not np.isfinite(errors).all():
        raise DivergedError(f"{source} sent priorities that are not finite")
