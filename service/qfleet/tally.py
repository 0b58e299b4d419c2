"""The run's counters, added up from the roles' reports."""

import time
from collections import deque
from statistics import fmean
from typing import Any, NamedTuple

from qfleet.checkpoints import Progress
from qfleet.fleet import Report, Restart, Restored
from qfleet_core.config import Config
from qfleet_core.records import ActorReport, Evaluation, GateReport, LearnerReport, ReplayReport

_WINDOW_SECONDS = 10.0


class _Mark(NamedTuple):
    seconds: float
    env_steps: float
    samples: float
    learner_seconds: float
    actor_seconds: float


class Tally:
    """Keeps the measured fields of a `Status`."""

    def __init__(self, config: Config, progress: Progress) -> None:
        self._config = config
        carried = {"env_steps", "episodes", "evaluations", "last_eval_score", "restarts"}
        self._fields: dict[str, Any] = {"samples": 0, **progress.model_dump(include=carried)}
        self._sampler_state = progress.sampler_state
        self._scores = deque(progress.recent_scores, maxlen=100)
        self._exploration: dict[int, float] = {}
        self._shards: dict[int, ReplayReport] = {}
        self._earlier_seconds = progress.train_seconds
        self.dollars, self._billed_at = progress.dollars, time.monotonic()
        self._started_at: float | None = None
        self._learner_seconds = self._actor_seconds = 0.0
        self._marks: deque[_Mark] = deque()

    @property
    def env_steps(self) -> int:
        return int(self._fields["env_steps"])

    @property
    def started(self) -> bool:
        return self._started_at is not None

    @property
    def seconds(self) -> float:
        own = 0.0 if self._started_at is None else time.monotonic() - self._started_at
        return self._earlier_seconds + own

    def start_clock(self) -> None:
        self._started_at = self._started_at or time.monotonic()

    def add(self, report: Report) -> None:
        fields = self._fields
        match report:
            case ActorReport():
                fields["episodes"] += len(report.scores)
                self._scores.extend(report.scores)
                self._exploration[report.index] = report.exploration
                self._actor_seconds += report.busy_seconds
            case LearnerReport():
                self._learner_seconds += report.busy_seconds
                fields.update((k, v) for k, v in vars(report).items() if v is not None)
                del fields["busy_seconds"]
            case GateReport():
                fields.update(
                    env_steps=report.env_steps, weight_lag_updates=report.weight_lag_updates
                )
                self._sampler_state = report.sampler_state
            case ReplayReport():
                self._shards[report.shard] = report
            case Evaluation():
                fields["evaluations"] += 1
                fields.update(last_eval_score=report.mean, last_eval_capped=report.capped)
            case Restart(role):
                fields["restarts"] = fields["restarts"] | {
                    role: fields["restarts"].get(role, 0) + 1
                }
            case Restored(updates):
                fields["restored_updates"] = updates

    def progress(self, next_evaluation_env_steps: int, scaled_actors: int | None) -> Progress:
        return Progress(
            **{
                name: value for name, value in self._fields.items() if name in Progress.model_fields
            },
            train_seconds=self.seconds,
            dollars=self.dollars,
            recent_scores=tuple(self._scores),
            next_evaluation_env_steps=next_evaluation_env_steps,
            scaled_actors=scaled_actors,
            sampler_state=self._sampler_state,
        )

    def snapshot(self, actors: int) -> dict[str, Any]:
        """The counters, with the rates and means that follow from them."""
        fields, stop, train_seconds = dict(self._fields), self._config.stop, self.seconds
        self._bill(actors)
        fields["dollars"] = self.dollars if self._config.cost.priced else None
        for name in ("replay_size", "replay_bytes", "evicted_for_memory", "stale_priorities"):
            fields[name] = sum(getattr(shard, name) for shard in self._shards.values())
        now = _Mark(
            train_seconds,
            self.env_steps,
            fields["samples"],
            self._learner_seconds,
            self._actor_seconds,
        )
        if not self.started:
            self._marks.clear()
        self._marks.append(now)
        while len(self._marks) > 2 and self._marks[1].seconds <= train_seconds - _WINDOW_SECONDS:
            self._marks.popleft()
        change = _Mark(*(new - old for new, old in zip(now, self._marks[0], strict=True)))
        if change.seconds > 0:
            learner = min(1.0, change.learner_seconds / change.seconds)
            actor = min(1.0, change.actor_seconds / change.seconds / max(actors, 1))
            fields.update(
                env_steps_per_second=max(0, change.env_steps) / change.seconds,
                samples_per_second=max(0, change.samples) / change.seconds,
                learner_busy=learner,
                actors_busy=actor,
                bottleneck="learner" if learner > actor else "actors",
            )
        if (earning := self.env_steps - self._config.warmup_transitions) > 0:
            fields["samples_per_insert"] = fields["samples"] / earning
        if self._scores:
            fields["train_score"] = fmean(self._scores)
        if levels := [level for index, level in self._exploration.items() if index < actors]:
            fields["exploration"] = fmean(levels)
        limits = (
            (self.env_steps, stop.env_steps),
            (train_seconds, stop.seconds),
            (self.dollars, stop.dollars),
        )
        shares = [min(1.0, done / limit) for done, limit in limits if limit]
        return {**fields, "train_seconds": train_seconds, "progress": max(shares, default=None)}

    def _bill(self, actors: int) -> None:
        cost, now = self._config.cost, time.monotonic()
        rate = cost.dollars_per_hour + actors * cost.dollars_per_actor_hour
        self.dollars += rate * (now - self._billed_at) / 3600
        self._billed_at = now
