"""Ray workers that are forked from one process, which has already imported torch and the roles.

Those imports are most of what a short run on Ray costs. A raylet starts this file in place of Ray's
worker. It has the server fork the real one, and each ends with the other. So a worker is not its
raylet's child: tests of what starts, imports or outlives what must not use this.
"""

import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path

IMPORTED = [
    "qfleet.fleets.on_ray.shells",
    "qfleet_actors.actor",
    "qfleet_actors.evaluator",
    "qfleet_learner.learner",
]


@contextmanager
def server():
    """Gives its address."""
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as private,  # a socket's path must be short
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener,
    ):
        listener.bind(f"{private}/socket")
        listener.listen()
        line = [sys.executable, __file__, "serve", str(listener.fileno())]
        env = os.environ | {"OMP_NUM_THREADS": "1"}  # as Ray has it, and threads do not fork
        with subprocess.Popen(line, stdin=subprocess.PIPE, pass_fds=[listener.fileno()], env=env):
            yield listener.getsockname()


@contextmanager
def workers_from(address):
    """Raylets that this process starts in the block have their workers forked."""
    from unittest import mock

    from ray._private import services
    from ray._private.workers import default_worker

    start, worker = services.start_ray_process, default_worker.__file__

    def start_with_forks(command, *arguments, **options):
        command = [word.replace(worker, f"{__file__} {address} {worker}") for word in command]
        return start(command, *arguments, **options)

    with mock.patch.object(services, "start_ray_process", start_with_forks):
        yield


def ask(address, arguments):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as line:
        line.connect(address)
        request = json.dumps([arguments, dict(os.environ), str(Path.cwd())])
        socket.send_fds(line, [request.encode()], [0, 1, 2])
        line.recv(1)


def serve(listener):
    gc.disable()
    for name in IMPORTED:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
        with listener.accept()[0] as line:
            if os.fork() == 0:
                listener.close()
                return work(line)
    return None


def work(line):
    def end_with_the_asker():
        line.recv(1)
        os.killpg(0, signal.SIGKILL)

    os.setpgid(0, 0)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    request, streams, *_ = socket.recv_fds(line, 2**20, 3)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    sys.argv, env, folder = json.loads(request)
    os.environ.clear()
    os.environ.update(env)
    os.chdir(folder)
    threading.Thread(target=end_with_the_asker, daemon=True).start()
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        serve(socket.socket(fileno=int(sys.argv[2])))
    else:
        ask(sys.argv[1], sys.argv[2:])
