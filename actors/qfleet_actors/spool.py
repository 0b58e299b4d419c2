"""Catching what a process prints, from Python or from compiled code."""

import fcntl
import os
import tempfile

_MOST_BYTES = 8192
"""Of what has gathered since the last look, this much is kept from each end."""


class Spool:
    """A nameless file to use as standard output. Unlike a pipe, it never blocks its writer."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        fcntl.fcntl(self.file, fcntl.F_SETFL, os.O_APPEND)  # so that writers follow a truncation

    def take(self) -> str:
        """What was written since the last call."""
        descriptor = self.file.fileno()
        if not (size := os.fstat(descriptor).st_size):
            return ""
        if (skipped := size - 2 * _MOST_BYTES) > 0:
            ends = (os.pread(descriptor, _MOST_BYTES, at) for at in (0, size - _MOST_BYTES))
            data = f"\n[{skipped:,} bytes left out]\n".encode().join(ends)
        else:
            data = os.pread(descriptor, size, 0)
        self.file.truncate(0)
        return data.decode(errors="replace")
