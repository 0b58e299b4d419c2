"""A run at one moment, and what to change about the role that limits it."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BaseModel, computed_field

from qfleet.runs.roles import Role
from qfleet.runs.trainer_id import TrainerId

State = Literal["starting", "running", "finished", "stopped", "failed", "lost"]
Bottleneck = Literal["actors", "learner", "replay"]

FULL = 0.85
"""A role this busy has nothing to spare, since some of its time goes on messages."""
_SATURATED = 0.5
_IDLE = 0.1
_DAMPED = 0.25
"""A share by size, which takes many more of the weights than that, since theirs are small."""
_SELDOM = 0.01
_MOST_GROWTH = 4
_LOST_AFTER_SECONDS = 60


@dataclass(frozen=True)
class Gauge:
    """Marks a field of `Status` as a metric. The history has every field, marked or not."""

    name: str | None = None
    """In Prometheus, after `qfleet_`. By default the field's own."""
    chart: str | None = None
    """Its tag in TensorBoard, if it has one."""
    role: Role | None = None
    """Its label, where several fields share a name."""


class Count(Gauge):
    """One that only rises."""


class Process(BaseModel, frozen=True):
    role: Role
    node: str
    pid: int
    silent: bool = False


class Status(BaseModel, frozen=True, use_attribute_docstrings=True):
    """The docstring under each field is its line in docs/runs.md and its help in `/metrics`."""

    state: State = "starting"
    """`starting`, `running`, `finished`, `stopped`, `failed`, or `lost` if the trainer vanished."""
    reason: str | None = None
    """Why the run ended."""
    run: str
    """The run folder."""
    env_id: str
    """The environment."""
    preset: str | None = None
    """The preset that the run began from: its name, `auto`, or `none`."""
    env_steps: Annotated[int, Count()] = 0
    """Agent decisions that have reached the replay."""
    frames: Annotated[int, Count()] = 0
    """Env steps times the frames in each: for Atari as the emulator counts, and otherwise one."""
    updates: Annotated[int, Count()] = 0
    """Gradient steps."""
    samples: Annotated[int, Count()] = 0
    """Transitions trained on, repeats included."""
    episodes: Annotated[int, Count()] = 0
    """Training episodes completed."""
    train_seconds: Annotated[float, Count()] = 0.0
    """Wall time after start-up, evaluation included, less any in which the trainer slept."""
    dollars: Annotated[float | None, Count("cost_dollars")] = None
    """The cost so far, start-up included, if the config gives a price."""
    progress: Annotated[float | None, Gauge("progress_ratio")] = None
    """The share done of the nearest of `stop.env_steps`, `stop.seconds` and `stop.dollars`."""
    restored_updates: int | None = None
    """The update count of the last checkpoint restored."""
    env_steps_per_second: Annotated[float, Gauge(chart="speed/env_steps_per_second")] = 0.0
    """Over the last ten seconds."""
    samples_per_second: Annotated[float, Gauge(chart="speed/samples_per_second")] = 0.0
    """Over the last ten seconds."""
    samples_per_insert: Annotated[float | None, Gauge()] = None
    """Samples for each transition after warm-up, as measured."""
    train_score: Annotated[float | None, Gauge(chart="score/training")] = None
    """The mean true score of the last 100 training episodes, exploration included."""
    eval_score: Annotated[float | None, Gauge("eval_best_score", "score/best")] = None
    """The best policy's mean score on the episodes by which policies are compared."""
    fresh_score: float | None = None
    """The best policy's mean score on fresh episodes, played as the run ends. Report this one."""
    last_eval_score: Annotated[float | None, Gauge("eval_last_score", "score/evaluation")] = None
    """The mean score of the latest evaluation."""
    last_eval_capped: int = 0
    """Episodes of the latest evaluation that were cut off, for their length or for idling."""
    evaluations: Annotated[int, Count()] = 0
    """Evaluations completed."""
    loss: Annotated[float | None, Gauge(chart="learning/loss")] = None
    """The mean loss of recent updates."""
    q_mean: Annotated[float | None, Gauge(chart="learning/q_mean")] = None
    """The mean Q-value of recently trained actions."""
    td_error: Annotated[float | None, Gauge(chart="learning/td_error")] = None
    """The mean absolute TD error of recent updates."""
    gradient_norm: Annotated[float | None, Gauge(chart="learning/gradient_norm")] = None
    """The mean gradient norm of recent updates, before clipping."""
    gradient_below_epsilon: Annotated[float | None, Gauge("gradient_below_epsilon_ratio")] = None
    """The largest share of any layer's gradient that lies under a tenth of Adam's ε."""
    targets_beyond_bins: Annotated[float | None, Gauge("targets_beyond_bins_ratio")] = None
    """The share of recent targets that were too large for `network.bins`, and were clamped."""
    exploration: Annotated[float | None, Gauge(chart="learning/exploration")] = None
    """The mean ε over all environments, or the Boltzmann temperature."""
    weight_lag_updates: Annotated[int, Gauge()] = 0
    """Updates between the newest weights and those behind the latest experience."""
    actors: Annotated[int, Gauge(chart="speed/actors")] = 0
    """Live actors that answer."""
    actors_silent: Annotated[int, Gauge()] = 0
    """Actors whose answers are over five seconds late."""
    actors_wanted: Annotated[int, Gauge()] = 0
    """Actors asked for."""
    missing: str | None = None
    """What the cluster lacks, while roles wait for room."""
    waiting_for: str | None = None
    """What the run waits for, once it has made no progress for five seconds."""
    recovering: bool = False
    """Training waits while the learner or the replay is restored."""
    restarts: Annotated[dict[Role, int], Count()] = {}
    """How many times each role has been replaced."""
    checkpoint_age_seconds: Annotated[float | None, Gauge()] = None
    """The age of the newest checkpoint that this trainer has written."""
    replay_size: Annotated[int, Gauge("replay_transitions", "replay/transitions")] = 0
    """Transitions in the replay."""
    replay_bytes: Annotated[int, Gauge(chart="replay/bytes")] = 0
    """Memory that the replay takes."""
    replay_budget_bytes: Annotated[int, Gauge()] = 0
    """Memory that the replay may take."""
    replay_age_seconds: Annotated[float, Gauge()] = 0.0
    """Since the oldest transition in the replay was stored or restored."""
    cache_bytes: Annotated[int, Gauge("learner_cache_bytes")] = 0
    """Decoded frames on the learner's device."""
    evicted_for_memory: Annotated[int, Count("replay_memory_evictions")] = 0
    """Transitions evicted early because the replay's memory budget was reached."""
    stale_priorities: Annotated[int, Count("replay_stale_priorities")] = 0
    """Priority updates dropped because their transitions had been evicted."""
    learner_busy: Annotated[float, Gauge("busy_ratio", "speed/learner_busy", role="learner")] = 0.0
    """The share of the last ten seconds in which the learner worked."""
    actors_busy: Annotated[float, Gauge("busy_ratio", "speed/actors_busy", role="actor")] = 0.0
    """The share of the last ten seconds in which the average actor worked."""
    replay_busy: Annotated[float, Gauge("busy_ratio", "speed/replay_busy", role="replay")] = 0.0
    """The share of the last ten seconds in which the busiest replay shard worked."""
    busy_seconds: Annotated[dict[Role, float], Count()] = {}
    """How long each role's average process has worked under this trainer."""
    waiting_seconds: Annotated[dict[Role, float], Count()] = {}
    """How long the average actor, the average shard and the learner have waited under it."""
    bottleneck: Bottleneck | None = None
    """The role that the others wait for: `actors`, `learner` or `replay`."""
    gpu_busy: Annotated[float | None, Gauge("gpu_busy_ratio")] = None
    """The share of time in which the learner's GPU ran any kernel."""
    gpu_used_bytes: Annotated[int | None, Gauge("gpu_memory_used_bytes")] = None
    """Memory in use on the learner's GPU, by any process."""
    gpu_total_bytes: Annotated[int | None, Gauge("gpu_memory_limit_bytes")] = None
    """The memory of the learner's GPU."""
    device: str | None = None
    """The learner's device."""
    update_method: str | None = None
    """`float32` or `bfloat16`, then `graph` if updates are replayed, and any speed-up refused."""
    metrics_url: str | None = None
    """Where Prometheus can scrape the run while it lives."""
    processes: tuple[Process, ...] = ()
    """The `role`, `node` and `pid` of each live role, and whether it is `silent`."""
    notices: tuple[str, ...] = ()
    """The last few events, such as restarts and restores."""
    answers: dict[str, str] = {}
    """For each recent `scale` command, why it was refused, or an empty string."""
    epoch: int = 0
    """1 for the run's first trainer, and one more for each resume."""
    trainer: TrainerId | None = None
    """The process that supervises the run."""
    time: float = 0.0
    """When this was written, in seconds since 1970."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def advice(self) -> str | None:
        """What to change, usually about the bottleneck, while the run trains."""
        return advice(self)

    @property
    def live(self) -> bool:
        return self.state in ("starting", "running")

    def checked(self) -> "Status":
        """This status, or `lost` if it claims to be live and its trainer is dead or silent."""
        if not self.live:
            return self
        if self.trainer and self.trainer.known_dead():
            reason = "its trainer was killed"
        elif (silence := time.time() - self.time) > _LOST_AFTER_SECONDS:
            reason = f"its trainer has been silent for {silence:,.0f} s"
        else:
            return self
        return self.ended("lost", f"{reason}. The same command resumes it")

    def ended(self, state: State, reason: str | None) -> "Status":
        """Without what holds only of a live run."""
        gone = {"processes": (), "actors": 0, "actors_silent": 0, "recovering": False}
        return self.model_copy(
            update=gone | {"state": state, "reason": reason, "missing": None, "waiting_for": None}
        )


METRICS = {
    name: metric
    for name, field in Status.model_fields.items()
    for metric in field.metadata
    if isinstance(metric, Gauge)
}


def busiest(actors: float, learner: float, replay: float) -> Bottleneck:
    """The rate limiter makes the others wait for the slowest role, so that is the busiest."""
    # Even an idle replay answers reports. With no other work, experience is what is missing.
    replay = replay if replay > _IDLE else 0
    shares: dict[Bottleneck, float] = {"actors": actors, "learner": learner, "replay": replay}
    return max(shares, key=shares.__getitem__)


def balanced_count(
    actors: int, actors_busy: float, others_busy: float, most_growth: float = 2, aim: float = FULL
) -> int:
    """The actors that keep the busiest other role `aim` busy, and that are not idle themselves."""
    others_busy = max(others_busy, 1e-9)
    if actors_busy > others_busy:
        return math.ceil(actors * min(most_growth, max(1, aim / others_busy)))
    return max(1, math.ceil(actors * min(1, actors_busy / others_busy / FULL)))


def advised_actors(s: Status) -> int | None:
    if not (s.actors and s.learner_busy and s.actors_busy):
        return None
    return balanced_count(s.actors, s.actors_busy, max(s.learner_busy, s.replay_busy), _MOST_GROWTH)


def advice(s: Status) -> str | None:
    if s.state != "running" or s.recovering or s.waiting_for or s.bottleneck is None:
        return None
    return ". Also, ".join([_speed_advice(s), *_learning_advice(s)])


def _learning_advice(s: Status) -> Iterator[str]:
    if (share := s.gradient_below_epsilon or 0) > _DAMPED:
        yield (
            f"{share:.0%} of a layer's gradient is far below Adam's ε, so the layer hardly learns: "
            "lower learner.adam_epsilon"
        )
    if (share := s.targets_beyond_bins or 0) > _SELDOM:
        yield f"{share:.0%} of targets lie beyond the bins: set network.bins=null in a new run"


def _speed_advice(s: Status) -> str:
    if s.trainer and {process.pid for process in s.processes} == {s.trainer.pid}:
        return "the roles take turns in one process: drop --serial to run them at once"
    idle = f"learner idle {1 - s.learner_busy:.0%}"
    if s.bottleneck == "actors" and (absent := s.actors_wanted - s.actors) > 0:
        return f"{idle}: waiting for {_actors(absent)}" + (", so add machines" if s.missing else "")
    if not s.updates:
        return "the replay is warming up, and the learner waits for replay.warmup_transitions"
    if max(s.actors_busy, s.learner_busy, s.replay_busy) < _SATURATED:
        return (
            "every role mostly waits for messages or cores: raise learner.prefetch_batches or "
            "actors.envs_per_actor, or add cores"
        )
    count = advised_actors(s)
    if s.bottleneck == "replay":
        shards = sum(process.role == "replay" for process in s.processes)
        return (
            f"replay busy {s.replay_busy:.0%}: raise learner.prefetch_batches or learner.cache_gb, "
            f"or start a run with replay.shards={2 * shards}"
        )
    if s.bottleneck == "learner":
        faster = "take a faster GPU" if s.device == "cuda" else "give the learner a GPU"
        fewer = f"; {_actors(count)} would do" if count and count < s.actors else ""
        idle = f"actors idle {1 - s.actors_busy:.0%}"
        return f"{idle}: {faster} or lower replay.samples_per_insert{fewer}"
    if count == s.actors:
        return f"{idle}: the roles are in balance"
    return f"{idle}: scale to {_actors(count or _MOST_GROWTH * s.actors)}"


def _actors(count: int) -> str:
    return f"{count} actor" + "s" * (count != 1)
