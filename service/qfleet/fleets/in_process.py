"""What the fleets that need no other process share: training and evaluating by turns."""

import os
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator

from qfleet.capacity.plan import Plan
from qfleet.fleets.protocol import Report, Task
from qfleet.runs.roles import Role
from qfleet.runs.status import Process
from qfleet_actors.evaluator import Evaluator
from qfleet_core.errors import BadInputError
from qfleet_core.records import Evaluation

_SLICE_SECONDS = 0.2


class InProcess(ABC):
    """Reports come only where `turns` yields True, so that timing decides nothing."""

    ready = has_model = True
    missing: str | None = None
    waiting_for: str | None = None

    def __init__(self, plan: Plan, turns: Iterator[bool | None], roles: list[Role]) -> None:
        self._seed, self.cores, self._roles = plan.config.seed, plan.cores, roles
        self._evaluator = Evaluator(plan.policy_info(), device=plan.config.actors.device)
        self._training: Iterator[bool | None] | None = turns
        self._evaluating: Iterator[Evaluation | None] | None = None

    def advance(self) -> list[Report]:
        deadline = time.monotonic() + _SLICE_SECONDS
        while time.monotonic() < deadline:
            if self._evaluating:
                if evaluation := next(self._evaluating):
                    self._evaluating = None
                    return [evaluation]
            elif not self._training:
                time.sleep(0.005)  # the supervisor is waiting for a checkpoint
                break
            elif next(self._training, True):
                return self._reports()
        return []

    def evaluate(self, task: Task) -> None:
        self._evaluating = self._evaluator.steps(task.weights, self._seed, *task.episodes)

    def effort_of(self, evaluation: Evaluation) -> float:
        return evaluation.steps

    def scale(self, actors: int) -> None:
        raise BadInputError("A --serial run or a table has one process, and cannot be scaled.")

    def halt(self) -> list[Report]:
        self._training = self._evaluating = None
        return self._reports()

    def processes(self) -> list[Process]:
        return [Process(role=r, node=socket.gethostname(), pid=os.getpid()) for r in self._roles]

    @abstractmethod
    def _reports(self) -> list[Report]: ...
