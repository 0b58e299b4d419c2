"""The life of a run: train, evaluate, checkpoint, obey commands, and end in good order."""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from qfleet.capacity.plan import Plan
from qfleet.fleets.protocol import STALL_SECONDS, Fleet, Report
from qfleet.fleets.saver import Saver
from qfleet.runs.checkpoints import Progress
from qfleet.runs.lease import Lease
from qfleet.runs.status import State, Status
from qfleet.training.best_policy import BestPolicy
from qfleet.training.counters import Counters
from qfleet.training.interrupts import Interrupts
from qfleet.training.publisher import Publisher
from qfleet.training.resume import limit_reached
from qfleet.training.scaling import AutoScaler
from qfleet_core import clock
from qfleet_core.errors import BadInputError, DivergedError, TrainingError
from qfleet_core.records import Evaluation, Weights
from qfleet_core.saved_policy import SavedPolicy

Callback = Callable[[Status], bool | None]

STOPPED_BY_CALLBACK = "asked to by the callback"
_SHOW_EVERY_SECONDS = 1.0
_LATEST_EVERY_SECONDS = 10.0
_RESTORE_PATIENCE_SECONDS = 120.0


class Surroundings(NamedTuple):
    """What a supervisor works with, apart from the fleet."""

    lease: Lease
    saver: Saver
    publisher: Publisher
    interrupts: Interrupts
    callback: Callback | None


class Supervisor:
    def __init__(
        self,
        plan: Plan,
        fleet: Fleet,
        around: Surroundings,
        status: Status,
        progress: Progress,
        best: SavedPolicy | None,
    ) -> None:
        self._plan, self._config, self._fleet, self._around = plan, plan.config, fleet, around
        self.status = status.model_copy(update={"evaluations": progress.evaluations})
        self._counters = Counters(plan.config, progress, plan.spec.habits.frames_per_step)
        self._best_policy = BestPolicy(plan, fleet, progress, best)
        self._errand: str | None = None
        """What the supervisor has long been waiting for, once training is over."""
        self._callback_error: BaseException | None = None
        self._scaled, self._wanted = progress.scaled_actors, status.actors_wanted
        auto = plan.config.actors.count == "auto"
        self._scaler = AutoScaler(plan.config) if auto else None
        self._answers: dict[str, str] = {}
        self._asked_to_stop: str | None = None
        self._shown_at = self._saved_at = clock.now()
        self._latest_at = -math.inf

    def run(self) -> Status:
        try:
            if self._scaled and (refusal := self._scale(self._scaled)):
                self._around.publisher.say(f"Not scaling back to {self._scaled} actors. {refusal}")
                self._scaled = None
            while not (ending := self._ending()):
                self._best_policy.begin_if_due(
                    self._counters.env_steps, self._counters.newest_score
                )
                self._advance()
                self._obey()
                self._keep_up()
            if self._counters.started or ending[0] == "finished":
                self._end()
        except KeyboardInterrupt:
            self._show("stopped", "interrupted twice, before the last checkpoint was complete")
            raise
        except Exception as error:
            # Diverged numbers must not replace good ones; after any other failure, keep the work.
            if not isinstance(error, DivergedError):
                self._rescue()
            self._show("failed", str(error) or type(error).__name__)
            if isinstance(error, OSError | BadInputError):  # too late to be the input's fault
                raise TrainingError(str(error)) from error
            raise
        if raised := self._callback_error:
            self._show("failed", f"the callback raised {raised!r}")
            raise raised
        # An interrupt during the last evaluation leaves that to the next `train`.
        self._show(*(self._interruption() or ending))
        return self.status

    def _rescue(self) -> None:
        try:
            self._halt_and_save(hurried=True)
        except Exception as error:
            self._around.publisher.say(f"Saving failed too, so the last checkpoint stands: {error}")

    def _interruption(self) -> tuple[State, str] | None:
        if self._callback_error:
            return "failed", "the callback raised"
        signal = self._around.interrupts.received
        return ("stopped", f"interrupted by {signal.name}") if signal else None

    def _ending(self) -> tuple[State, str] | None:
        if interruption := self._interruption():
            return interruption
        if self._asked_to_stop:
            return "stopped", self._asked_to_stop
        if self._plan.table and self._fleet.exhausted:
            return "finished", self._plan.table.outcome
        stop = self._config.stop
        # The step limit counts once the learner has trained on all that those steps earned.
        steps = (stop.env_steps or 0) if self._fleet.exhausted else 0
        score = self._best_policy.comparable_score
        reason = limit_reached(stop, steps, self._counters.seconds, score, self._counters.dollars)
        if reason and self._fleet.missing and not self._fleet.processes():
            return "stopped", f"{reason} while waiting for room in the cluster"
        return ("finished", reason) if reason else None

    def _advance(self) -> None:
        self._around.lease.check()
        self._absorb(self._fleet.advance())

    def _absorb(self, reports: list[Report]) -> None:
        if self._fleet.ready:
            self._counters.start_clock()
        for report in reports:
            self._counters.add(report)
            if isinstance(report, Evaluation) and (best := self._best_policy.judge(report)):
                self._around.publisher.keep("best", best)
        news = self._best_policy.count != self.status.evaluations
        if news or clock.now() - self._shown_at >= _SHOW_EVERY_SECONDS:
            self._show("running" if self._counters.started else "starting")

    def _obey(self) -> None:
        for command in self._around.publisher.commands():
            if command.actors is None:
                self._asked_to_stop = "asked to by `qfleet stop`"
                continue
            refusal = self._scale(command.actors)
            self._answers = dict([*self._answers.items(), (command.id, refusal)][-8:])
            if not refusal:
                self._scaled = command.actors
        if self._scaler and self._scaled is None and self.status.actors_wanted == self._wanted:
            wanted = self._scaler.wanted(self.status, self._fleet.cores)
            while wanted != self._wanted and self._scale(wanted):
                self._scaler.stay_below(wanted)
                wanted = max(self._wanted, wanted - 1)

    def _scale(self, actors: int) -> str:
        """Gives the reason if it cannot."""
        if self._plan.spec.habits.alone and actors > 1:
            return f"Only one instance of {self._config.env.id} can exist at a time."
        try:
            self._fleet.scale(actors)
        except BadInputError as error:
            return str(error)
        self._around.publisher.say(f"Scaling from {self._wanted} to {actors} actors.")
        self._wanted = actors
        return ""

    def _keep_up(self) -> None:
        now = clock.now()
        if not self._fleet.ready:
            return
        if now - self._latest_at >= _LATEST_EVERY_SECONDS:
            self._keep_latest()
        # Begun early enough to be complete before the last one is a whole interval old.
        saver = self._around.saver
        gap = self._config.checkpoint.every_seconds - 1.5 * saver.took_seconds
        if saver.idle and now - self._saved_at >= gap:
            self._save(replay=True)

    def _keep_latest(self) -> Weights | None:
        self._latest_at = clock.now()
        if weights := self._fleet.weights():
            policy = SavedPolicy(self._plan.policy_info(self._counters.env_steps), weights)
            self._around.publisher.keep("latest", policy)
        return weights

    def _save(self, replay: bool) -> None:
        saver, evaluations = self._around.saver, self._best_policy
        self._saved_at = clock.now()
        saved_keys = [saver.checkpoints.saved_keys(shard) for shard in range(self._config.shards)]
        progress = self._counters.progress(evaluations.fields() | {"scaled_actors": self._scaled})
        saver.save(self._fleet.snapshot(saved_keys if replay else None), progress, evaluations.best)

    def _save_now(self, replay: bool) -> None:
        if self._fleet.has_model:
            self._save(replay and self._fleet.ready)
            self._await_saver()

    def _await(self, errand: str, done: Callable[[], object], seconds: float = math.inf) -> None:
        started = clock.now()
        while not done() and (waited := clock.now() - started) < seconds:
            self._errand = errand if waited > STALL_SECONDS else None
            self._advance()
        self._errand = None

    def _await_saver(self) -> None:
        self._await("a checkpoint to be written", lambda: self._around.saver.idle)

    def _await_evaluation(self) -> None:
        best = self._best_policy
        self._await("the last evaluation", lambda: not best.busy or self._interruption())

    def _await_restore(self) -> None:
        errand, fleet = "the learner and the replay to be restored", self._fleet
        self._await(errand, lambda: fleet.ready or self._interruption(), _RESTORE_PATIENCE_SECONDS)

    def _halt_and_save(self, hurried: bool) -> Weights | None:
        """Saves what is there. In a hurry the model goes first, and no restore is waited for."""
        self._around.lease.check()
        self._around.saver.abandon()
        self._absorb(self._fleet.halt())
        if not hurried:
            self._await_restore()
        if not self._fleet.has_model:
            self._around.publisher.say("The learner is down, so the last checkpoint stands.")
            return None
        weights = self._keep_latest()
        self._await_saver()
        if hurried and self._fleet.ready:
            self._save_now(replay=False)
        self._save_now(replay=True)
        return weights

    def _end(self) -> None:
        saver = self._around.saver
        weights = self._halt_and_save(hurried=self._interruption() is not None)
        if not self._interruption():
            self._await_restore()
            if not (weights := weights or self._keep_latest()):
                raise TrainingError("The run had to end while its learner was down.")
            if self._config.eval.episodes:
                self._best_policy.begin(weights, self._counters.env_steps)
                self._await_evaluation()
            if self._config.eval.episodes and not self._interruption():
                self._best_policy.confirm()
                self._await_evaluation()
            self._await_restore()
            self._save_now(replay=saver.failure is not None)
        if weights and saver.failure:
            raise TrainingError(f"The last checkpoint could not be written: {saver.failure}")

    def _show(self, state: State, reason: str | None = None) -> None:
        live, saved_at = state in ("starting", "running"), self._around.saver.saved_at
        processes = self._fleet.processes()
        silent = [process.silent for process in processes if process.role == "actor"]
        evaluations = self._best_policy.fields().items()
        fields: dict[str, Any] = self._counters.snapshot(len(silent)) | {
            **{name: value for name, value in evaluations if name in Status.model_fields},
            "state": state,
            "processes": tuple(processes),
            "actors": silent.count(False),
            "actors_silent": silent.count(True),
            "waiting_for": self._fleet.waiting_for or self._errand,
            "actors_wanted": self._wanted,
            "missing": self._fleet.missing,
            "recovering": state == "running" and not self._fleet.ready,
            "checkpoint_age_seconds": saved_at and time.time() - saved_at,
            "answers": self._answers,
        }
        if table := self._plan.table:
            share = min(1.0, fields["episodes"] / table.episodes) if table.episodes else None
            fields |= {"progress": share, "bottleneck": None}
        if fields["evicted_for_memory"] and not self.status.evicted_for_memory:
            self._around.publisher.say(
                f"The replay's memory budget holds only about {fields['replay_size']:,} of "
                f"replay.capacity={self._config.replay.capacity} transitions, so the oldest go "
                "early. Raise replay.memory_gb to keep more."
            )
        status = self.status.model_copy(update=fields)
        self.status = self._around.publisher.show(status if live else status.ended(state, reason))
        if live and self._around.callback and not self._callback_error:
            try:
                if self._around.callback(self.status):
                    self._asked_to_stop = STOPPED_BY_CALLBACK
            except BaseException as error:  # the caller's own, to be raised once the run is saved
                self._callback_error = error
        self._shown_at = clock.now()
