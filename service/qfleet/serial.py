"""All the roles in one process, in a fixed order, so that a seed decides the whole run."""

import itertools
import os
import socket
import time
from collections.abc import Iterator

import torch

from qfleet import machine
from qfleet.fleet import Report
from qfleet.preflight import Plan
from qfleet.status import Process, Role
from qfleet_actors.actor import Actor
from qfleet_actors.evaluator import Evaluator
from qfleet_core.records import Evaluation, Priorities, Weights
from qfleet_core.seeds import Stream, generator
from qfleet_learner.learner import Learner
from qfleet_replay.gate import Gate
from qfleet_replay.replay import Replay

_SLICE_SECONDS = 0.2
_FREE_EVALUATION_STEPS = 300_000


class SerialFleet:
    """Actors take turns to make a packet, and after each the learner spends all its credit."""

    ready = True

    def __init__(self, plan: Plan) -> None:
        config, spec = plan.config, plan.spec
        self._seed = config.seed
        self._caller_threads = torch.get_num_threads()
        auto_threads = 1 if config.network.kind == "mlp" else machine.cores()
        torch.set_num_threads(config.learner.threads or auto_threads)
        replay = Replay(config, plan.replay_budget_bytes, generator(config.seed, Stream.REPLAY))
        self.gate = Gate(config, replay)
        self.learner = Learner(config, spec)
        self.actors = [Actor(config, spec, index) for index in range(config.actors.count)]
        self._evaluator = Evaluator(plan.policy_info(), device=config.actors.device)
        self._publish(self.learner.weights())
        self._training: Iterator[bool] = self._turns()
        self._evaluating: Iterator[Evaluation | None] | None = None
        self._evaluation_steps = 0
        self._batch_size = config.learner.batch_size
        self.exhausted = False

    @property
    def evaluation_is_affordable(self) -> bool:
        # Counted in steps and samples, because a clock would make the run unrepeatable.
        work = self.gate.env_steps + self.learner.step.updates * self._batch_size
        return self._evaluation_steps <= _FREE_EVALUATION_STEPS + 0.05 * work

    def advance(self) -> list[Report]:
        deadline = time.monotonic() + _SLICE_SECONDS
        while time.monotonic() < deadline:
            if self._evaluating is None:
                if next(self._training, True):
                    return self._reports()
            elif evaluation := next(self._evaluating):
                self._evaluating = None
                self._evaluation_steps += evaluation.steps
                return [evaluation]
        return []

    def weights(self) -> Weights:
        return self._weights

    def evaluate(self, weights: Weights, number: int) -> None:
        stream = Stream.TRAINING_EVALUATION
        self._evaluating = self._evaluator.steps(weights, self._seed, stream, number)

    def halt(self) -> list[Report]:
        self._training = iter(())
        self._publish(self.learner.weights())
        return self._reports()

    def processes(self) -> list[Process]:
        roles: list[Role] = ["replay", "learner", "evaluator"]
        roles += ["actor"] * len(self.actors)
        return [Process(role=role, node=socket.gethostname(), pid=os.getpid()) for role in roles]

    def close(self) -> None:
        torch.set_num_threads(self._caller_threads)
        self._evaluator.close()
        for actor in self.actors:
            actor.close()

    def _turns(self) -> Iterator[bool]:
        """Yields after each small piece of work: True when that ends an actor's turn."""
        gate, learner = self.gate, self.learner
        loaded: dict[Actor, Weights] = {}
        for actor in itertools.cycle(self.actors):
            if loaded.get(actor) is not self._weights:
                actor.load(self._weights)
                loaded[actor] = self._weights
            actor.explorer.env_steps = gate.env_steps
            while not (packet := actor.step()):
                yield False
            gate.insert(packet)
            while gate.may_draw:
                for result in learner.train(gate.draw(learner.feed.state)):
                    if isinstance(result, Weights):
                        self._publish(result)
                    elif isinstance(result, Priorities):
                        gate.replay.update_priorities(result)
                    yield False
            self.exhausted = gate.exhausted
            yield True

    def _publish(self, weights: Weights) -> None:
        self._weights = weights
        self.gate.weights_version = weights.version

    def _reports(self) -> list[Report]:
        return [self.gate.report(), self.learner.report(), *(a.report() for a in self.actors)]
