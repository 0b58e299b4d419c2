"""Watching the two processes without which the trainer can do nothing: the GCS and its raylet.

Ray's calls wait for them with no limit and cannot be interrupted. So this has a thread of its own,
and ends the process if the trainer cannot get out by itself.
"""

import math
import os
import sys
import threading
from collections.abc import Callable
from urllib.parse import urlsplit

from qfleet.fleets.on_ray.pulses import FROZEN_SECONDS, Address, Pulses, knock_at
from qfleet_core import clock

_GRACE_SECONDS = 30.0
"""For saving and leaving Ray, which ends the process itself after a minute without its GCS."""
_ROUND_SECONDS = 1.0


class Sentry:
    def __init__(self) -> None:
        self.loss: str | None = None
        """What has gone, once either has."""
        self._names: dict[Address, str] = {}
        self._raylet: Address | None = None
        self._deadline = math.inf
        self._closed = threading.Event()

    def watch(self, gcs: str, raylet: Address, abandon: Callable[[str], None]) -> None:
        parts, self._raylet = urlsplit(f"//{gcs}"), raylet
        self._names = {
            (parts.hostname or "", parts.port or 0): "Ray's control store (GCS)",
            raylet: "The raylet of the trainer's node",
        }
        threading.Thread(None, self._run, "qfleet-sentry", [abandon], daemon=True).start()

    def raylet_answers(self) -> bool:
        """Reading from the object store of a dead raylet ends the process, without a word."""
        return self._raylet is not None and knock_at(self._raylet) == 0

    def expect_the_end(self) -> None:
        """The trainer is about to leave Ray, which may end those processes."""
        self._names = {}
        self._deadline = min(self._deadline, clock.now() + _GRACE_SECONDS)

    def close(self) -> None:
        self._closed.set()

    def _run(self, abandon: Callable[[str], None]) -> None:
        pulses = Pulses()
        while not self._closed.wait(_ROUND_SECONDS):
            names = {} if self.loss else self._names
            for address, seconds in pulses.silences(names).items():
                if seconds > FROZEN_SECONDS and self._names:
                    how = "has died" if seconds == math.inf else f"is silent after {seconds:.0f} s"
                    self.loss = f"{names[address]} {how}. The same command resumes the run."
                    self._deadline = clock.now() + _GRACE_SECONDS
            if clock.now() > self._deadline:
                reason = self.loss or "Ray did not shut down."
                print(f"error: {reason}", file=sys.stderr, flush=True)
                abandon(reason)
                os._exit(1)
        pulses.close()
