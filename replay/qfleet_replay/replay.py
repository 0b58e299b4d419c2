"""The replay role. It keeps chunks compressed and never decodes a frame."""

import secrets

import numpy as np

from qfleet_core.config import Config
from qfleet_core.errors import DivergedError
from qfleet_core.records import CacheState, Draw, Packet, Priorities
from qfleet_core.spec import Array
from qfleet_replay.memory import table_bytes
from qfleet_replay.samplers import InOrderSampler, PrioritisedSampler, Sampler, UniformSampler
from qfleet_replay.store import Store

MAX_ARRIVALS = 4096
"""The most chunks that one draw adds to the learner's cache, so that a refill comes in pieces."""


class Replay:
    """Stores packets and draws batches. Nothing here waits: a `RateLimiter` says when to call."""

    def __init__(self, config: Config, budget_bytes: int, rng: np.random.Generator) -> None:
        capacity = config.replay.capacity
        self.id = secrets.randbits(62)
        self._batch_size = config.learner.batch_size
        self._table_bytes = table_bytes(capacity, config.prioritised)
        self.store = Store(capacity, budget_bytes - self._table_bytes)
        self.priorities = None
        self._sampler: Sampler
        if config.prioritised:
            self.priorities = PrioritisedSampler(capacity, config.replay.priority_exponent, rng)
            self._sampler = self.priorities
        else:
            self._sampler = UniformSampler(rng) if config.replay.enabled else InOrderSampler()
        self._sequences: dict[int, int] = {}
        self.stale_priorities = 0

    @property
    def bytes(self) -> int:
        return self._table_bytes + self.store.chunk_bytes

    def insert(self, packet: Packet, limit: int | None = None) -> int:
        """Stores up to `limit` transitions and says how many: none for a packet seen before.

        An actor sends a packet only once its last was accepted, so a retry is never newer.
        """
        transitions, errors = packet.transitions[:limit], packet.priorities[:limit]
        if packet.sequence <= self._sequences.get(packet.sender, 0) or not len(transitions):
            return 0
        _require_finite(errors, "an actor")
        self._sequences[packet.sender] = packet.sequence
        before = self.store.keys
        self.store.append(transitions, packet.chunks[: transitions["chunk"][-1] + 1])
        if self.priorities:
            self.priorities.follow(before, self.store.keys, errors)
        return len(transitions)

    def draw(self, batches: int, cache: CacheState, env_steps: int) -> Draw:
        """Samples batches, and brings the learner's cache up to the newest chunks."""
        store = self.store
        keys, probabilities = self._sampler.draw(store.keys, (batches, self._batch_size))
        transitions = store.get(keys)

        stored = store.chunk_numbers
        start = max(cache.held.stop, stored.start, stored.stop - cache.slots)
        stop = min(stored.stop, start + MAX_ARRIVALS)
        oldest = cache.held.start if start == cache.held.stop else start
        held = range(max(oldest, stop - cache.slots), stop)
        numbers = transitions["chunk"]
        missed = numbers[(numbers < held.start) | (numbers >= held.stop)]
        return Draw(
            replay_id=self.id,
            env_steps=env_steps,
            keys=keys,
            transitions=transitions,
            probabilities=probabilities,
            held=held,
            arrivals=[store.chunks[number] for number in range(start, stop)],
            misses={number: store.chunks[number] for number in missed.tolist()},
        )

    def update_priorities(self, update: Priorities) -> None:
        """Applies what is still of use, and counts the rest as stale."""
        assert self.priorities is not None
        _require_finite(update.errors, "the learner")
        live = (update.keys >= self.store.keys.start) & (update.replay_id == self.id)
        self.stale_priorities += int(live.size - live.sum())
        self.priorities.update(update.keys[live], update.errors[live])


def _require_finite(errors: Array, source: str) -> None:
    if not np.isfinite(errors).all():
        raise DivergedError(f"{source} sent priorities that are not finite")
