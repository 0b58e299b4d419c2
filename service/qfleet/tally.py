"""The run's counters, added up from the roles' reports."""

from collections import deque
from statistics import fmean
from typing import Any, NamedTuple

from qfleet.fleet import Report
from qfleet_core.config import Config
from qfleet_core.records import ActorReport, Evaluation, LearnerReport, ReplayReport

_WINDOW_SECONDS = 10.0


class _Mark(NamedTuple):
    seconds: float
    env_steps: int
    samples: int
    learner_seconds: float
    actor_seconds: float


class Tally:
    """Keeps the measured fields of a `Status`."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self.fields: dict[str, Any] = {
            "env_steps": 0,
            "samples": 0,
            "episodes": 0,
            "evaluations": 0,
        }
        self._scores: deque[float] = deque(maxlen=100)
        self._exploration: dict[int, float] = {}
        self._learner_seconds = self._actor_seconds = 0.0
        self._marks: deque[_Mark] = deque()

    @property
    def env_steps(self) -> int:
        return int(self.fields["env_steps"])

    def add(self, report: Report) -> None:
        fields = self.fields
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
            case ReplayReport():
                fields.update(vars(report))
            case Evaluation():
                fields["evaluations"] += 1
                fields.update(last_eval_score=report.mean, last_eval_capped=report.capped)

    def snapshot(self, train_seconds: float, actors: int) -> dict[str, Any]:
        """The counters, with the rates and means that follow from them."""
        fields, stop = dict(self.fields), self._config.stop
        now = _Mark(
            train_seconds,
            self.env_steps,
            fields["samples"],
            self._learner_seconds,
            self._actor_seconds,
        )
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
        if self._exploration:
            fields["exploration"] = fmean(self._exploration.values())
        limits = ((self.env_steps, stop.env_steps), (train_seconds, stop.seconds))
        shares = [min(1.0, done / limit) for done, limit in limits if limit]
        return {**fields, "train_seconds": train_seconds, "progress": max(shares, default=None)}
