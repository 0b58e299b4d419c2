"""The right to write a run, which one trainer holds at a time.

Each trainer creates the next numbered file under `leases/`, which only one can do. That number is
its epoch. It renews its file while it lives, and has lost the run once a higher number exists.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from pydantic import BaseModel, ValidationError

from qfleet.runs.storage import Storage
from qfleet.runs.trainer_id import TrainerId
from qfleet_core.errors import BadInputError, TrainingError

_RENEWALS_PER_LEASE = 5
_CLOSING_SECONDS = 10.0


class LeaseLostError(TrainingError):
    """Another trainer has taken over the run."""


class _Claim(BaseModel, frozen=True):
    trainer: TrainerId
    expires: float
    seconds: float


def _file(epoch: int) -> str:
    return f"leases/{epoch:06d}.json"


def _staging(epoch: int) -> str:
    return f".staging-{epoch:06d}"


class Lease:
    """Making one takes the run, after waiting out a holder that has gone silent."""

    def __init__(self, storage: Storage, seconds: float, say: Callable[[str], None]) -> None:
        self._storage, self._say, self._trainer = storage, say, TrainerId.own()
        self._seconds = max(seconds, _RENEWALS_PER_LEASE * storage.rewrite_seconds)
        numbers = (name.removesuffix(".json") for name in storage.names("leases"))
        last = max((int(number) for number in numbers if number.isdigit()), default=0)
        if last:
            self._outwait(last)
        self.epoch = last + 1
        self._take()
        # On a disk, this stops even a write that an old trainer was paused in the middle of.
        for name in storage.names():
            if name.startswith(".staging-") and name < _staging(self.epoch):
                storage.delete(name)
        storage.make_folder(_staging(self.epoch))
        self.lost = False
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._renew, name="qfleet-lease", daemon=True)
        self._renewer.start()

    def check(self) -> None:
        """Raises if the run has been taken over, as far as is known without asking storage."""
        if self.lost:
            raise LeaseLostError(
                f"Another trainer has taken over {self._storage}. This one stopped without writing."
            )

    def write(self, name: str, data: bytes) -> None:
        self._confirm()
        self._storage.write(name, data, staging=_staging(self.epoch))

    def delete(self, name: str) -> None:
        self._confirm()
        self._storage.delete(name)

    def close(self) -> None:
        self._released.set()
        self._renewer.join(_CLOSING_SECONDS)
        if self._renewer.is_alive():
            self._say(f"{self._storage} does not answer, so its lease is left to run out.")
            return
        with suppress(OSError, LeaseLostError):
            self.write(_file(self.epoch), self._claim(0))
            self._storage.delete(_staging(self.epoch))

    def _take(self) -> None:
        name, claim = _file(self.epoch), self._claim(self._seconds)
        try:
            self._storage.write(name, claim, exclusive=True)
        except OSError:
            # A request that is repeated, because its answer was lost, meets its own file.
            if not self._storage.exists(name):
                raise
            if self._storage.read(name) != claim:
                raise BadInputError(f"Another trainer has just taken {self._storage}.") from None

    def _confirm(self) -> None:
        self.lost = self.lost or self._storage.exists(_file(self.epoch + 1))
        self.check()

    def _claim(self, seconds: float) -> bytes:
        claim = _Claim(trainer=self._trainer, expires=time.time() + seconds, seconds=seconds)
        return claim.model_dump_json().encode()

    def _renew(self) -> None:
        failing = False
        while not self._released.wait(min(2.0, self._seconds / _RENEWALS_PER_LEASE)):
            try:
                self.write(_file(self.epoch), self._claim(self._seconds))
                failing = False
            except LeaseLostError:
                return
            except OSError as error:
                if not failing:
                    self._say(f"Cannot renew the lease, so another trainer may take over: {error}")
                failing = True

    def _outwait(self, epoch: int) -> None:
        seen = self._storage.read(_file(epoch))
        try:
            claim = _Claim.model_validate_json(seen)
        except ValidationError:
            return
        # Bounded by the lease's own length, however wrong the other machine's clock is.
        deadline = time.monotonic() + min(claim.seconds, claim.expires - time.time())
        holder = f"process {claim.trainer.pid} on {claim.trainer.host}"
        if time.monotonic() < deadline and not claim.trainer.known_dead():
            self._say(
                f"Waiting up to {claim.seconds:g} s to see whether {holder} still trains this run."
            )
        while time.monotonic() < deadline and not claim.trainer.known_dead():
            time.sleep(0.2)
            if (now := self._storage.read(_file(epoch))) == seen:
                continue
            if _Claim.model_validate_json(now).seconds:
                raise BadInputError(
                    f"{self._storage} is being trained by {holder}. End that with `qfleet stop`, "
                    "or choose another --out."
                )
            return
