"""Ends whatever a private Ray leaves behind, even after the trainer is killed with SIGKILL.

Ray's agents outlive a killed driver by a minute, and a simulator's child processes for ever. So a
small process, started before Ray, keeps a list of Ray's descendants, and kills those that remain
when its pipe from the trainer closes.
"""

import os
import select
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

_QUICK_ROUNDS = 50


@contextmanager
def janitor(ray_folder: str) -> Iterator[None]:
    """Watches the processes that the block starts from programs in `ray_folder`."""
    line = [sys.executable, "-P", __file__, str(os.getpid()), ray_folder]
    with subprocess.Popen(line, stdin=subprocess.PIPE, start_new_session=True):
        yield


def _descendants(known: set[psutil.Process], trainer: int, ray_folder: str) -> set[psutil.Process]:
    """Those of `known` that still live, the trainer's new Ray processes, and all below them."""
    born = psutil.Process().create_time()
    found = {process.pid: process for process in known if process.is_running()}
    for process in sorted(psutil.process_iter(["ppid", "create_time"]), key=_birth):
        with suppress(psutil.Error):
            parent, is_new = process.info["ppid"], _birth(process) >= born
            if is_new and parent == trainer and process.pid != os.getpid():
                found |= {process.pid: process} if ray_folder in " ".join(process.cmdline()) else {}
            elif is_new and parent in found:
                found[process.pid] = process
    return set(found.values())


def _birth(process: psutil.Process) -> float:
    return process.info["create_time"] or 0.0


def _watch(trainer: int, ray_folder: str) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    known: set[psutil.Process] = set()
    rounds = 0
    while not select.select([sys.stdin], [], [], 0.2 if rounds < _QUICK_ROUNDS else 2.0)[0]:
        known, rounds = _descendants(known, trainer, ray_folder), rounds + 1
    # Each worker leads a process group, which holds whatever its environments have started since
    # the last round. A group's number is not reused while it has members.
    for process in known | _descendants(known, trainer, ray_folder):
        with suppress(OSError):
            if process.is_running() or not psutil.pid_exists(process.pid):
                os.killpg(process.pid, signal.SIGKILL)
        with suppress(psutil.Error):
            process.kill()


if __name__ == "__main__":
    _watch(int(sys.argv[1]), sys.argv[2])
