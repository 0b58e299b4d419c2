"""All the roles in one process, in a fixed order, so that a seed decides the whole run."""

import itertools
from collections.abc import Iterator, Sequence

import torch

from qfleet.capacity.plan import Plan
from qfleet.fleets.in_process import InProcess
from qfleet.fleets.origin import Origin
from qfleet.fleets.protocol import Report, Snapshot, Task
from qfleet.runs.env_output import Echo
from qfleet.runs.roles import Role
from qfleet_actors.actor import Actor
from qfleet_core.records import Draw, Priorities, Weights
from qfleet_learner.learner import Learner, routed
from qfleet_replay.gate import Gate
from qfleet_replay.replay import Replay
from qfleet_replay.snapshots import load, snapshot


class SerialFleet(InProcess):
    """Actors take turns to make a packet, and after each the learner spends all its credit."""

    free_evaluation = 300_000.0
    """Its effort is counted in steps and samples, because a clock would make it unrepeatable."""

    def __init__(self, plan: Plan, origin: Origin) -> None:
        config, spec, checkpoints = plan.config, plan.spec, origin.saver.checkpoints
        roles: list[Role] = ["learner", "evaluator"]
        roles += ["replay"] * config.shards
        roles += ["actor"] * config.actors.first_count
        super().__init__(plan, self._turns(), roles)
        self._caller_threads = torch.get_num_threads()
        torch.set_num_threads(plan.learner_threads(plan.cores))
        self.gate, self.learner = Gate(config), Learner(config, spec)
        self.shards = [Replay(config, plan.replay_budget_bytes, i) for i in range(config.shards)]
        self.learner.adopt(checkpoints.learner(origin.manifest) or origin.weights)
        stored = checkpoints.load_replay(origin.manifest, lambda i, f: load(self.shards[i], f))
        self.gate.resume(origin.progress.env_steps, stored, origin.progress.sampler_state)
        indices = range(config.actors.first_count)
        self._echo = Echo(origin.output)
        with self._echo.on():
            self.actors = [Actor(config, spec, index, (origin.epoch,)) for index in indices]
        self._publish(self.learner.weights())
        self._batch_size = config.learner.batch_size
        self._end_turn()

    def advance(self) -> list[Report]:
        with self._echo.on():
            return super().advance()

    def weights(self) -> Weights:
        return self._weights

    def evaluate(self, task: Task) -> None:
        while self.actors and not self._training:  # one may hold the environment's only instance
            self.actors.pop().close()
        super().evaluate(task)

    def snapshot(self, saved_keys: Sequence[int] | None) -> Snapshot:
        state = self.learner.state()
        if saved_keys is None:
            return Snapshot(lambda: state)
        replay = self.gate.report(), list(map(snapshot, self.shards, saved_keys))
        return Snapshot(lambda: state, lambda: replay)

    def halt(self) -> list[Report]:
        self._publish(self.learner.weights())
        return super().halt()

    def close(self) -> None:
        self._evaluating = None  # first, since an evaluation puts back the threads that it found
        torch.set_num_threads(self._caller_threads)
        with self._echo.on():
            self._evaluator.close()
            for actor in self.actors:
                actor.close()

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
                yield from routed(learner.train(draw), self._publish, self._reprioritise)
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
