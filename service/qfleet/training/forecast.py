"""From measured speeds to a run's bottleneck, time and cost."""

from typing import Literal

from pydantic import BaseModel

from qfleet.runs.status import FULL, balanced_count
from qfleet.training.scaling import most_actors
from qfleet_core.config import Config


class Speeds(BaseModel, frozen=True):
    """Each role alone on this machine."""

    actor_env_steps_per_second: float
    learner_samples_per_second: float
    learner_device: str
    learner_threads: int


class Forecast(BaseModel, frozen=True):
    """Leaves out start-up, evaluation and Ray's messages, so a real run is somewhat slower."""

    actors: int
    env_steps_per_second: float
    bottleneck: Literal["actors", "learner", "cores"]
    suggested_actors: int
    """The fewest that keep the learner busy, given a core for each."""
    seconds: float | None
    """Until the first of `stop.env_steps`, `stop.seconds` and `stop.dollars`."""
    dollars: float | None


def forecast(config: Config, speeds: Speeds, cores: int) -> Forecast:
    one_actor = speeds.actor_env_steps_per_second
    learner = speeds.learner_samples_per_second / config.samples_per_insert
    suggested = balanced_count(1, 1.0, FULL * one_actor / learner, config.most_actors)
    actors, threads = config.actors.first_count, config.actors.threads
    if config.actors.count == "auto":
        actors = max(actors, min(suggested, most_actors(config, cores)))
    core_seconds_a_step = threads / one_actor + min(speeds.learner_threads, cores) / learner
    limits: dict[Literal["actors", "learner", "cores"], float] = {
        "learner": learner,
        "actors": actors * one_actor,
        "cores": cores / core_seconds_a_step,
    }
    bottleneck = min(limits, key=limits.__getitem__)

    stop, cost = config.stop, config.cost
    dollars_a_second = (cost.dollars_per_hour + actors * cost.dollars_per_actor_hour) / 3600
    ends = [stop.seconds, stop.dollars and stop.dollars / dollars_a_second]
    if stop.env_steps:
        warmup = min(stop.env_steps, config.warmup_transitions)
        alone = one_actor * min(actors, cores / threads)
        ends.append(warmup / alone + (stop.env_steps - warmup) / limits[bottleneck])
    seconds = min(filter(None, ends), default=None)
    return Forecast(
        actors=actors,
        env_steps_per_second=limits[bottleneck],
        bottleneck=bottleneck,
        suggested_actors=suggested,
        seconds=seconds,
        dollars=seconds * dollars_a_second if seconds and cost.priced else None,
    )
