"""A replay shard as a Ray actor. Shard 0 also keeps the gate, where calls wait for credit."""

import asyncio
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from qfleet.capacity.plan import Plan
from qfleet.fleets.on_ray.turns import Turns
from qfleet.ray_internals import Lender
from qfleet_core.records import (
    CacheState,
    GateReport,
    Packet,
    Part,
    Priorities,
    ReplayFile,
    ReplayReport,
    Request,
)
from qfleet_replay import snapshots
from qfleet_replay.gate import Gate
from qfleet_replay.replay import Replay

_GATHER_SECONDS = 0.05
"""How long a draw may wait to be a full one. A call costs as much as sampling several batches."""


class Published(NamedTuple):
    """Weights in the object store. The wrapper keeps Ray from fetching them on the way."""

    version: int
    reference: Any
    """To what actors load."""
    exact: Any = None
    """To the unrounded weights, which only the supervisor fetches."""

    @property
    def id(self) -> bytes:
        return bytes(self.reference.binary())

    @property
    def for_actors(self) -> "Published":
        """Ray keeps accounts of every process that has seen a reference."""
        return self._replace(exact=None)


class Receipt(NamedTuple):
    """The answer to an insert, which brings an actor up to date at no extra call."""

    admitted: int
    crowded: bool
    """There are actors to spare, so this one should wait for a turn."""
    env_steps: int
    weights: Published | None
    """Unless the actor has them."""


class Grant(NamedTuple):
    env_steps: int
    parts: list[Any]
    """Shard 0's part, and references to the others', which the learner fetches."""


class ReplayShell:
    """Each actor and the learner have at most one call waiting, so every queue is bounded."""

    async def start(self, plan: Plan, index: int) -> None:
        self._index = index
        self._replay = Replay(plan.config, plan.replay_budget_bytes, index)
        self._gate = Gate(plan.config)
        self._weights: Published | None = None
        self._line = asyncio.Lock()
        """Inserts pass the gate in order of arrival, and only the first in line is ever woken."""
        self._in_line, self._turns = 0, Turns()
        self._changed = asyncio.Event()
        self._lender = Lender(returned_within=16 * plan.config.shards)
        self._files: Iterator[ReplayFile] = iter(())
        self._loop_seconds = time.thread_time()

    async def load(self, data: bytes) -> int:
        return snapshots.load(self._replay, data)

    async def open(
        self, shards: list[Any], env_steps: int, stored: int, sampler_state: dict[str, Any] | None
    ) -> None:
        self._shards = shards
        self._gate.resume(env_steps, stored, sampler_state)

    async def insert(self, packet: Packet, loaded: bytes | None = None) -> Receipt | None:
        """Waits until the gate admits the packet. A retry is dropped, and gets no receipt."""
        if not self._replay.claim(packet):
            return None
        admit = self.admit if self._index == 0 else self._shards[0].admit.remote
        receipt: Receipt = await admit(len(packet.transitions), packet.weights_version, loaded)
        self._replay.insert(packet, receipt.admitted)
        return receipt

    async def admit(
        self, transitions: int, weights_version: int, loaded: bytes | None = None
    ) -> Receipt:
        """`loaded` is the id of the actor's weights. Ray's accounts make each reference costly."""
        waits = bool(self._in_line) or not self._gate.may_insert
        self._in_line += 1
        async with self._line:
            while not self._gate.may_insert:
                await self._change()
            admitted = self._gate.admit(transitions, weights_version)
        self._in_line -= 1
        self._changed.set()
        crowded = bool(self._in_line or self._turns)
        self._turns.admitted(waits, others_wait=bool(self._in_line))
        return self._receipt(admitted, crowded, loaded)

    async def turn(self, loaded: bytes | None) -> Receipt:
        await self._turns.wait()
        return self._receipt(0, True, loaded)

    async def grant(self, caches: list[CacheState]) -> Grant | None:
        """Waits until a batch has been earned. None means that no more will be."""
        gate, others = self._gate, self._shards[1:]
        while not gate.exhausted:
            await self._gather()
            if not gate.may_draw:
                continue
            masses = await asyncio.gather(*(shard.mass.remote() for shard in others))
            masses.insert(0, self._replay.mass)
            # The first packet may be admitted, and yet still be on its way into another shard.
            if gate.may_draw and any(masses):
                parts = [
                    self._lender.lend(self._shards[index].draw.remote(request))
                    if index
                    else self._replay.draw(request)
                    for index, request in gate.grant(masses, caches).items()
                ]
                self._changed.set()
                return Grant(gate.env_steps, parts)
        return None

    async def mass(self) -> float:
        return self._replay.mass

    async def draw(self, request: Request) -> Part:
        return self._replay.draw(request)

    async def update_priorities(self, update: Priorities) -> None:
        self._replay.update_priorities(update)

    async def publish(self, weights: Published) -> None:
        self._weights = weights
        self._gate.weights_version = weights.version

    async def forgive(self) -> None:
        self._gate.limiter.forgive()
        self._changed.set()

    async def report(self) -> list[ReplayReport | GateReport]:
        # This thread also unpacks every message, which the replay's own clock does not see.
        before, self._loop_seconds = self._loop_seconds, time.thread_time()
        own = self._replay.report()
        own = replace(own, busy_seconds=max(own.busy_seconds, self._loop_seconds - before))
        return [own, *([self._gate.report()] if self._index == 0 else [])]

    async def snapshot(self, saved_keys: int) -> GateReport:
        """Gives the gate's counts at that very moment."""
        self._files = snapshots.snapshot(self._replay, saved_keys)
        return self._gate.report()

    async def next_file(self) -> ReplayFile | None:
        return await asyncio.to_thread(next, self._files, None)

    def _receipt(self, admitted: int, crowded: bool, loaded: bytes | None) -> Receipt:
        news = self._weights if self._weights and self._weights.id != loaded else None
        return Receipt(admitted, crowded, self._gate.env_steps, news)

    async def _gather(self) -> None:
        try:
            async with asyncio.timeout(_GATHER_SECONDS):
                while self._gate.may_insert:
                    await self._change()
        except TimeoutError:
            self._turns.fell_short()

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()
