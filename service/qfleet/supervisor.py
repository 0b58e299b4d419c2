"""The life of a run: train, evaluate, checkpoint, obey commands, and end in good order."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from qfleet.bulletin import Bulletin
from qfleet.checkpoints import Progress
from qfleet.evaluations import Evaluations
from qfleet.fleet import Fleet, Report
from qfleet.interrupts import Interrupts
from qfleet.lease import Lease
from qfleet.preflight import Plan
from qfleet.resume import limit_reached
from qfleet.saver import Saver
from qfleet.scaling import AutoScaler
from qfleet.status import State, Status
from qfleet.tally import Tally
from qfleet_core.errors import BadInputError, DivergedError, TrainingError
from qfleet_core.records import Evaluation, Weights
from qfleet_core.saved_policy import SavedPolicy

Callback = Callable[[Status], bool | None]

STOPPED_BY_CALLBACK = "asked to by the callback"
_SHOW_EVERY_SECONDS = 1.0
_LATEST_EVERY_SECONDS = 10.0
_RESTORE_PATIENCE_SECONDS = 120.0


@dataclass(frozen=True)
class Surroundings:
    """What a supervisor works with, apart from the fleet."""

    lease: Lease
    saver: Saver
    bulletin: Bulletin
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
        self.status = status
        self._tally = Tally(plan.config, progress, plan.spec.habits.frames_per_step)
        self._evaluations = Evaluations(plan, progress, best)
        self._scaled, self._wanted = progress.scaled_actors, status.actors_wanted
        auto = plan.config.actors.count == "auto"
        self._scaler = AutoScaler(plan.config, plan.cores) if auto else None
        self._answers: dict[str, str] = {}
        self._asked_to_stop: str | None = None
        self._shown_at = self._saved_at = time.monotonic()
        self._latest_at = -math.inf

    def run(self) -> Status:
        try:
            if self._scaled and (refusal := self._scale(self._scaled)):
                self._around.bulletin.say(f"Not scaling back to {self._scaled} actors. {refusal}")
                self._scaled = None
            while not (ending := self._ending()):
                self._advance()
                self._evaluations.begin_if_due(self._fleet, self._tally.env_steps)
                self._obey()
                self._keep_up()
            if self._tally.started or ending[0] == "finished":
                self._end()
        except KeyboardInterrupt:
            self._show("stopped", "interrupted twice, before the last checkpoint was complete")
            raise
        except Exception as error:
            # Diverged numbers must not replace good ones; after any other failure, keep the work.
            if not isinstance(error, DivergedError):
                with suppress(Exception):
                    self._halt_and_save(hurried=True)
            self._show("failed", str(error) or type(error).__name__)
            if isinstance(error, OSError | BadInputError):  # too late to be the input's fault
                raise TrainingError(str(error)) from error
            raise
        # An interrupt during the last evaluation leaves that to the next `train`.
        self._show(*(self._interruption() or ending))
        return self.status

    def _interruption(self) -> tuple[State, str] | None:
        signal = self._around.interrupts.received
        return ("stopped", f"interrupted by {signal.name}") if signal else None

    def _ending(self) -> tuple[State, str] | None:
        if interruption := self._interruption():
            return interruption
        if self._asked_to_stop:
            return "stopped", self._asked_to_stop
        stop = self._config.stop
        # The step limit counts once the learner has trained on all that those steps earned.
        steps = (stop.env_steps or 0) if self._fleet.exhausted else 0
        reason = limit_reached(
            stop, steps, self._tally.seconds, self._evaluations.best_score, self._tally.dollars
        )
        return ("finished", reason) if reason else None

    def _advance(self) -> None:
        self._around.lease.check()
        self._absorb(self._fleet.advance())

    def _absorb(self, reports: list[Report]) -> None:
        if self._fleet.ready:
            self._tally.start_clock()
        news = False
        for report in reports:
            self._tally.add(report)
            if isinstance(report, Evaluation):
                news = True
                if best := self._evaluations.judge(report):
                    self._around.bulletin.keep("best", best)
        if news or time.monotonic() - self._shown_at >= _SHOW_EVERY_SECONDS:
            self._show("running" if self._tally.started else "starting")

    def _obey(self) -> None:
        for command in self._around.bulletin.commands():
            if command.actors is None:
                self._asked_to_stop = "asked to by `qfleet stop`"
                continue
            refusal = self._scale(command.actors)
            self._answers = dict([*self._answers.items(), (command.id, refusal)][-8:])
            if not refusal:
                self._scaled = command.actors
        if self._scaler and self._scaled is None and self.status.actors_wanted == self._wanted:
            wanted = self._scaler.wanted(self.status)
            if wanted != self._wanted and self._scale(wanted):
                self._scaler.stay_below(wanted)

    def _scale(self, actors: int) -> str:
        """Gives the reason if it cannot."""
        if self._plan.spec.habits.alone and actors > 1:
            return f"Only one instance of {self._config.env.id} can exist at a time."
        try:
            self._fleet.scale(actors)
        except BadInputError as error:
            return str(error)
        self._around.bulletin.say(f"Scaling from {self._wanted} to {actors} actors.")
        self._wanted = actors
        return ""

    def _keep_up(self) -> None:
        now = time.monotonic()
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
        self._latest_at = time.monotonic()
        if weights := self._fleet.weights():
            policy = SavedPolicy(self._plan.policy_info(self._tally.env_steps), weights)
            self._around.bulletin.keep("latest", policy)
        return weights

    def _save(self, replay: bool) -> None:
        saver, evaluations = self._around.saver, self._evaluations
        self._saved_at = time.monotonic()
        saved_keys = [saver.checkpoints.saved_keys(shard) for shard in range(self._config.shards)]
        progress = self._tally.progress(evaluations.next_env_steps, self._scaled)
        saver.save(self._fleet.snapshot(saved_keys if replay else None), progress, evaluations.best)

    def _save_now(self, replay: bool) -> None:
        if self._fleet.has_model:
            self._save(replay and self._fleet.ready)
            self._await_saver()

    def _await_saver(self) -> None:
        while not self._around.saver.idle:
            self._advance()

    def _await_restore(self) -> None:
        deadline = time.monotonic() + _RESTORE_PATIENCE_SECONDS
        while not (self._fleet.ready or self._interruption() or time.monotonic() > deadline):
            self._advance()

    def _halt_and_save(self, hurried: bool) -> Weights | None:
        """Saves what is there. In a hurry the model goes first, and no restore is waited for."""
        self._around.lease.check()
        self._around.saver.abandon()
        self._absorb(self._fleet.halt())
        if not hurried:
            self._await_restore()
        if not self._fleet.has_model:
            self._around.bulletin.say("The learner is down, so the last checkpoint stands.")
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
                self._evaluations.begin(self._fleet, weights, self._tally.env_steps)
            while self._evaluations.busy and not self._interruption():
                self._advance()
            self._await_restore()
            self._save_now(replay=saver.failure is not None)
        if weights and saver.failure:
            raise TrainingError(f"The last checkpoint could not be written: {saver.failure}")

    def _show(self, state: State, reason: str | None = None) -> None:
        self._shown_at = time.monotonic()
        live, saved_at = state in ("starting", "running"), self._around.saver.saved_at
        processes = self._fleet.processes()
        actors = sum(process.role == "actor" for process in processes)
        fields = self._tally.snapshot(actors) | {
            "state": state,
            "reason": reason,
            "eval_score": self._evaluations.best_score,
            "processes": tuple(processes) if live else (),
            "actors": actors if live else 0,
            "actors_wanted": self._wanted,
            "missing": self._fleet.missing if live else None,
            "recovering": state == "running" and not self._fleet.ready,
            "checkpoint_age_seconds": saved_at and time.time() - saved_at,
            "answers": self._answers,
        }
        if fields["evicted_for_memory"] and not self.status.evicted_for_memory:
            self._around.bulletin.say(
                f"The replay's memory budget holds only about {fields['replay_size']:,} of "
                f"replay.capacity={self._config.replay.capacity} transitions, so the oldest go "
                "early. Raise replay.memory_gb to keep more."
            )
        self.status = self._around.bulletin.show(self.status.model_copy(update=fields))
        if live and self._around.callback and self._around.callback(self.status):
            self._asked_to_stop = STOPPED_BY_CALLBACK
