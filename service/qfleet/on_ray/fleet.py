"""The supervisor's side of the Ray actors: it starts them and hands out their shifts."""

import os
import socket
import sys
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError, RayTaskError

from qfleet import machine
from qfleet.fleet import Report
from qfleet.on_ray.placement import Placement, Resources
from qfleet.on_ray.replay_shell import Published, ReplayShell
from qfleet.on_ray.shells import ActorShell, EvaluatorShell, LearnerShell, LearnerShift, UserCode
from qfleet.preflight import Plan
from qfleet.status import Process, Role
from qfleet_actors.envs import find_env
from qfleet_core.errors import TrainingError
from qfleet_core.records import Evaluation, Weights

_SHIFT_SECONDS = 0.25
_FREE_EVALUATION_SECONDS = 20.0


class Whereabouts(NamedTuple):
    node: str
    pid: int
    cores: int


def _whereabouts(_shell: object) -> Whereabouts:
    return Whereabouts(socket.gethostname(), os.getpid(), machine.cores())


@dataclass(eq=False)
class _Member:
    role: Role
    handle: Any
    where: Whereabouts | None = None


class RayFleet:
    def __init__(self, plan: Plan, placement: Placement) -> None:
        self._config = config = plan.config
        self._calls: dict[Any, _Member] = {}
        self._members: list[_Member] = []
        registration = None if ":" in config.env.id else find_env(config.env.id)
        code = UserCode(list(sys.path), registration)
        options: Resources = {"num_cpus": 0, "max_concurrency": 100_000}
        self._replay = self._start("replay", ReplayShell, options, plan)
        replay = self._replay.handle
        self._learner = self._start("learner", LearnerShell, placement.learner, plan, replay)
        for index in range(config.actors.count):
            self._start("actor", ActorShell, placement.actor, plan, code, index, replay)
        self._evaluator = self._start("evaluator", EvaluatorShell, placement.evaluator, plan, code)
        self._weights: Published | None = None
        self._task: tuple[Weights, int] | None = None
        self._evaluating = self._halted = self.exhausted = False
        self._evaluation_seconds = self._actor_cores = 0.0
        self._started = self._last_poll = time.monotonic()

    @property
    def ready(self) -> bool:
        return self._weights is not None and all(member.where for member in self._members)

    @property
    def evaluation_is_affordable(self) -> bool:
        core_seconds = (time.monotonic() - self._started) * 2
        return self._evaluation_seconds <= _FREE_EVALUATION_SECONDS + 0.05 * core_seconds

    def advance(self) -> list[Report]:
        self._assign()
        return self._collect(timeout=0.1)

    def weights(self) -> Weights:
        assert self._weights is not None
        weights: Weights = ray.get(self._weights.reference)
        return Weights(weights.version, weights.flat.copy(), weights.layout)

    def evaluate(self, weights: Weights, number: int) -> None:
        self._task, self._evaluating = (weights, number), True

    def halt(self) -> list[Report]:
        self._halted = True
        reports = []
        while self._learner in self._calls.values():
            reports += self._collect(timeout=0.1)
        self._calls[self._learner.handle.finish.remote()] = self._learner
        while self._learner in self._calls.values():
            reports += self._collect(timeout=0.1)
        return [*reports, ray.get(self._replay.handle.report.remote())]

    def processes(self) -> list[Process]:
        return [
            Process(role=member.role, node=member.where.node, pid=member.where.pid)
            for member in self._members
            if member.where
        ]

    def close(self) -> None:
        closing = [m.handle.close.remote() for m in self._members if m.role != "replay" and m.where]
        ray.wait(closing, num_returns=len(closing), timeout=5)
        for member in self._members:
            ray.kill(member.handle)

    def _start(self, role: Role, shell: type, options: Resources, *arguments: object) -> _Member:
        member = _Member(role, ray.remote(**options)(shell).remote(*arguments))
        self._members.append(member)
        self._calls[member.handle.__ray_call__.remote(_whereabouts)] = member
        return member

    def _assign(self) -> None:
        busy, now = set(self._calls.values()), time.monotonic()
        for member in self._members:
            if member in busy:
                continue
            work = None
            if member.role == "evaluator" and self._evaluating:
                work, self._task = member.handle.work.remote(_SHIFT_SECONDS, self._task), None
            elif self._halted:
                pass
            elif member.role == "learner":
                work = member.handle.work.remote(_SHIFT_SECONDS if self._weights else 0, 1)
            elif member.role == "actor" and self.ready:
                work = member.handle.work.remote(2 * _SHIFT_SECONDS, self._weights)
            elif member.role == "replay" and now - self._last_poll > _SHIFT_SECONDS:
                work, self._last_poll = member.handle.report.remote(), now
            if work:
                self._calls[work] = member

    def _collect(self, timeout: float) -> list[Report]:
        reports: list[Report] = []
        for call in ray.wait(list(self._calls), timeout=timeout)[0]:
            member = self._calls.pop(call)
            try:
                result = ray.get(call)
            except RayTaskError as error:
                if isinstance(error.cause, TrainingError):
                    raise error.cause from None
                raise TrainingError(f"The {member.role} failed.\n{error.traceback_str}") from None
            except RayError as error:
                raise TrainingError(f"The {member.role} died. {error}") from None
            match result:
                case Whereabouts():
                    member.where = result
                case LearnerShift():
                    self._weights, self.exhausted = result.weights, result.exhausted
                    reports.append(result.report)
                case Evaluation() if self._task is None:
                    self._evaluating = False
                    self._evaluation_seconds += result.busy_seconds
                    reports.append(result)
                case Evaluation() | None:
                    pass
                case _:
                    reports.append(result)
        return reports
