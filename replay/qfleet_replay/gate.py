"""The one place, for all shards, that decides when experience goes in and what comes out."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from qfleet_core.config import Config
from qfleet_core.records import CacheState, GateReport, Request
from qfleet_core.seeds import Stream, generator
from qfleet_replay.limiter import RateLimiter


class Gate:
    """Applies the rate limiter and `stop.env_steps`, counts env steps, and splits draws.

    The packet that crosses the step limit is cut short, so a run ends on the very transition.
    """

    def __init__(self, config: Config) -> None:
        self.limiter = RateLimiter(config)
        self._limit = config.stop.env_steps
        self._learner = config.learner
        self._rng = generator(config.seed, Stream.REPLAY)
        self.env_steps = 0
        self.weights_version = 0
        self._weight_lag = 0

    def resume(self, env_steps: int, stored: int, sampler_state: dict[str, Any] | None) -> None:
        """Goes on from a run's count, with `stored` transitions restored and no credit."""
        self.env_steps = max(env_steps, stored)  # the count may be a moment older than the replay
        self.limiter.restart(stored)
        if sampler_state:
            self._rng.bit_generator.state = sampler_state

    @property
    def may_insert(self) -> bool:
        return self.limiter.may_insert and not self._at_limit

    @property
    def may_draw(self) -> bool:
        return self.limiter.batches_allowed > 0

    @property
    def exhausted(self) -> bool:
        """The step limit is reached, and every batch that it earned has been drawn."""
        return self._at_limit and not self.may_draw

    def admit(self, transitions: int, weights_version: int) -> int:
        """Counts a packet in, and says how many of its transitions to store."""
        if self._limit is not None:
            transitions = min(transitions, self._limit - self.env_steps)
        self.limiter.inserted(transitions)
        self.env_steps += transitions
        self._weight_lag = max(0, self.weights_version - weights_version)
        return transitions

    def grant(self, masses: Sequence[float], caches: Sequence[CacheState]) -> dict[int, Request]:
        """Spends credit on the next batches, and says which shard supplies which sample.

        The shards' priorities are laid end to end, and each batch takes one point from each of
        `batch_size` equal stretches. So sampling is as it would be from one replay.
        """
        size = self._learner.batch_size
        batches = min(self._learner.prefetch_batches, self.limiter.batches_allowed)
        self.limiter.sampled(batches)
        points = ((np.arange(size) + self._rng.random((batches, size))) / size).ravel()
        requests, low, total = {}, 0.0, sum(masses)
        filled = [shard for shard, mass in enumerate(masses) if mass]
        for shard in filled:
            share = masses[shard] / total
            high = np.inf if shard == filled[-1] else low + share
            places = np.flatnonzero((points >= low) & (points < high))
            requests[shard] = Request(places, (points[places] - low) / share, share, caches[shard])
            low = high
        return requests

    def report(self) -> GateReport:
        return GateReport(self.env_steps, self._weight_lag, dict(self._rng.bit_generator.state))

    @property
    def _at_limit(self) -> bool:
        return self._limit is not None and self.env_steps >= self._limit
