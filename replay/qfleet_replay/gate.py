"""The one place that decides when experience goes in and when batches come out."""

from qfleet_core.config import Config
from qfleet_core.records import CacheState, Draw, Packet, ReplayReport
from qfleet_replay.limiter import RateLimiter
from qfleet_replay.replay import Replay


class Gate:
    """Puts the rate limiter and `stop.env_steps` in front of the replay, and counts env steps.

    The packet that crosses the step limit is cut short, so a run ends on the very transition.
    """

    def __init__(self, config: Config, replay: Replay) -> None:
        self.replay = replay
        self._limiter = RateLimiter(config)
        self._limit = config.stop.env_steps
        self._prefetch = config.learner.prefetch_batches
        self.env_steps = 0
        self.weights_version = 0
        self._weight_lag = 0

    @property
    def may_insert(self) -> bool:
        return self._limiter.may_insert and self._room != 0

    @property
    def may_draw(self) -> bool:
        return self._limiter.batches_allowed > 0

    @property
    def exhausted(self) -> bool:
        """The step limit is reached, and every batch that it earned has been drawn."""
        return self._room == 0 and not self.may_draw

    def insert(self, packet: Packet) -> None:
        count = self.replay.insert(packet, self._room)
        self._limiter.inserted(count)
        self.env_steps += count
        self._weight_lag = max(0, self.weights_version - packet.weights_version)

    def draw(self, cache: CacheState) -> Draw:
        batches = min(self._prefetch, self._limiter.batches_allowed)
        self._limiter.sampled(batches)
        return self.replay.draw(batches, cache, self.env_steps)

    def report(self) -> ReplayReport:
        replay = self.replay
        return ReplayReport(
            env_steps=self.env_steps,
            replay_size=len(replay.store.keys),
            replay_bytes=replay.bytes,
            evicted_for_memory=replay.store.evicted_for_memory,
            stale_priorities=replay.stale_priorities,
            weight_lag_updates=self._weight_lag,
        )

    @property
    def _room(self) -> int | None:
        return None if self._limit is None else max(0, self._limit - self.env_steps)
