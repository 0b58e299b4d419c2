"""Telling everyone who follows a run: the boards, the metrics endpoint and the terminal."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator

from qfleet.runs.folder import Command, Which
from qfleet.runs.status import Status
from qfleet.training.courier import Courier
from qfleet_core.saved_policy import SavedPolicy

_log = logging.getLogger("qfleet")


class Publisher:
    def __init__(self, say: Callable[[str], None] | None) -> None:
        self._say = say or _log.info
        self.couriers: list[Courier] = []
        self.watchers: list[Callable[[Status], None]] = []
        self._notices: deque[str] = deque(maxlen=8)
        self._last: Status | None = None

    def say(self, message: str) -> None:
        """Tells of an event, now and in the statuses that follow. Any thread may call it."""
        self._notices.append(f"{time.strftime('%H:%M:%S')} {message}")
        self._say(message)

    def show(self, status: Status) -> Status:
        status = status.model_copy(update={"notices": tuple(self._notices), "time": time.time()})
        self._last = status
        for courier in self.couriers:
            courier.post(status)
        for watcher in self.watchers:
            watcher(status)
        return status

    def abandon(self, reason: str) -> None:
        """Posts a run as failed, for a supervisor that no longer can. Any thread may call it."""
        if self._last and self._last.live:
            self.watchers = []
            self.show(self._last.ended("failed", reason))
        for courier in self.couriers:
            courier.close()

    def keep(self, which: Which, policy: SavedPolicy) -> None:
        for courier in self.couriers:
            courier.post_policy(which, policy)

    def commands(self) -> Iterator[Command]:
        for courier in self.couriers:
            while courier.commands:
                yield courier.commands.popleft()
