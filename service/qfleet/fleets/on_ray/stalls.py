"""Noticing that a run makes no progress, and naming what it waits for."""

from collections import Counter

from qfleet.fleets.on_ray.roster import PATIENCE, Roster
from qfleet.fleets.protocol import STALL_SECONDS, Report
from qfleet_core import clock
from qfleet_core.config_sections import SupervisionConfig
from qfleet_core.errors import TrainingError
from qfleet_core.records import ActorReport, LearnerReport

_UNEXPLAINED = "experience, although every role answers"


class Stalls:
    def __init__(self, roster: Roster, config: SupervisionConfig) -> None:
        self._roster, self._limit_seconds = roster, PATIENCE * config.stuck_seconds
        self._updates, self._was_ready = 0, False
        self._moved_at = self._explained_at = self._watched_at = clock.now()

    def watch(self, news: list[Report], lack: str | None, ready: bool, halted: bool) -> str | None:
        """Each cause that is named has a limit of its own, but for a lack of room to train in."""
        now = clock.now()
        # Roles get no shifts while something else, such as a callback, holds the trainer.
        if now - self._watched_at > STALL_SECONDS or (ready and not self._was_ready):
            self._moved_at = now
        self._watched_at, self._was_ready = now, ready
        for report in news:
            if isinstance(report, ActorReport) and report.steps:
                self._moved_at = now
            elif isinstance(report, LearnerReport) and report.updates != self._updates:
                self._moved_at, self._updates = now, report.updates
        stalled = now - self._moved_at > STALL_SECONDS
        cause = self._cause(lack, ready, halted) if stalled else None
        if cause != _UNEXPLAINED and not (halted and stalled and lack):
            self._explained_at = now
        elif now - self._explained_at > self._limit_seconds:
            self._explained_at = now
            raise TrainingError(f"The run waited {now - self._moved_at:.0f} s for {cause}")
        return cause

    def _cause(self, missing: str | None, ready: bool, halted: bool) -> str | None:
        roster = self._roster
        if silent := Counter((each.role, each.where.host) for each in roster.silent if each.where):
            names = [f"{n} {role}(s) on {host}" for (role, host), n in sorted(silent.items())]
            return f"an answer from {', '.join(names[:3])}"
        if missing and (halted or not (ready and roster.started_actors)):
            return f"room in the cluster. {missing}"
        if halted:
            return None
        for role in ("learner", "replay", "actor"):
            if not any(member.started for member in roster.of(role)):
                return f"the {role} to start"
        return _UNEXPLAINED if ready else "the roles to start and load their state"
