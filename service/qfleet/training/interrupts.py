"""Turning a signal that would end the process into a request to stop, so that the run is saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Self

_WARNINGS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
"""What batch schedulers send ahead of a kill, or at a limit."""


def ending_signals() -> list[signal.Signals]:
    """Besides SIGINT. One that is ignored, as SIGHUP is under nohup, stays so."""
    ignored = (signal.SIG_IGN, None)
    heeded = (n for n in (signal.SIGHUP, *_WARNINGS) if signal.getsignal(n) not in ignored)
    return [signal.SIGTERM, *heeded]


@contextmanager
def sparing_children() -> Iterator[None]:
    """Processes that start in the block never get a scheduler's warning.

    It may be sent to the whole job, and would kill the roles before they were saved.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _WARNINGS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class Interrupts:
    """Holds a signal back until the block ends, then delivers it. A second Ctrl-C is not held."""

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        on_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, *ending_signals()) if on_main else ()
        self._previous = {number: signal.getsignal(number) for number in numbers}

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
