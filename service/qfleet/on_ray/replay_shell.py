"""The replay as a Ray actor. Calls that the rate limiter holds back wait here, in order."""

import asyncio
from collections import deque
from typing import Any, NamedTuple

from qfleet.preflight import Plan
from qfleet_core.records import CacheState, Draw, Packet, Priorities, ReplayReport
from qfleet_core.seeds import Stream, generator
from qfleet_replay.gate import Gate
from qfleet_replay.replay import Replay


class Published(NamedTuple):
    """Weights in the object store. The wrapper keeps Ray from fetching them on the way."""

    version: int
    reference: Any


class Receipt(NamedTuple):
    """The answer to an insert, which brings an actor up to date at no extra call."""

    env_steps: int
    weights: Published | None


class ReplayShell:
    """Each actor and the learner have at most one call waiting, so the queue is bounded."""

    def __init__(self, plan: Plan) -> None:
        config = plan.config
        replay = Replay(config, plan.replay_budget_bytes, generator(config.seed, Stream.REPLAY))
        self._gate = Gate(config, replay)
        self._weights: Published | None = None
        self._turns: deque[asyncio.Future[None]] = deque()
        self._changed = asyncio.Event()

    async def insert(self, packet: Packet) -> Receipt:
        """Waits until the limiter admits the packet."""
        while not self._gate.may_insert:
            self._turns.append(asyncio.get_running_loop().create_future())
            await self._turns[-1]
        self._gate.insert(packet)
        self._wake()
        return Receipt(self._gate.env_steps, self._weights)

    async def draw(self, cache: CacheState) -> Draw | None:
        """Waits until a batch has been earned. None means that no more will be."""
        while not (self._gate.may_draw or self._gate.exhausted):
            self._changed.clear()
            await self._changed.wait()
        if self._gate.exhausted:
            return None
        draw = self._gate.draw(cache)
        self._wake()
        return draw

    async def update_priorities(self, update: Priorities) -> None:
        self._gate.replay.update_priorities(update)

    async def publish(self, weights: Published) -> None:
        self._weights = weights
        self._gate.weights_version = weights.version

    async def report(self) -> ReplayReport:
        return self._gate.report()

    def _wake(self) -> None:
        """Wakes the learner and one actor. That actor's insert wakes the next."""
        self._changed.set()
        if self._turns and self._gate.may_insert:
            self._turns.popleft().set_result(None)
