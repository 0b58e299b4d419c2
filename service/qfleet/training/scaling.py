"""How many actors a run should have."""

import math

from qfleet.runs.status import Status
from qfleet_core.config import Config

_TARGET_BUSY = 0.85
SETTLE_SECONDS = 12.0
"""A little over the window of the busy shares, so that they show only the present count."""


def balanced_count(actors: int, actors_busy: float, learner_busy: float) -> int:
    """The count that keeps the learner fed and no actor idle. It at most doubles at a time."""
    if learner_busy < _TARGET_BUSY - 0.1 and actors_busy > _TARGET_BUSY:
        return math.ceil(actors * min(2.0, _TARGET_BUSY / max(learner_busy, 0.01)))
    # What the learner would use if it never waited, with room to spare.
    needed = actors * actors_busy / max(learner_busy, 0.01) / _TARGET_BUSY
    return max(1, min(actors, math.ceil(needed)))


class AutoScaler:
    """Decides `actors.count=auto`."""

    def __init__(self, config: Config) -> None:
        self._config, self._most = config.actors, config.most_actors
        self._steady_since = 0.0

    def wanted(self, status: Status, cores: int) -> int:
        # Warm-up, a restore and actors that are still starting all say nothing about the balance.
        if status.actors != status.actors_wanted or not status.updates or status.recovering:
            self._steady_since = status.train_seconds
        if status.train_seconds - self._steady_since < SETTLE_SECONDS:
            return status.actors_wanted
        count = balanced_count(status.actors, status.actors_busy, status.learner_busy)
        most = self._config.max_count or (cores - 1) // self._config.threads
        count = max(self._config.min_count, min(count, most, self._most))
        if count != status.actors_wanted:
            self._steady_since = status.train_seconds
        return count

    def stay_below(self, actors: int) -> None:
        """Learns that this many cannot be run."""
        self._most = actors - 1
