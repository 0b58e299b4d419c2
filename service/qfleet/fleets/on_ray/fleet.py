"""The roles on Ray: keeps every place filled, restores what dies, and hands out shifts."""

import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from qfleet.capacity.plan import Plan
from qfleet.fleets.on_ray import transfers
from qfleet.fleets.on_ray.capacity import Capacity
from qfleet.fleets.on_ray.member import Member
from qfleet.fleets.on_ray.replay_shell import Published, ReplayShell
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
from qfleet.fleets.protocol import Origin, Report, Restart, Restored, RoleLostError, Snapshot, Task
from qfleet.fleets.saver import Saver
from qfleet.runs.checkpoints import Checkpoints, Manifest
from qfleet.runs.env_output import OutputLog
from qfleet.runs.status import Process
from qfleet_core import clock
from qfleet_core.errors import TrainingError
from qfleet_core.records import ActorReport, Evaluation, GateReport, LearnerState, Weights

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

    def __init__(
        self,
        plan: Plan,
        origin: Origin,
        capacity: Capacity,
        sentry: Sentry,
        saver: Saver,
        say: Callable[[str], None],
        output: OutputLog,
    ) -> None:
        self._plan, self._config, self._origin = plan, plan.config, origin
        self._saver, self._say = saver, say
        self._capacity, self._sentry, self._ray_is_gone = capacity, sentry, False
        self._roster = Roster(plan.config.supervision, output, capacity.placement.private)
        self._stalls = Stalls(self._roster, plan.config.supervision)
        self._code = UserCode.of(plan)
        self._lives = itertools.count()
        progress = origin.manifest and origin.manifest.progress
        self._gate = GateReport(0, 0, None)
        if progress:
            self._gate = GateReport(progress.env_steps, 0, progress.sampler_state)

        self._shards: list[Any] = []
        """Empty until the replay is open."""
        self._weights: Published | None = None
        """None until the learner has begun."""
        self._opening: Future[Manifest | None] | None = None
        self._loading: Future[LearnerState | None] | None = None
        self._lost: set[str] = set()
        self._task: Task | None = None
        self._task_is_with: Member | None = None
        self._reports: list[Report] = []
        self._launched = self._halted = self._scored = self.exhausted = False
        self.effort, self._advanced_at = 0.0, clock.now()

    @property
    def ready(self) -> bool:
        return self._launched and self._connected

    @property
    def has_model(self) -> bool:
        return self._launched and self._weights is not None

    @property
    def missing(self) -> str | None:
        return self._capacity.missing

    @property
    def waiting_for(self) -> str | None:
        return self._stalls.waiting_for

    @property
    def cores(self) -> int:
        return self._capacity.cores

    def effort_of(self, evaluation: Evaluation) -> float:
        return evaluation.busy_seconds

    def advance(self) -> list[Report]:
        if self._sentry.loss and not self._ray_is_gone:
            self._ray_is_gone = True  # roles that still live can be saved, with no call to the GCS
            raise TrainingError(self._sentry.loss)
        roster, more_to_launch = self._roster, not self._ray_is_gone and self._fill_places()
        self._open_replay()
        self._begin_learner()
        self._hand_out_shifts()
        more_to_call = self._call_actors()
        hurried = self._halted or not (self._launched or self.missing)
        self._collect(0.0 if more_to_launch or more_to_call else 0.01 if hurried else 0.1)
        if not self._ray_is_gone:
            self._capacity.watch(roster)
        self._launched = self._launched or (self._connected and self._has_its_actors())
        working = 1 + roster.started_actors * self._config.actors.threads
        then, self._advanced_at = self._advanced_at, clock.now()
        self.effort += (self._advanced_at - then) * min(working, max(1, self.cores))
        self._stalls.watch(self._reports, self.missing, self.ready, self._halted)
        reports, self._reports = self._reports, []
        return reports

    def weights(self) -> Weights | None:
        with suppress(RoleLostError):
            heard = self._roster.silent.isdisjoint(self._roster.of("learner"))
            if self._weights and heard and self._sentry.raylet_answers():
                shared: Weights = transfers.fetch(self._weights.reference, timeout=10)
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
        self._capacity.ask(actors)

    def snapshot(self, saved_keys: Sequence[int] | None) -> Snapshot:
        (learner,), shards = self._roster.of("learner"), self._roster.of("replay")
        taken = transfers.snapshot(learner.handle, self._shards, saved_keys)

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
        self._roster.excused |= {"actor", "evaluator"}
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
        for member in self._roster.of("replay") if self._shards else ():
            self._ask_last(member, "report")
        reports, self._reports = self._reports, []
        return reports

    def processes(self) -> list[Process]:
        silent, members = self._roster.silent, self._roster.members.values()
        return [
            each.process.model_copy(update={"silent": True}) if each in silent else each.process
            for each in members
            if each.process
        ]

    def close(self) -> None:
        self._roster.close()

    @property
    def _connected(self) -> bool:
        return bool(self._shards) and self._weights is not None

    def _has_its_actors(self) -> bool:
        """Start-up ends when every actor that has found room is there."""
        started = self._roster.started_actors
        if self._halted or started >= self._capacity.wanted:
            return True
        return bool(started and self.missing) and all(
            actor.started for actor in self._roster.placed("actor")
        )

    def _core(self) -> list[Member]:
        return [*self._roster.of("learner"), *self._roster.of("replay")]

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
            for member in filter(roster.__contains__, self._core()):
                roster.dismiss(member)
                self._forget(member)
            return False
        if plan.spec.habits.alone and roster.is_seeing_off:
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

    def _open_replay(self) -> None:
        members = sorted(self._roster.of("replay"), key=lambda member: member.index)
        if self._shards or sum(member.started for member in members) < self._config.shards:
            return
        shards, gate, lost = (
            [member.handle for member in members],
            self._gate,
            "replay" in self._lost,
        )

        def restore(checkpoints: Checkpoints) -> Manifest | None:
            manifest = checkpoints.rewind_replay() if lost else self._origin.manifest
            return transfers.open_replay(shards, gate, checkpoints, manifest)

        self._opening = self._opening or self._saver.submit(restore)
        if not self._succeeded(self._opening, members[0]):
            return
        manifest, self._shards, self._opening = self._opening.result(), shards, None
        if lost and manifest and manifest.shards:
            self._reports.append(Restored(manifest.updates))
            self._say(f"Restored the replay from the checkpoint at update {manifest.updates:,}.")
        elif lost:
            self._say("The replay has no checkpoint yet, so it starts afresh and refills first.")

    def _begin_learner(self) -> None:
        learner, lost = self._roster.members.get(("learner", 0)), "learner" in self._lost
        if self._weights or not learner or not learner.started or learner.call:
            return

        def load(checkpoints: Checkpoints) -> LearnerState | None:
            manifest = checkpoints.newest_model() if lost else self._origin.manifest
            return checkpoints.model(manifest).learner if manifest else None

        self._loading = self._loading or self._saver.submit(load)
        if not self._succeeded(self._loading, learner):
            return
        state, self._loading = self._loading.result(), None
        self._roster.call(learner, "begin", state or self._origin.weights)
        if lost and self._shards:
            self._shards[0].forgive.remote()
        if lost and state:
            self._reports.append(Restored(state.updates))
            self._say(f"Restored the learner from the checkpoint at update {state.updates:,}.")
        elif lost:
            self._say("The learner has no checkpoint yet, so it starts afresh.")

    def _succeeded(self, restore: Future[Any], member: Member) -> bool:
        """Whether a restore is over. One that fails counts against its role, which starts again."""
        if restore.done() and isinstance(error := restore.exception(), RoleLostError | OSError):
            self._replace(member, self._roster.fail(member, f"could not be restored: {error}"))
            return False
        return restore.done()

    def _hand_out_shifts(self) -> None:
        roster, now = self._roster, clock.now()
        training = self.ready and not self._halted
        for member in (*self._core(), *roster.of("evaluator")):
            if member.call or not member.started:
                continue
            if member.role == "learner" and training:
                threads = self._capacity.learner_threads(member, roster)
                roster.call(member, "work", _SHIFT_SECONDS, self._shards, threads)
            elif member.role == "evaluator" and self._task:
                task = None if self._task_is_with is member else self._task
                self._task_is_with = member
                roster.call(member, "work", _SHIFT_SECONDS, task)
            elif member.role == "replay" and self._shards:
                if now - member.called_at > _SHIFT_SECONDS / 2:
                    roster.call(member, "report")
            elif now - member.called_at > 1:
                roster.call(member, "__ray_ready__")
                member.busy_share = 0.0

    def _call_actors(self) -> bool:
        """Gives idle actors a shift, or between shifts a heartbeat. Says whether more are due."""
        roster, now, actors = self._roster, clock.now(), self._roster.started_actors
        for actor in list(itertools.islice(roster.idle_actors.values(), _ACTORS_PER_ROUND)):
            if self.ready and self._weights and not self._halted:
                rank, steps = roster.rank(actor), self._gate.env_steps
                seconds = shift_seconds(now, rank, actors)
                orders = ActorOrders(seconds, self._shards, self._weights, steps, rank, actors)
                roster.call(actor, "work", orders, seconds=seconds)
            elif now - actor.called_at > max(1.0, shift_period_seconds(actors)):
                roster.call(actor, "__ray_ready__")
                actor.busy_share = 0.0
            else:
                return False
        return bool(roster.idle_actors)

    def _collect(self, timeout: float) -> None:
        for member, result in self._roster.collect(timeout):
            match result:
                case Failure():
                    self._replace(member, result)
                case LearnerShift():
                    self._weights, self.exhausted = result.weights, result.exhausted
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
                    self._gate = result[1] if member.index == 0 else self._gate
                    self._reports += result

    def _replace(self, member: Member, failure: Failure) -> None:
        """`_fill_places` starts its successor."""
        if member.role not in self._roster.excused:
            self._say(f"{failure.description}. Replacing it.")
            self._reports.append(Restart(member.role))
            self._forget(member)

    def _forget(self, member: Member) -> None:
        """What went with a member."""
        self._lost |= {member.role} if member.started else set()
        if member.role == "learner":
            self._weights, self._loading, self.exhausted = None, None, False
        elif member.role == "replay":
            # Shards are restored together, so that they and their gate agree.
            self._shards, self._opening, self.exhausted = [], None, False
            for other in self._roster.of("replay"):
                self._roster.dismiss(other)
