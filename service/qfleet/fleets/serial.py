"""All the roles in one process, in a fixed order, so that a seed decides the whole run."""

import itertools
import os
import socket
import time
from collections.abc import Iterator, Sequence

import torch

from qfleet.capacity.plan import Plan
from qfleet.fleets import shared
from qfleet.fleets.protocol import Origin, Report, Snapshot, Task
from qfleet.runs.checkpoints import Checkpoints
from qfleet.runs.env_output import Echo, OutputLog
from qfleet.runs.roles import Role
from qfleet.runs.status import Process
from qfleet_actors.actor import Actor
from qfleet_actors.evaluator import Evaluator
from qfleet_core.errors import BadInputError
from qfleet_core.records import Draw, Evaluation, Priorities, Weights
from qfleet_learner.learner import Learner
from qfleet_replay.gate import Gate
from qfleet_replay.replay import Replay
from qfleet_replay.snapshots import load, snapshot

_SLICE_SECONDS = 0.2


class SerialFleet:
    """Actors take turns to make a packet, and after each the learner spends all its credit."""

    ready = has_model = True
    missing = waiting_for = None
    free_evaluation = 300_000.0
    """Its effort is counted in steps and samples, because a clock would make it unrepeatable."""

    def __init__(
        self, plan: Plan, origin: Origin, checkpoints: Checkpoints, output: OutputLog
    ) -> None:
        config, spec = plan.config, plan.spec
        self._seed, self.cores = config.seed, plan.cores
        self._caller_threads = torch.get_num_threads()
        torch.set_num_threads(plan.learner_threads(plan.cores))
        self.gate, self.learner = Gate(config), Learner(config, spec)
        self.shards = [Replay(config, plan.replay_budget_bytes, i) for i in range(config.shards)]
        manifest = origin.manifest
        shared.begin(self.learner, shared.saved_learner(checkpoints, manifest) or origin.weights)
        stored = shared.refill(checkpoints, manifest, lambda i, f: load(self.shards[i], f))
        self.gate.resume(origin.gate.env_steps, stored, origin.gate.sampler_state)
        indices = range(config.actors.first_count)
        self._echo, self._alone = Echo(output), spec.habits.alone
        with self._echo.on():
            self.actors = [Actor(config, spec, index, (origin.epoch,)) for index in indices]
        self._evaluator = Evaluator(plan.policy_info(), device=config.actors.device)
        self._publish(self.learner.weights())
        self._training = self._turns()
        self._evaluating: Iterator[Evaluation | None] | None = None
        self._batch_size = config.learner.batch_size
        self._halted = False
        self._end_turn()

    def effort_of(self, evaluation: Evaluation) -> float:
        return evaluation.steps

    def advance(self) -> list[Report]:
        with self._echo.on():
            return self._advance()

    def _advance(self) -> list[Report]:
        deadline = time.monotonic() + _SLICE_SECONDS
        while time.monotonic() < deadline:
            if self._evaluating is None:
                if self._halted:
                    time.sleep(0.005)
                if self._halted or next(self._training, True):
                    return self._reports()
            elif evaluation := next(self._evaluating):
                self._evaluating = None
                return [evaluation]
        return []

    def weights(self) -> Weights:
        return self._weights

    def evaluate(self, task: Task) -> None:
        if self._alone:
            self._close_actors()
        self._evaluating = self._evaluator.steps(task.weights, self._seed, *task.episodes)

    def scale(self, actors: int) -> None:
        raise BadInputError("A --serial run cannot be scaled. Resume it with another actors.count.")

    def snapshot(self, saved_keys: Sequence[int] | None) -> Snapshot:
        state = self.learner.state()
        if saved_keys is None:
            return Snapshot(lambda: state)
        replay = self.gate.report(), list(map(snapshot, self.shards, saved_keys))
        return Snapshot(lambda: state, lambda: replay)

    def halt(self) -> list[Report]:
        self._halted, self._evaluating = True, None
        self._publish(self.learner.weights())
        return self._reports()

    def processes(self) -> list[Process]:
        roles: list[Role] = ["learner", "evaluator"]
        roles += ["replay"] * len(self.shards)
        roles += ["actor"] * len(self.actors)
        return [Process(role=role, node=socket.gethostname(), pid=os.getpid()) for role in roles]

    def close(self) -> None:
        torch.set_num_threads(self._caller_threads)
        self._evaluating = None
        with self._echo.on():
            self._evaluator.close()
            self._close_actors()

    def _close_actors(self) -> None:
        while self.actors:
            self.actors.pop().close()

    def _turns(self) -> Iterator[bool | None]:
        """Yields after each small piece of work: True when that ends an actor's turn."""
        gate, learner, shards = self.gate, self.learner, itertools.cycle(self.shards)
        loaded: dict[Actor, Weights] = {}
        for actor in itertools.cycle(self.actors):
            if gate.exhausted:
                return
            if loaded.get(actor) is not self._weights:
                actor.load(self._weights)
                loaded[actor] = self._weights
            actor.explorer.env_steps = gate.env_steps
            while not (packet := actor.step()):
                yield False
            count = gate.admit(len(packet.transitions), packet.weights_version)
            next(shards).insert(packet, count)
            while gate.may_draw:
                requests = gate.grant([shard.mass for shard in self.shards], learner.feed.state)
                parts = [self.shards[index].draw(request) for index, request in requests.items()]
                draw = Draw(gate.env_steps, parts)
                yield from shared.training(learner, draw, self._publish, self._reprioritise)
            self._end_turn()
            yield True

    def _end_turn(self) -> None:
        """What the supervisor decides by changes only here, so that timing decides nothing."""
        self.exhausted = self.gate.exhausted
        self.effort: float = self.gate.env_steps + self.learner.step.updates * self._batch_size

    def _publish(self, weights: Weights) -> None:
        self._weights = weights
        self.gate.weights_version = weights.version

    def _reprioritise(self, priorities: Priorities) -> None:
        self.shards[priorities.shard].update_priorities(priorities)

    def _reports(self) -> list[Report]:
        roles: list[Gate | Learner | Replay | Actor] = [self.gate, self.learner]
        return [role.report() for role in (*roles, *self.shards, *self.actors)]
