"""The roles that compute, as Ray actors.

Each works in shifts: a call does a fraction of a second's work and returns a report. So no role
needs a thread, every report is a heartbeat, and stopping is not calling again.
"""

import ctypes
import os
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import ray

from qfleet.capacity.plan import Plan
from qfleet.fleets.on_ray.replay_shell import Grant, Published, Receipt
from qfleet.fleets.on_ray.transfers import fetch
from qfleet.fleets.on_ray.user_code import UserCode
from qfleet.fleets.protocol import RoleLostError, Task
from qfleet.ray_internals import Lender
from qfleet_actors.spool import Spool
from qfleet_core.lasting import lasting
from qfleet_core.records import (
    Draw,
    Evaluation,
    LearnerReport,
    LearnerState,
    Packet,
    Part,
    Priorities,
    Weights,
)

_LOOK_SECONDS = 0.02
"""How often an actor that is playing looks for its receipt, which may name newer weights."""

_get = partial(fetch, timeout=20.0, failing=RuntimeError)
"""If the other role has died, the supervisor will notice, and send its successor."""


def _use_threads(count: int) -> None:
    # Roles are imported where they run, so that the supervisor never loads torch.
    import torch

    torch.set_num_threads(count)


def _search_for_kernels() -> None:
    """For batches of one shape. Timing picks the kernels, so a serial run does without."""
    import torch

    torch.backends.cudnn.benchmark = True


def _arrived(call: Any, deadline: float) -> bool:
    return bool(ray.wait([call], timeout=max(0.0, deadline - time.monotonic()))[0])


def _rest_until(deadline: float) -> None:
    time.sleep(max(0.0, deadline - time.monotonic()))


class Spoken(NamedTuple):
    """A call's result, with what the environments have printed."""

    result: object
    printed: str


class _Listener:
    """Takes over this process's standard output and error, which Ray would keep to itself."""

    def __init__(self) -> None:
        self._spool, self._libc = Spool(), ctypes.CDLL(None)
        for descriptor in (1, 2):
            os.dup2(self._spool.file.fileno(), descriptor)

    def __call__(self, result: object = None) -> Spoken:
        sys.stdout.flush()
        self._libc.fflush(None)
        return Spoken(result, self._spool.take())

    @contextmanager
    def in_errors(self) -> Iterator[None]:
        """For a role that fails before it can report."""
        try:
            yield
        except Exception as error:
            error.add_note(self().printed)
            raise


class ActorOrders(NamedTuple):
    seconds: float
    shards: list[Any]
    weights: Published
    env_steps: int
    rank: int
    actors: int


class ActorShell:
    """Builds one packet while the last is on its way, unless actors are taking turns."""

    def __init__(self) -> None:
        self._shards: list[Any] = []
        self._loaded: bytes | None = None
        """The id of the weights in use. Their reference would keep them in the object store."""
        self._unsent: Packet | None = None
        self._sent: Packet | None = None
        """Until it is known to have arrived."""
        self._receipt: Any = None
        """The call that is out: an insert, or a wait for a turn."""
        self._crowded, self._look_at = False, 0.0

    def start(self, plan: Plan, code: UserCode, index: int, life: tuple[int, ...]) -> None:
        with lasting():
            code.install()
            from qfleet_actors.actor import Actor

        _use_threads(plan.config.actors.threads)
        _search_for_kernels()
        self._heard, stuck_seconds = _Listener(), plan.config.supervision.stuck_seconds
        with self._heard.in_errors():
            self._actor = Actor(plan.config, plan.spec, index, life, stuck_seconds)
        self._index = index

    def work(self, orders: ActorOrders) -> Spoken:
        deadline, explorer = time.monotonic() + orders.seconds, self._actor.explorer
        explorer.place(orders.rank, orders.actors)
        explorer.env_steps = max(explorer.env_steps, orders.env_steps)
        if orders.shards != self._shards:
            # A restored replay may or may not hold the last packet, and must not get it twice.
            self._shards, self._sent, self._receipt = orders.shards, None, None
        try:
            if self._loaded is None:
                self._load(orders.weights)
            if self._sent and self._receipt is None:
                self._send(self._sent)
            while time.monotonic() < deadline:
                if self._receipt and (self._unsent or self._crowded):
                    self._hear(deadline)
                elif self._receipt and time.monotonic() >= self._look_at:
                    self._hear(0)
                elif self._unsent:
                    self._send(self._unsent)
                    self._unsent = None
                else:
                    self._unsent = self._actor.step()
        except RoleLostError:
            _rest_until(deadline)
        return self._heard(self._actor.report())

    def close(self) -> Spoken:
        self._actor.close()
        return self._heard()

    def _hear(self, deadline: float) -> None:
        self._look_at = time.monotonic() + _LOOK_SECONDS
        if not _arrived(self._receipt, deadline):
            return
        call, self._receipt = self._receipt, None
        receipt: Receipt | None = _get(call)
        inserted, self._sent = self._sent, None
        if not receipt:
            return
        self._crowded, self._actor.explorer.env_steps = receipt.crowded, receipt.env_steps
        if inserted and receipt.crowded and not self._unsent:
            self._receipt = self._shards[0].turn.remote(self._loaded)
        else:
            self._load(receipt.weights)

    def _send(self, packet: Packet) -> None:
        shard = self._shards[(self._index + packet.sequence) % len(self._shards)]
        self._sent, self._receipt = packet, shard.insert.remote(packet, self._loaded)
        self._look_at = time.monotonic() + _LOOK_SECONDS

    def _load(self, weights: Published | None) -> None:
        # Not "newer than": a restored learner's weights are older, and must arrive all the same.
        if weights and weights.id != self._loaded:
            self._actor.load(_get(weights.reference))
            self._loaded = weights.id


class LearnerShift(NamedTuple):
    report: LearnerReport
    weights: Published
    exhausted: bool


class LearnerShell:
    """Asks for the next draw before it trains on this one, and queues it before this one ends."""

    def start(self, plan: Plan, code: UserCode) -> None:
        with lasting():
            code.install()
            from qfleet_learner.learner import Learner, routed

        _search_for_kernels()
        self._routed = partial(routed, publish=self._publish, reply=self._reprioritise)
        self._learner = Learner(plan.config, plan.spec, granted_gpu=bool(ray.get_gpu_ids()))
        self._shards: list[Any] = []
        self._training: Iterator[None] = iter(())
        self._drawing: Any = None
        self._lender = Lender(returned_within=4096)
        self._exhausted = False

    def begin(self, origin: LearnerState | Weights | None) -> LearnerShift:
        self._learner.adopt(origin)
        return self.publish()

    def work(self, seconds: float, shards: list[Any], threads: int) -> LearnerShift:
        deadline, feed = time.monotonic() + seconds, self._learner.feed
        self._learner.step.use_threads(threads)
        if shards != self._shards:
            self._shards, self._training, self._drawing = shards, iter(()), None
            self._exhausted = False
            feed.forget()
            shards[0].publish.remote(self._weights.for_actors)
        self._drawing = self._drawing or shards[0].grant.remote(feed.state)
        try:
            while self._train_until(deadline) and self._await_draw(deadline):
                grant: Grant | None = _get(self._drawing)
                if grant is None:
                    self._collect(wait=True)
                    self._exhausted = True
                    break
                parts = [part if isinstance(part, Part) else _get(part) for part in grant.parts]
                draw = Draw(grant.env_steps, parts)
                self._training = self._routed(self._learner.train(draw, overlap=True))
                self._drawing = shards[0].grant.remote(feed.state)
        except RoleLostError:
            self._drawing = None
            _rest_until(deadline)
        return LearnerShift(self._learner.report(), self._weights, self._exhausted)

    def publish(self) -> LearnerShift:
        self._collect(wait=True)  # or older weights could follow these
        self._publish(self._learner.weights())
        return LearnerShift(self._learner.report(), self._weights, self._exhausted)

    def state(self) -> LearnerState:
        return self._learner.state()

    def _train_until(self, deadline: float) -> bool:
        """Says whether the draw was finished."""
        return not any(time.monotonic() >= deadline for _ in self._training)

    def _await_draw(self, deadline: float) -> bool:
        """Meanwhile, it sends on what the device finishes."""
        while self._learner.owes_results and time.monotonic() < deadline:
            if _arrived(self._drawing, 0):
                return True
            self._collect(wait=False)
        return _arrived(self._drawing, deadline)

    def _collect(self, wait: bool) -> None:
        deque(self._routed(self._learner.collect(wait)), maxlen=0)

    def _reprioritise(self, priorities: Priorities) -> None:
        self._shards[priorities.shard].update_priorities.remote(priorities)

    def _publish(self, weights: Weights) -> None:
        exact, smaller = self._lender.lend(ray.put(weights)), self._learner.for_actors(weights)
        reference = exact if smaller is weights else self._lender.lend(ray.put(smaller))
        self._weights = Published(weights.version, reference, exact)
        if self._shards:
            self._shards[0].publish.remote(self._weights.for_actors)


class EvaluatorShell:
    def start(self, plan: Plan, code: UserCode) -> None:
        with lasting():
            code.install()
            from qfleet_actors.evaluator import Evaluator

        _use_threads(1)
        self._heard, self._seed = _Listener(), plan.config.seed
        device, stuck_seconds = plan.config.actors.device, plan.config.supervision.stuck_seconds
        self._evaluator = Evaluator(plan.policy_info(), device=device, stuck_seconds=stuck_seconds)
        self._steps: Iterator[Evaluation | None] = iter(())

    def work(self, seconds: float, task: Task | None) -> Spoken:
        """Starts `task`, or without one goes on with the last."""
        deadline = time.monotonic() + seconds
        if task:
            self._steps = self._evaluator.steps(task.weights, self._seed, *task.episodes)
        for result in self._steps:
            if result or time.monotonic() >= deadline:
                return self._heard(result)
        return self._heard()

    def close(self) -> Spoken:
        self._evaluator.close()
        return self._heard()
