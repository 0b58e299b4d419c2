"""What environments print, kept in the run folder."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO

from qfleet.runs.folder import RunFolder
from qfleet.runs.lease import LeaseLostError

FILE = "output.log"
HEAD_BYTES, TAIL_BYTES = 100_000, 900_000
_CUT = b"\n[Some output is left out here.]\n"
_WRITE_EVERY_SECONDS = 5.0


class OutputLog:
    """The run's first lines and its latest, each with the role that printed it."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._data, self._unwritten, self._written_at = bytearray(), False, 0.0
        with suppress(OSError):
            self._data += folder.read(FILE)

    def add(self, source: str, text: str) -> None:
        lines = "".join(f"[{source}] {line}\n" for line in text.splitlines())
        with self._lock:
            self._data += lines.encode(errors="replace")
            self._unwritten |= bool(lines)
            if len(self._data) > 2 * (HEAD_BYTES + TAIL_BYTES):
                self._cut()

    def close(self) -> None:
        with suppress(OSError, LeaseLostError):  # the run's own files have reported that
            self.flush(after_seconds=0)

    def flush(self, after_seconds: float = _WRITE_EVERY_SECONDS) -> None:
        if self._unwritten and time.monotonic() >= self._written_at + after_seconds:
            with self._lock:
                self._cut()
                data, self._unwritten, self._written_at = bytes(self._data), False, time.monotonic()
            self._folder.write(FILE, data)

    def _cut(self) -> None:
        if len(self._data) > HEAD_BYTES + TAIL_BYTES:
            self._data[HEAD_BYTES - len(_CUT) : -TAIL_BYTES] = _CUT


class _Tee:
    """Passes text on to a stream, and to the log a line at a time."""

    def __init__(self, shown: TextIO, log: OutputLog) -> None:
        self._shown, self._log, self._begun = shown, log, ""

    def write(self, text: str) -> int:
        lines, _, self._begun = (self._begun[-HEAD_BYTES:] + text).rpartition("\n")
        self._log.add("serial", lines)
        return self._shown.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._shown, name)


class Echo:
    """For environments in the trainer's own process, where a debugger's prompt must still show."""

    def __init__(self, log: OutputLog) -> None:
        self._out, self._err = _Tee(sys.stdout, log), _Tee(sys.stderr, log)

    @contextmanager
    def on(self) -> Iterator[None]:
        with redirect_stdout(self._out), redirect_stderr(self._err):
            yield
