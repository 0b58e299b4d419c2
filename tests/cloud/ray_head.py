"""Commands that start a Ray head, run in a scratch home and ended with all that they started."""

import os
import secrets
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from qfleet.fleets.on_ray.session import LOCAL_SWITCHES
from servers import free_port

ROOT = Path(__file__).parents[2]


class Machine:
    """Each command leads a session of its own, which Ray's daemons stay in."""

    def __init__(self):
        # Not under pytest's folder, whose path is too long for Ray's sockets.
        self.home = Path(tempfile.mkdtemp(prefix="qf"))
        # Without this file, the API server asks cloud metadata addresses where it is.
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")
        # Whatever is on the PATH, these are the ones that this Python has.
        (scripts := self.home / "bin").mkdir()
        for name, module in {
            "python": "",
            "qfleet": "qfleet",
            "ray": "ray.scripts.scripts",
        }.items():
            line = shlex.join([sys.executable, *(["-m", module] if module else [])])
            (scripts / name).write_text(f'#!/bin/sh\nexec {line} "$@"\n')
            (scripts / name).chmod(0o755)
        self.token, self._leaders = secrets.token_hex(32), []
        self.env = {
            **{k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "QFLEET_"))},
            **LOCAL_SWITCHES,
            "HOME": str(self.home),
            "RAY_DASHBOARD_STARTUP_TIMEOUT_S": "180",
            "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT": "180",
            "RAY_TMPDIR": str(self.home),
            "PATH": os.pathsep.join([str(scripts), os.environ["PATH"]]),
        }

    def start(self, name, line, **env):
        with (self.home / f"{name}.log").open("w") as log:
            options = {"cwd": self.home, "env": self.env | env, "start_new_session": True}
            self._leaders.append(subprocess.Popen(line, stdout=log, stderr=log, **options))
        return self._leaders[-1]

    @property
    def all_running(self):
        return all(leader.poll() is None for leader in self._leaders)

    def __enter__(self):
        return self

    def __exit__(self, _kind, error, _trace):
        # The id of a leader that has ended may since have gone to a stranger.
        own = [p for p in self._leaders if p.poll() is None or not psutil.pid_exists(p.pid)]
        sessions, family = {leader.pid for leader in own}, set()
        for process in psutil.process_iter():
            with suppress(psutil.NoSuchProcess, ProcessLookupError):
                if os.getsid(process.pid) in sessions:
                    family |= {process, *process.children(recursive=True)}
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        for leader in self._leaders:
            leader.wait()
        for log in self.home.glob("*.log") if error else ():
            error.add_note(f"--- {log.name}\n{log.read_text()[-3000:]}")
        shutil.rmtree(self.home, ignore_errors=True)


def unshared_ports():
    """Options of `ray start --head` that move its fixed ports out of other Rays' way."""
    return [
        f"--ray-client-server-port={free_port()}",
        f"--dashboard-agent-listen-port={free_port()}",
        "--min-worker-port=0",
        "--max-worker-port=0",
    ]
