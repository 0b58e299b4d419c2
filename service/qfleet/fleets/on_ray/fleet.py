"""The roles on Ray: keeps every place filled, restores what dies, and hands out shifts."""

import itertools
from collections.abc import Sequence
from contextlib import suppress

from qfleet.capacity.plan import Plan
from qfleet.fleets.on_ray import transfers
from qfleet.fleets.on_ray.capacity import Capacity
from qfleet.fleets.on_ray.member import Member
from qfleet.fleets.on_ray.recovery import Recovery
from qfleet.fleets.on_ray.replay_shell import ReplayShell
from qfleet.fleets.on_ray.roster import Failure, Roster
from qfleet.fleets.on_ray.sentry import Sentry
from qfleet.fleets.on_ray.shells import (
    ActorOrders,
    ActorShell,
    EvaluatorShell,
    LearnerShell,
    LearnerShift,
)
from qfleet.fleets.on_ray.stalls import Stalls
from qfleet.fleets.on_ray.user_code import UserCode
from qfleet.fleets.origin import Origin
from qfleet.fleets.protocol import Report, RoleLostError, Snapshot, Task
from qfleet.ray_internals import PING
from qfleet.runs.roles import PLAYERS
from qfleet.runs.status import Process
from qfleet_core import clock
from qfleet_core.errors import TrainingError
from qfleet_core.records import ActorReport, Evaluation, LearnerState, Weights

_SHIFT_SECONDS = 0.25
_MOST_REPORTS_PER_SECOND = 200
_ACTORS_PER_ROUND = 8
"""The most that one round launches or calls, so that the learner never waits behind a crowd."""


def shift_period_seconds(actors: int) -> float:
    """Shifts grow with the fleet, so that the supervisor's work does not."""
    return max(2 * _SHIFT_SECONDS, actors / _MOST_REPORTS_PER_SECOND)


def shift_seconds(now: float, rank: int, actors: int) -> float:
    """Each actor's shifts end at its own moment of the period, so that reports come evenly."""
    period = shift_period_seconds(actors)
    return period * (1.5 - (now / period + rank / actors) % 1)


class RayFleet:
    free_evaluation = 20.0
    """Its effort is counted in core-seconds."""

    def __init__(self, plan: Plan, origin: Origin, capacity: Capacity, sentry: Sentry) -> None:
        self._plan, self._config, self._origin = plan, plan.config, origin
        self._capacity, self._sentry, self._ray_is_gone = capacity, sentry, False
        self._roster = Roster(plan.config.supervision, origin.output, capacity.placement.private)
        self._stalls = Stalls(self._roster, plan.config.supervision)
        self._code = UserCode.of(plan)
        self._lives = itertools.count()
        self._task: Task | None = None
        self._task_is_with: Member | None = None
        self._reports: list[Report] = []
        self._state = Recovery(self._roster, origin, self._reports.append)
        self._launched = self._halted = self._scored = self.exhausted = False
        self.cores, self.missing = capacity.cores, capacity.missing
        self.waiting_for: str | None = None
        self.effort, self._advanced_at = 0.0, clock.now()

    @property
    def ready(self) -> bool:
        return self.has_model and bool(self._state.shards)

    @property
    def has_model(self) -> bool:
        return self._launched and self._state.weights is not None

    def effort_of(self, evaluation: Evaluation) -> float:
        return evaluation.busy_seconds

    def advance(self) -> list[Report]:
        if self._sentry.loss and not self._ray_is_gone:
            self._ray_is_gone = True  # roles that still live can be saved, with no call to the GCS
            raise TrainingError(self._sentry.loss)
        roster, more_to_launch = self._roster, not self._ray_is_gone and self._fill_places()
        self._state.open_replay(self._config.shards)
        self._state.begin_learner()
        self._hand_out_shifts()
        more_to_call = self._call_actors()
        hurried = self._halted or not (self._launched or self.missing)
        self._collect(0.0 if more_to_launch or more_to_call else 0.01 if hurried else 0.1)
        if not self._ray_is_gone:
            self._capacity.watch(roster)
        self.cores, self.missing = self._capacity.cores, self._capacity.missing
        self.exhausted = self._state.exhausted
        if self._state.shards and self._state.weights and not self._launched:
            self._launched = self._has_its_actors()
        working = 1 + roster.started_actors * self._config.actors.threads
        then, self._advanced_at = self._advanced_at, clock.now()
        self.effort += (self._advanced_at - then) * min(working, max(1, self.cores))
        self.waiting_for = self._stalls.watch(self._reports, self.missing, self.ready, self._halted)
        return self._take_reports()

    def weights(self) -> Weights | None:
        with suppress(RoleLostError):
            heard = self._roster.silent.isdisjoint(self._roster.of("learner"))
            if (published := self._state.weights) and heard and self._sentry.raylet_answers():
                shared: Weights = transfers.fetch(published.exact, timeout=10)
                return Weights(shared.version, shared.flat.copy(), shared.layout)
        return None

    def evaluate(self, task: Task) -> None:
        self._task, self._task_is_with = task, None
        self._roster.excused.discard("evaluator")
        # They may hold the evaluator's room, or the only instance of the environment.
        for actor in self._roster.of("actor") if self._halted else ():
            self._roster.dismiss(actor)

    def scale(self, actors: int) -> None:
        self._capacity.check(actors)
        self._capacity.wanted = actors

    def snapshot(self, saved_keys: Sequence[int] | None) -> Snapshot:
        (learner,), shards = self._roster.of("learner"), self._roster.of("replay")
        taken = transfers.snapshot(learner.handle, self._state.shards, saved_keys)

        def state() -> LearnerState:
            fetched = taken.learner()
            # Until then a death rolls the run back, and enough of them in a row must end it.
            for member in (learner, *shards):
                member.proven = True
            return fetched

        return taken._replace(learner=state)

    def halt(self) -> list[Report]:
        self._halted, self._task = True, None
        # What they meet in their last shifts must not stand in the way of the last checkpoint.
        self._roster.excused |= PLAYERS
        for actor in self._roster.of("actor")[:1]:
            # A run that is over within a shift has not heard of any episode yet.
            while (
                self.exhausted
                and actor.call
                and not self._scored
                and clock.now() < actor.due_at + 1
            ):
                self._collect(0.01)
        if self.has_model:
            self._ask_last(self._roster.of("learner")[0], "publish")
        for member in self._roster.of("replay") if self._state.shards else ():
            self._ask_last(member, "report")
        return self._take_reports()

    def processes(self) -> list[Process]:
        silent, members = self._roster.silent, self._roster.members.values()
        return [
            each.process.model_copy(update={"silent": True}) if each in silent else each.process
            for each in members
            if each.process
        ]

    def close(self) -> None:
        self._roster.close()

    def _take_reports(self) -> list[Report]:
        reports = self._reports.copy()
        self._reports.clear()
        return reports

    def _has_its_actors(self) -> bool:
        """Start-up ends when every actor that has found room is there."""
        started = self._roster.started_actors
        if self._halted or started >= self._capacity.wanted:
            return True
        return bool(started and self.missing) and all(
            actor.started for actor in self._roster.placed("actor")
        )

    def _ask_last(self, member: Member, method: str) -> None:
        while member.call and member in self._roster:
            self._collect(0.01)
        if member in self._roster:
            self._roster.call(member, method)
        while member.call and member in self._roster:
            self._collect(0.01)

    def _fill_places(self) -> bool:
        """Says whether more actors are to be launched at once."""
        roster, plan, wanted = self._roster, self._plan, self._capacity.wanted
        where = self._capacity.placement
        if not self._capacity.housed:
            for member in filter(roster.__contains__, roster.keepers()):
                roster.dismiss(member)
                self._state.forget(member)
            return False
        if plan.spec.habits.alone and roster.leaving:
            return False  # the only instance is still open
        standing_by = plan.evaluates_in_training and not self._halted
        if ("evaluator", 0) not in roster.members and (self._task or standing_by):
            roster.launch("evaluator", 0, EvaluatorShell, where, plan, self._code)
        if ("learner", 0) not in roster.members:
            roster.launch("learner", 0, LearnerShell, where, plan, self._code)
        for index in range(self._config.shards):
            if ("replay", index) not in roster.members:
                roster.launch("replay", index, ReplayShell, where, plan, index)
        if self._halted:
            return False
        if (vacant := wanted - roster.count("actor")) < 0:
            # Those that still wait for room are the first to go.
            for actor in sorted(roster.of("actor"), key=lambda a: (not a.where, a.index))[wanted:]:
                roster.dismiss(actor)
            return False
        # Actors come last, so that they cannot take the others' share of a GPU or of memory.
        contested = where.actor_gpu or "actor" in where.role_bytes
        if vacant and contested and any(each.role != "actor" for each in roster.unplaced()):
            return False
        for index in itertools.islice(roster.free_indices("actor"), min(vacant, _ACTORS_PER_ROUND)):
            life = (self._origin.epoch, next(self._lives))
            roster.launch("actor", index, ActorShell, where, plan, self._code, index, life)
        return vacant > _ACTORS_PER_ROUND

    def _hand_out_shifts(self) -> None:
        roster, now = self._roster, clock.now()
        training = self.ready and not self._halted
        for member in (*roster.keepers(), *roster.of("evaluator")):
            if member.call or not member.started:
                continue
            if member.role == "learner" and training:
                threads = self._capacity.learner_threads(member, roster)
                roster.call(member, "work", _SHIFT_SECONDS, self._state.shards, threads)
            elif member.role == "evaluator" and self._task:
                task = None if self._task_is_with is member else self._task
                self._task_is_with = member
                roster.call(member, "work", _SHIFT_SECONDS, task)
            elif member.role == "replay" and self._state.shards:
                if now - member.called_at > _SHIFT_SECONDS / 2:
                    roster.call(member, "report")
            elif now - member.called_at > 1:
                roster.call(member, PING)
                member.busy_share = 0.0

    def _call_actors(self) -> bool:
        """Gives idle actors a shift, or between shifts a heartbeat. Says whether more are due."""
        roster, now, actors = self._roster, clock.now(), self._roster.started_actors
        shards, weights = self._state.shards, self._state.weights
        for actor in list(itertools.islice(roster.idle_actors.values(), _ACTORS_PER_ROUND)):
            if self.ready and weights and not self._halted:
                rank, steps = roster.rank(actor), self._state.gate.env_steps
                seconds = shift_seconds(now, rank, actors)
                orders = ActorOrders(seconds, shards, weights.for_actors, steps, rank, actors)
                roster.call(actor, "work", orders, seconds=seconds)
            elif now - actor.called_at > max(1.0, shift_period_seconds(actors)):
                roster.call(actor, PING)
                actor.busy_share = 0.0
            else:
                return False
        return bool(roster.idle_actors)

    def _collect(self, timeout: float) -> None:
        for member, result in self._roster.collect(timeout):
            match result:
                case Failure():
                    self._state.mourn(member, result.description)
                case LearnerShift():
                    self._state.weights, self._state.exhausted = result.weights, result.exhausted
                    self._reports.append(result.report)
                case ActorReport():
                    share = result.busy_seconds / (clock.now() - member.called_at)
                    member.busy_share += 0.2 * (share - member.busy_share)
                    member.proven = member.proven or result.packets > 0
                    self._scored = self._scored or bool(result.scores)
                    self._reports.append(result)
                case Evaluation() if self._task and self._task_is_with is member:
                    self._task, member.proven, member.busy_share = None, True, 0.0
                    self._reports.append(result)
                case None if member.role == "evaluator":
                    member.busy_share = 1.0
                case list():
                    self._state.gate = result[1] if member.index == 0 else self._state.gate
                    self._reports += result
