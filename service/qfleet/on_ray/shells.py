"""The roles that compute, as Ray actors.

Each works in shifts: a call does a fraction of a second's work and returns a report. So no role
needs a thread, every report is a heartbeat, and stopping is not calling again.
"""

import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import gymnasium as gym
import ray
from gymnasium.envs.registration import EnvSpec

from qfleet.on_ray.replay_shell import Published, Receipt
from qfleet.preflight import Plan
from qfleet_core.records import (
    ActorReport,
    Draw,
    Evaluation,
    LearnerReport,
    Packet,
    Priorities,
    Weights,
)
from qfleet_core.seeds import Stream


@dataclass(frozen=True)
class UserCode:
    """What a worker needs to make the environment that the launching process made."""

    import_paths: list[str]
    registration: EnvSpec | None
    """Set where the id names no module, since the user's script may have registered it."""

    def install(self) -> None:
        sys.path += [path for path in self.import_paths if path not in sys.path]
        if self.registration:
            gym.registry[self.registration.id] = self.registration


def _use_threads(count: int) -> None:
    # Roles are imported where they run, so that the supervisor never loads torch.
    import torch

    torch.set_num_threads(count)


def _arrived(call: Any, deadline: float) -> bool:
    return bool(ray.wait([call], timeout=max(0.0, deadline - time.monotonic()))[0])


class ActorShell:
    """Builds one packet while the last is on its way, and waits before sending another."""

    def __init__(self, plan: Plan, code: UserCode, index: int, replay: Any) -> None:
        from qfleet_actors.actor import Actor

        code.install()
        _use_threads(plan.config.actors.threads)
        self._actor = Actor(plan.config, plan.spec, index)
        self._replay = replay
        self._weights: Published | None = None
        self._unsent: Packet | None = None
        self._sending: Any = None

    def work(self, seconds: float, first_weights: Published) -> ActorReport:
        deadline = time.monotonic() + seconds
        if self._weights is None:
            self._load(first_weights)
        while time.monotonic() < deadline:
            self._unsent = self._unsent or self._actor.step()
            if self._unsent and (self._sending is None or _arrived(self._sending, deadline)):
                receipt: Receipt | None = self._sending and ray.get(self._sending)
                self._sending, self._unsent = self._replay.insert.remote(self._unsent), None
                if receipt:
                    self._actor.explorer.env_steps = receipt.env_steps
                    self._load(receipt.weights)
        return self._actor.report()

    def close(self) -> None:
        self._actor.close()

    def _load(self, weights: Published | None) -> None:
        if weights and weights != self._weights:
            self._actor.load(ray.get(weights.reference))
            self._weights = weights


class LearnerShift(NamedTuple):
    report: LearnerReport
    weights: Published
    exhausted: bool


class LearnerShell:
    """Asks for the next draw before it trains on this one."""

    def __init__(self, plan: Plan, replay: Any) -> None:
        from qfleet_learner.learner import Learner

        self._learner = Learner(plan.config, plan.spec)
        self._replay = replay
        self._training: Iterator[Weights | Priorities | None] = iter(())
        self._drawing = replay.draw.remote(self._learner.feed.state)
        self._exhausted = False
        self._publish(self._learner.weights())

    def work(self, seconds: float, threads: int) -> LearnerShift:
        deadline = time.monotonic() + seconds
        _use_threads(threads)
        while self._train_until(deadline) and _arrived(self._drawing, deadline):
            draw: Draw | None = ray.get(self._drawing)
            if draw is None:
                self._exhausted = True
                break
            self._training = self._learner.train(draw)
            self._drawing = self._replay.draw.remote(self._learner.feed.state)
        return LearnerShift(self._learner.report(), self._weights, self._exhausted)

    def finish(self) -> LearnerShift:
        self._publish(self._learner.weights())
        return LearnerShift(self._learner.report(), self._weights, self._exhausted)

    def close(self) -> None:
        pass

    def _train_until(self, deadline: float) -> bool:
        """Says whether the draw was finished."""
        for result in self._training:
            if isinstance(result, Weights):
                self._publish(result)
            elif isinstance(result, Priorities):
                self._replay.update_priorities.remote(result)
            if time.monotonic() >= deadline:
                return False
        return True

    def _publish(self, weights: Weights) -> None:
        self._weights = Published(weights.version, ray.put(weights))
        self._replay.publish.remote(self._weights)


class EvaluatorShell:
    def __init__(self, plan: Plan, code: UserCode) -> None:
        from qfleet_actors.evaluator import Evaluator

        code.install()
        _use_threads(1)
        self._seed = plan.config.seed
        self._evaluator = Evaluator(plan.policy_info(), device=plan.config.actors.device)
        self._steps: Iterator[Evaluation | None] = iter(())

    def work(self, seconds: float, task: tuple[Weights, int] | None) -> Evaluation | None:
        """Starts `task`, or without one goes on with the last."""
        deadline = time.monotonic() + seconds
        if task:
            weights, number = task
            stream = Stream.TRAINING_EVALUATION
            self._steps = self._evaluator.steps(weights, self._seed, stream, number)
        for result in self._steps:
            if result or time.monotonic() >= deadline:
                return result
        return None

    def close(self) -> None:
        self._evaluator.close()
