"""Keeping the boards up to date from threads of their own, so that training never waits for one."""

import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from qfleet.monitoring.history import History
from qfleet.runs.boards.board import Board
from qfleet.runs.env_output import OutputLog
from qfleet.runs.folder import Command, Which
from qfleet.runs.lease import Lease, LeaseLostError
from qfleet.runs.status import Status
from qfleet_core import clock
from qfleet_core.saved_policy import SavedPolicy

_ROUND_SECONDS = 1.0
_HEARTBEAT_SECONDS = 10.0
_HELD_UP_SECONDS = 15.0
_SLOW_SECONDS = 30.0
_CLOSING_SECONDS = 120.0


class Courier:
    """Carries the newest status and policies to one board, and its commands back.

    Only the newest of each is held, so an outage of any length costs no memory.
    """

    def __init__(
        self,
        board: Board,
        lease: Lease,
        say: Callable[[str], None],
        history: History | None = None,
        output: OutputLog | None = None,
    ) -> None:
        self._output, self._supervisor = output, threading.get_ident()
        self._posted_at = clock.now()
        self._board, self._lease, self._say, self._history = board, lease, say, history
        self._status: Status | None = None
        self._unrecorded: deque[Status] = deque(maxlen=1000 if history else 0)
        self._policies: dict[Which, SavedPolicy] = {}
        self._delivered: dict[Which, SavedPolicy] = {}
        self.commands: deque[Command] = deque()
        self.failure: Exception | None = None
        """Why the last round failed, if it did."""
        self._round_began: float | None = None
        self._called_slow = False
        self._wake, self._closing = threading.Event(), False
        self._thread = threading.Thread(target=self._run, name="qfleet-board", daemon=True)
        self._thread.start()

    def post(self, status: Status) -> None:
        self._status, self._posted_at = status, clock.now()
        self._unrecorded.append(status)
        self._wake.set()
        began = self._round_began
        if began and time.monotonic() - began > _SLOW_SECONDS and not self._called_slow:
            self._called_slow = True
            self._say(f"An update of {self._board} has taken over {_SLOW_SECONDS:g} s so far.")

    def post_policy(self, which: Which, policy: SavedPolicy) -> None:
        self._policies[which] = policy
        self._wake.set()

    def close(self) -> None:
        """Makes one last round, and waits for it up to a limit."""
        if self._closing:
            return
        self._closing = True
        self._wake.set()
        self._thread.join(_HEARTBEAT_SECONDS)
        if self._thread.is_alive():
            self._say(f"Waiting up to {_CLOSING_SECONDS:g} s to finish updating {self._board}.")
            self._thread.join(_CLOSING_SECONDS)
        if self._thread.is_alive():
            self.failure = TimeoutError(f"no answer in {_CLOSING_SECONDS:g} s")

    def _run(self) -> None:
        last_round = False
        while not last_round:
            self._wake.wait(_ROUND_SECONDS * 1.5)
            self._wake.clear()
            last_round, self._round_began = self._closing, time.monotonic()
            try:
                self._lease.check()
                self._round()
            except LeaseLostError:
                return
            except Exception as error:
                if self.failure is None:
                    self._say(f"Cannot update {self._board}, and will keep trying: {error}")
                self.failure = error
            else:
                if self.failure is not None:
                    self._say(f"{self._board} is up to date again.")
                self.failure = None
            if time.monotonic() - self._round_began < _SLOW_SECONDS:
                self._called_slow = False
            self._round_began = None

    def _round(self) -> None:
        # Read first, so that a final status is never posted ahead of the final policies.
        status = self._status
        try:
            with self._heartbeat(status):
                self._deliver_policies()
                self._record()
        finally:  # a disk too full for those may still take this
            self._exchange(status)

    def _exchange(self, status: Status | None) -> None:
        if status:
            # Stamped here, so that the run looks alive while the supervisor is busy.
            stamp: dict[str, object] = {"time": time.time()}
            if status.live and (silence := clock.now() - self._posted_at) > _HELD_UP_SECONDS:
                call = traceback.extract_stack(sys._current_frames()[self._supervisor], 1)[0]
                place = f"{call.name}, line {call.lineno} of {call.filename}"
                stamp["waiting_for"] = f"a call that has held the trainer {silence:.0f} s: {place}"
            self._board.write_status(status.model_copy(update=stamp))
        epoch = self._lease.epoch
        self.commands += [each for each in self._board.take_commands() if each.epoch == epoch]

    @contextmanager
    def _heartbeat(self, status: Status | None) -> Iterator[None]:
        """A run whose policies travel slowly must not look lost, nor miss its commands."""
        done = threading.Event()

        def beat() -> None:
            while status and status.live and not done.wait(_HEARTBEAT_SECONDS):
                with suppress(OSError, LeaseLostError):  # the round's own exchange reports these
                    self._lease.check()
                    self._exchange(status)

        thread = threading.Thread(target=beat, name="qfleet-heartbeat", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def _deliver_policies(self) -> None:
        for which, policy in list(self._policies.items()):
            # A Redis that restarts comes back empty.
            if self._delivered.get(which) is not policy or not self._board.has_policy(which):
                self._board.write_policy(which, policy)
                self._delivered[which] = policy

    def _record(self) -> None:
        if self._history:
            while self._unrecorded:
                self._history.add(self._unrecorded.popleft())
            self._history.flush()
        if self._output:
            self._output.flush()
