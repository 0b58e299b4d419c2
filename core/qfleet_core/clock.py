"""A clock that stands still while this process does: suspended, paused or under a shut lid.

Such time is neither training time nor silence that a role should answer for.
"""

import resource
import threading
import time

_TICK_SECONDS = 0.25
_LONGEST_GAP_SECONDS = 1.5
"""This much of each sleep is counted all the same."""
_WAKINGS_PER_SECOND = 20
"""A thread that waits for the GIL wakes 200 times a second, and one that is suspended never."""


def _wakings() -> int:
    return resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)).ru_nvcsw


class _Ticker(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="qfleet-clock", daemon=True)
        self.last = (time.monotonic(), 0.0)
        """When it last ticked, and the seconds slept until then."""
        self.start()

    def run(self) -> None:
        while True:
            (ticked_at, slept), wakings = self.last, _wakings()
            time.sleep(_TICK_SECONDS)
            gap = time.monotonic() - ticked_at
            if _wakings() - wakings < _WAKINGS_PER_SECOND * gap:
                slept += max(0.0, gap - _LONGEST_GAP_SECONDS)
            self.last = (ticked_at + gap, slept)


_ticker: _Ticker | None = None


def now() -> float:
    """Seconds from an arbitrary start, which never go back."""
    global _ticker
    if _ticker is None or not _ticker.is_alive():  # threads do not survive a fork
        _ticker = _Ticker()
    ticked_at, slept = _ticker.last
    return min(time.monotonic(), ticked_at + _LONGEST_GAP_SECONDS) - slept
