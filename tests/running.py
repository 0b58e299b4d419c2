"""`qfleet train` in a process of its own, to be watched, steered and killed."""

import itertools
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest import mock

import psutil

import hasty
import qfleet
from servers import wait_for

# A quick run that never ends by itself.
ENDLESS = [
    "stop.score=null",
    "stop.env_steps=null",
    "actors.envs_per_actor=4",
    "replay.samples_per_insert=4",
    "replay.warmup_transitions=100",
    "eval.episodes=2",
]
# One that also sleeps through most of its time, for tests that wait while it trains.
SLEEPY = [
    *ENDLESS,
    "env.id=worlds:Sleeping-v0",
    "env.kwargs.seconds=0.002",
    "actors.chunk_steps=8",
    "replay.samples_per_insert=1",
]
HASTY = (hasty.__file__,)


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Trainer:
    def __init__(self, run, *arguments, program=("-m", "qfleet"), **options):
        self.run, self.seen = str(run), set()
        self.log = Path(tempfile.mkdtemp(prefix="log", dir=".")).resolve() / "output"
        line = [sys.executable, *program, "train", *map(str, arguments), "--out", self.run]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                line, stdout=log, stderr=log, start_new_session=True, **options
            )

    @property
    def output(self):
        return self.log.read_text()

    def family(self):
        """The trainer and every process that it has been seen to start."""
        with suppress(psutil.NoSuchProcess):
            own = psutil.Process(self.process.pid)
            self.seen |= {own, *own.children(recursive=True)}
        return [process for process in self.seen if alive(process)]

    def until(self, condition, seconds=120):
        """The first status of this trainer's that meets the condition."""

        def met():
            ended = self.process.poll() is not None
            with suppress(qfleet.BadInputError):
                status = qfleet.read_status(self.run)
                if status.trainer.pid == self.process.pid and condition(status):
                    return status
            assert not ended, self.output
            return None

        try:
            return wait_for(met, seconds)
        except AssertionError as error:
            error.add_note(self.output)
            raise
        finally:
            self.family()

    def exit_code(self):
        """Also checks that no process outlives the trainer."""
        code = self.process.wait(120)
        wait_for(lambda: not self.family(), 30)
        return code

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.family():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()


def pids(status, role):
    return [process.pid for process in status.processes if process.role == role]


@contextmanager
def cluster(head, *workers, agents=False):
    """Several Ray nodes on this machine. Ray's agents and monitors take seconds for each."""
    from ray._private import node, services
    from ray.cluster_utils import Cluster

    from qfleet.ray_internals import LeanNode

    with ExitStack() as stack:
        # The API server would ask cloud metadata addresses where it is.
        stack.enter_context(
            mock.patch.object(services, "start_api_server", return_value=(None, None))
        )
        if not agents:
            stack.enter_context(mock.patch.object(node, "Node", LeanNode))
            unneeded = ["metrics_collection", "worker_prestart"]
            config = {f"enable_{name}": False for name in unneeded}
            head = head | {"_system_config": config | {"prestart_worker_first_driver": False}}
        started = Cluster()
        try:
            for options in (head, *workers):
                started.add_node(**options)
            yield started
        finally:
            # Outright, since any of them may be frozen, and agents outlive their raylet.
            infos = [
                each for one in started.list_all_nodes() for each in one.all_processes.values()
            ]
            for info in itertools.chain.from_iterable(infos):
                with suppress(psutil.NoSuchProcess):
                    if info.process.poll() is None:
                        own = psutil.Process(info.process.pid)
                        for process in [own, *own.children(recursive=True)]:
                            with suppress(psutil.NoSuchProcess):
                                process.kill()
            started.shutdown()
