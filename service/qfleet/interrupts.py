"""Turning SIGINT, SIGTERM and SIGHUP into a request to stop, so that the run is saved first."""

import signal
import threading
from types import FrameType
from typing import Self

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Interrupts:
    """Holds a signal back until the block ends, then delivers it. A second Ctrl-C is not held."""

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        on_main = threading.current_thread() is threading.main_thread()
        self._previous = {number: signal.getsignal(number) for number in _SIGNALS if on_main}
        if self._previous.get(signal.SIGHUP) == signal.SIG_IGN:  # as under nohup
            del self._previous[signal.SIGHUP]

    def __enter__(self) -> Self:
        return self

    def hold(self) -> None:
        """Takes the handlers. Until then there is nothing to save, and a signal acts at once."""
        for number in self._previous:
            signal.signal(number, self._receive)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        if self.received and kind is None:
            signal.raise_signal(self.received)

    def _receive(self, number: int, _frame: FrameType | None) -> None:
        if self.received == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = signal.Signals(number)
