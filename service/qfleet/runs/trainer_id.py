"""Which process trains a run, and whether it still exists."""

import os
import socket
from pathlib import Path

import psutil
from pydantic import BaseModel


def _machine() -> str:
    """The same only for processes that see the same process ids."""
    boot, namespace = Path("/proc/sys/kernel/random/boot_id"), Path("/proc/self/ns/pid")
    if not boot.exists():
        return socket.gethostname()
    return f"{boot.read_text().strip()}/{namespace.stat().st_ino}"


def _birth(process: psutil.Process) -> float:
    # Counted from boot, so that setting the clock does not change it.
    return process.create_time() - psutil.boot_time()


class TrainerId(BaseModel, frozen=True):
    host: str
    pid: int
    machine: str
    birth_seconds: float

    @classmethod
    def own(cls) -> "TrainerId":
        birth = _birth(psutil.Process())
        return cls(
            host=socket.gethostname(), pid=os.getpid(), machine=_machine(), birth_seconds=birth
        )

    def known_dead(self) -> bool:
        """False for a process on another machine, of which nothing is known."""
        if self.machine != _machine():
            return False
        try:
            process = psutil.Process(self.pid)
            reused = abs(_birth(process) - self.birth_seconds) > 2
            return reused or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True
