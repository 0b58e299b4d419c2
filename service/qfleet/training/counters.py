"""The run's counters, added up from the roles' reports."""

import time
from collections import Counter, defaultdict, deque
from itertools import islice
from operator import sub
from statistics import fmean
from typing import Any, NamedTuple

from qfleet.fleets.protocol import Report, Restart, Restored
from qfleet.runs.checkpoints import Progress
from qfleet.runs.roles import Role
from qfleet.runs.status import busiest
from qfleet_core import clock
from qfleet_core.config import Config
from qfleet_core.records import ActorReport, Evaluation, GateReport, LearnerReport, ReplayReport

_WINDOW_SECONDS = 10.0
_NEWEST_EPISODES = 8


class _Mark(NamedTuple):
    seconds: float
    env_steps: float
    samples: float
    learner_seconds: float
    actor_seconds: float
    shard_seconds: tuple[float, ...]


class Counters:
    """Keeps the measured fields of a `Status`."""

    def __init__(self, config: Config, progress: Progress, frames_per_step: int) -> None:
        self._config = config
        carried = {"env_steps", "episodes", "restarts"}
        self._fields: dict[str, Any] = {"samples": 0, **progress.model_dump(include=carried)}
        self._sampler_state = progress.sampler_state
        self._scores = deque(progress.recent_scores, maxlen=100)
        self._exploration: dict[int, float] = {}
        self._shards: dict[int, ReplayReport] = {}
        self._earlier_seconds = progress.train_seconds
        self.dollars, self._billed_at = progress.dollars, time.monotonic()
        self._started_at: float | None = None
        self._frames_per_step = frames_per_step
        self._busy: dict[Role, float] = defaultdict(float)
        self._waiting: dict[Role, float] = dict.fromkeys(("actor", "replay", "learner"), 0.0)
        self._shard_seconds = [0.0] * config.shards
        self._unshared_actor_seconds = 0.0
        """Of all actors since the last snapshot, which divides it by their number."""
        self._marks: deque[_Mark] = deque()

    @property
    def env_steps(self) -> int:
        return int(self._fields["env_steps"])

    @property
    def newest_score(self) -> float | None:
        """The mean of so few training episodes that it keeps up with the policy."""
        return fmean(islice(reversed(self._scores), _NEWEST_EPISODES)) if self._scores else None

    @property
    def started(self) -> bool:
        return self._started_at is not None

    @property
    def seconds(self) -> float:
        own = 0.0 if self._started_at is None else clock.now() - self._started_at
        return self._earlier_seconds + own

    def start_clock(self) -> None:
        self._started_at = self._started_at or clock.now()

    def add(self, report: Report) -> None:
        fields = self._fields
        match report:
            case ActorReport():
                fields["episodes"] += len(report.scores)
                self._scores.extend(report.scores)
                self._exploration[report.index] = report.exploration
                self._unshared_actor_seconds += report.busy_seconds
            case LearnerReport():
                self._busy["learner"] += report.busy_seconds
                fields.update((k, v) for k, v in vars(report).items() if v is not None)
                # A GPU reading that failed is absent, where a mean stays until the next.
                fields.update((k, v) for k, v in vars(report).items() if k.startswith("gpu_"))
                del fields["busy_seconds"]
            case GateReport():
                fields.update(
                    env_steps=report.env_steps, weight_lag_updates=report.weight_lag_updates
                )
                self._sampler_state = report.sampler_state
            case ReplayReport():
                self._shards[report.shard] = report
                self._shard_seconds[report.shard] += report.busy_seconds
            case Evaluation():
                self._busy["evaluator"] += report.busy_seconds
            case Restart(role):
                fields["restarts"] = dict(Counter(fields["restarts"]) + Counter([role]))
            case Restored(updates):
                fields["restored_updates"] = updates

    def progress(self, others: dict[str, Any]) -> Progress:
        """With the fields that `others` has too."""
        return Progress(
            **self._fields | others,
            train_seconds=self.seconds,
            dollars=self.dollars,
            recent_scores=tuple(self._scores),
            sampler_state=self._sampler_state,
        )

    def snapshot(self, actors: int) -> dict[str, Any]:
        """The counters, with the rates and means that follow from them."""
        fields, stop, train_seconds = dict(self._fields), self._config.stop, self.seconds
        self._bill(actors)
        fields["dollars"] = self.dollars if self._config.cost.priced else None
        for name in ("replay_size", "replay_bytes", "evicted_for_memory", "stale_priorities"):
            fields[name] = sum(getattr(shard, name) for shard in self._shards.values())
        # A shard's report may be a moment newer than the gate's.
        fields["env_steps"] = max(self.env_steps, fields["replay_size"])
        ages = (shard.age_seconds for shard in self._shards.values())
        fields["replay_age_seconds"] = max(ages, default=0.0)
        fields["frames"] = fields["env_steps"] * self._frames_per_step
        fields |= self._role_times(actors, train_seconds - self._earlier_seconds)
        fields |= self._rates(train_seconds)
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

    def _role_times(self, actors: int, own_seconds: float) -> dict[str, Any]:
        self._busy["actor"] += self._unshared_actor_seconds / max(actors, 1)
        self._busy["replay"], self._unshared_actor_seconds = fmean(self._shard_seconds), 0.0
        # Work is reported after it is done, and a counter must not fall when the report comes.
        self._waiting = {
            role: max(waited, own_seconds - self._busy[role])
            for role, waited in self._waiting.items()
        }
        return {"busy_seconds": dict(self._busy), "waiting_seconds": self._waiting}

    def _rates(self, train_seconds: float) -> dict[str, Any]:
        """What changed over the window, for each second of it."""
        busy = (self._busy["learner"], self._busy["actor"], tuple(self._shard_seconds))
        now = _Mark(train_seconds, self.env_steps, self._fields["samples"], *busy)
        if not self.started:
            self._marks.clear()
        self._marks.append(now)
        while len(self._marks) > 2 and self._marks[1].seconds <= train_seconds - _WINDOW_SECONDS:
            self._marks.popleft()
        old = self._marks[0]
        if (seconds := now.seconds - old.seconds) <= 0:
            return {}
        learner = min(1.0, (now.learner_seconds - old.learner_seconds) / seconds)
        actors = min(1.0, (now.actor_seconds - old.actor_seconds) / seconds)
        replay = min(1.0, max(map(sub, now.shard_seconds, old.shard_seconds)) / seconds)
        return {
            "env_steps_per_second": max(0, now.env_steps - old.env_steps) / seconds,
            "samples_per_second": max(0, now.samples - old.samples) / seconds,
            "learner_busy": learner,
            "actors_busy": actors,
            "replay_busy": replay,
            "bottleneck": busiest(actors, learner, replay),
        }

    def _bill(self, actors: int) -> None:
        cost, now = self._config.cost, time.monotonic()
        rate = cost.dollars_per_hour + actors * cost.dollars_per_actor_hour
        self.dollars += rate * (now - self._billed_at) / 3600
        self._billed_at = now
