"""How many actors a run should have."""

from qfleet.runs.status import FULL, Status, balanced_count
from qfleet_core.config import Config

SETTLE_SECONDS = 12.0
"""A little over the window of the busy shares, so that they show only the present count."""


def most_actors(config: Config, cores: int) -> int:
    """That `actors.count=auto` may take."""
    return min(config.actors.max_count or (cores - 1) // config.actors.threads, config.most_actors)


class AutoScaler:
    """Decides `actors.count=auto`."""

    def __init__(self, config: Config) -> None:
        self._config, self._most = config, config.most_actors
        self._steady_since = 0.0

    def wanted(self, status: Status, cores: int) -> int:
        # Warm-up, a restore and actors that are still starting all say nothing about the balance.
        if status.actors != status.actors_wanted or not status.updates or status.recovering:
            self._steady_since = status.train_seconds
        if status.train_seconds - self._steady_since < SETTLE_SECONDS:
            return status.actors_wanted
        # A GPU may want a hundred actors, and idles at a cost until it has them.
        growth, aim = (self._most, 1.0) if status.device == "cuda" else (2, FULL)
        count = balanced_count(status.actors, status.actors_busy, status.learner_busy, growth, aim)
        if status.learner_busy >= aim - 0.1 or status.actors_busy <= FULL:  # not worth a machine
            count = min(count, status.actors)
        count = min(count, most_actors(self._config, cores), self._most)
        count = max(count, self._config.actors.min_count)
        if count != status.actors_wanted:
            self._steady_since = status.train_seconds
        return count

    def stay_below(self, actors: int) -> None:
        """Learns that this many cannot be run."""
        self._most = actors - 1
