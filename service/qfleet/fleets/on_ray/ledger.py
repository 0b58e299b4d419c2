"""The one actor through which the runs on a cluster share it.

Ray keeps a single request to the autoscaler for the whole cluster, so the ledger makes it for all
the runs. It belongs to no job, and so can withdraw the share of a run that was killed. It also
gives runs the turn to launch, one at a time, so that two never count on the same free room.
"""

import asyncio
import os
import uuid
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import ray
from ray.exceptions import RayError

from qfleet.fleets.on_ray import autoscaler
from qfleet.fleets.on_ray.autoscaler import Bundle
from qfleet.fleets.on_ray.nodes import Node, live_nodes
from qfleet.ray_internals import HEAD
from qfleet_core import clock
from qfleet_core.errors import TrainingError

EXPIRY_SECONDS = 20.0
"""A claim that is not renewed for this long is dropped. An empty ledger lasts as long."""
_RENEW_SECONDS = 1.0
_NAME = {"name": "ledger-1", "namespace": "qfleet"}
"""The number goes up when the messages change, since releases may share a cluster."""

Stage = Literal["waiting", "launching", "placed"]


class Claim(NamedTuple):
    bundles: list[Bundle]
    stage: Stage
    """A run is `launching` from when it asks for the turn until it has taken its room."""


class View(NamedTuple):
    nodes: list[Node]
    has_turn: bool
    other_runs: int
    refused: bool
    """The request is beyond the autoscaler's limits."""


class Book:
    """The claims, in the order in which the runs came."""

    def __init__(self) -> None:
        self.claims: dict[str, Claim] = {}
        self.turn: str | None = None
        self._renewed_at: dict[str, float] = {}
        self._crowded = False

    def enter(self, run: str, claim: Claim | None, now: float) -> None:
        """None withdraws the run's claim."""
        self._crowded = self._crowded and claim is not None
        if claim:
            self.claims[run], self._renewed_at[run] = claim, now
        elif self.claims.pop(run, None):
            del self._renewed_at[run]
        launching = [name for name, each in self.claims.items() if each.stage == "launching"]
        self.turn = self.turn if self.turn in launching else next(iter(launching), None)

    def expire(self, now: float) -> None:
        for run in [run for run, at in self._renewed_at.items() if now - at > EXPIRY_SECONDS]:
            self.enter(run, None, now)

    def request(self, refused: bool) -> list[Bundle]:
        """The sum. The autoscaler grants all of it or none, so past its limits runs queue."""
        self._crowded = self._crowded or refused
        waiting = [run for run, claim in self.claims.items() if claim.stage != "placed"]
        queued = waiting[1:] if self._crowded else []
        return [each for run, c in self.claims.items() if run not in queued for each in c.bundles]


class Ledger:
    def __init__(self) -> None:
        self._book, self._requested = Book(), list[Bundle]()
        self._heard_at, self._refused = clock.now(), False
        self._keeper: asyncio.Task[None] | None = None

    async def enter(self, run: str, claim: Claim | None) -> View:
        self._keeper = self._keeper or asyncio.create_task(self._keep())
        self._heard_at = clock.now()
        self._book.enter(run, claim, self._heard_at)
        self._request()
        others = len(self._book.claims.keys() - {run})
        return View(live_nodes(), self._book.turn == run, others, self._refused)

    def _request(self) -> None:
        if (bundles := self._book.request(self._refused)) != self._requested:
            autoscaler.request(bundles)
            self._requested, self._refused = bundles, False

    async def _keep(self) -> None:
        try:
            while self._book.claims or clock.now() - self._heard_at < EXPIRY_SECONDS:
                await asyncio.sleep(_RENEW_SECONDS)
                self._book.expire(clock.now())
                self._refused = bool(self._requested) and autoscaler.refuses()
                self._request()
        finally:
            os._exit(0)  # any run that is left starts another


class Account:
    """A run's line to the ledger. It starts one whenever there is none."""

    def __init__(self) -> None:
        self._run = uuid.uuid4().hex
        self._ledger: Any = None
        self._call: Future[View] | None = None
        self._sent: Claim | None = None
        self._sent_at = self._well_at = 0.0
        self.failure: str | None = None
        """Why the ledger's last answer did not come, if it did not."""

    def renew(self, claim: Claim) -> View | None:
        """Never waits for the answer: a later call gives that, if the claim is still the same."""
        now, call = clock.now(), self._call
        if call and call.done():
            self._call = None
            self._note(call.exception(), now)
            if not self.failure and claim == self._sent:
                return call.result()
        elif call and now - self._sent_at > 3 * EXPIRY_SECONDS:
            ray.kill(self._ledger)
            self._sent_at = now
        elif not call and (claim != self._sent or now - self._sent_at > _RENEW_SECONDS):
            self._ledger = self._ledger or _ledger()
            self._call = self._ledger.enter.remote(self._run, claim).future()
            self._sent, self._sent_at = claim, now
        return None

    def _note(self, error: BaseException | None, now: float) -> None:
        self._well_at = self._well_at if error and self.failure else now
        self.failure = None
        if error:
            cause = getattr(error, "cause", error)
            self._ledger, self.failure = None, f"The cluster's ledger of runs fails: {cause!r}."
            if now - self._well_at > 3 * EXPIRY_SECONDS:
                raise TrainingError(self.failure)

    def close(self) -> None:
        with suppress(RayError):
            if self._ledger:  # in order, or the last renewal could bring the claim back
                wait([self._call] if self._call else [], timeout=5)
                wait([self._ledger.enter.remote(self._run, None).future()], timeout=5)


def _ledger() -> Any:
    # On the head, where it keeps no rented machine from being released.
    options: dict[str, Any] = {"num_cpus": 0, "resources": {HEAD: 0.001}}
    options |= _NAME | {"lifetime": "detached", "get_if_exists": True, "enable_task_events": False}
    return ray.remote(**options)(Ledger).remote()
