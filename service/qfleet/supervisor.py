"""The life of a run: train, evaluate, keep the best policy, and stop."""

import time
from collections.abc import Callable, Sequence

from qfleet.fleet import Fleet, Report
from qfleet.interrupts import Interrupts
from qfleet.preflight import Plan
from qfleet.run_folder import RunFolder, Which
from qfleet.status import State, Status
from qfleet.tally import Tally
from qfleet_core.records import Evaluation, Weights
from qfleet_core.saved_policy import SavedPolicy


class Supervisor:
    def __init__(
        self,
        plan: Plan,
        folder: RunFolder,
        status: Status,
        watchers: Sequence[Callable[[Status], None]],
        interrupts: Interrupts,
    ) -> None:
        self._plan, self._config, self._folder = plan, plan.config, folder
        self._watchers, self._interrupts = watchers, interrupts
        self.status = status
        self._tally = Tally(plan.config)
        self._started: float | None = None
        self._last_shown = 0.0
        self._evaluating: tuple[Weights, int] | None = None
        self._evaluations_begun = 0
        self._next_evaluation = plan.config.eval.every_env_steps
        self._best: float | None = None

    def run(self, fleet: Fleet) -> None:
        self._fleet = fleet
        try:
            while not (reason := self._reason_to_stop()):
                self._absorb(fleet.advance())
                due = self._tally.env_steps >= self._next_evaluation
                if due and not self._evaluating and fleet.evaluation_is_affordable:
                    self._evaluate()
            if fleet.ready:
                self._absorb(fleet.halt())
                self._save("latest", fleet.weights(), self._tally.env_steps, None)
                self._evaluate()
                while self._evaluating and not self._interrupts.received:
                    self._absorb(fleet.advance())
        except BaseException as error:
            self._show("failed", str(error))
            raise
        self._show("stopped" if self._interrupts.received else "finished", reason)

    @property
    def _seconds(self) -> float:
        return 0.0 if self._started is None else time.monotonic() - self._started

    def _reason_to_stop(self) -> str | None:
        stop = self._config.stop
        if self._interrupts.received:
            return f"interrupted by {self._interrupts.received.name}"
        if stop.score is not None and self._best is not None and self._best >= stop.score:
            return f"reached stop.score={stop.score:g}"
        if self._fleet.exhausted:
            return f"reached stop.env_steps={stop.env_steps}"
        if stop.seconds is not None and self._seconds >= stop.seconds:
            return f"reached stop.seconds={stop.seconds:g}"
        return None

    def _absorb(self, reports: list[Report]) -> None:
        if self._started is None and self._fleet.ready:
            self._started = time.monotonic()
        for report in reports:
            self._tally.add(report)
            if isinstance(report, Evaluation) and self._evaluating:
                if self._best is None or report.mean >= self._best:
                    self._best = report.mean
                    self._save("best", *self._evaluating, report.mean)
                self._evaluating = None
        if time.monotonic() - self._last_shown > 1:
            self._show("running" if self._started else "starting")

    def _evaluate(self) -> None:
        self._evaluating = (self._fleet.weights(), self._tally.env_steps)
        self._fleet.evaluate(self._evaluating[0], self._evaluations_begun)
        self._evaluations_begun += 1
        self._next_evaluation = self._tally.env_steps + self._config.eval.every_env_steps

    def _save(self, which: Which, weights: Weights, env_steps: int, score: float | None) -> None:
        policy = SavedPolicy(self._plan.policy_info(env_steps, score), weights)
        self._folder.write_policy(which, policy)

    def _show(self, state: State, reason: str | None = None) -> None:
        self._last_shown = time.monotonic()
        processes = self._fleet.processes()
        actors = sum(process.role == "actor" for process in processes)
        fields = self._tally.snapshot(self._seconds, actors)
        fields.update(state=state, reason=reason, eval_score=self._best, time=time.time())
        fields.update(processes=tuple(processes), actors=actors)
        self.status = self.status.model_copy(update=fields)
        self._folder.write_status(self.status)
        self._folder.record(self.status)
        for watcher in self._watchers:
            watcher(self.status)
