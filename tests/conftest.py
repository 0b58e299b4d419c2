import gc
import os
import secrets
import socketserver
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

import forking
import hasty
import servers
from qfleet.capacity import machine
from qfleet.fleets.on_ray.session import LOCAL_SWITCHES

TESTS = Path(__file__).parent

# Before Ray is imported, and inherited by every process that a test starts.
os.environ.update(LOCAL_SWITCHES)
# Or workers would race to write one into the real home. Ray keeps the first that it reads.
os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
# Threads that spin while they wait would take the cores of the tests alongside.
os.environ.update(OMP_WAIT_POLICY="passive", OPENBLAS_NUM_THREADS="1")
# With torch loaded, each of Python's usual searches for cycles is long.
gc.set_threshold(100_000)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_xdist_auto_num_workers(config):
    """No workers for a single file, and few enough otherwise for their Rays to fit in memory."""
    files = {argument.partition("::")[0] for argument in config.args}
    return 0 if len(files) == 1 and files.pop().endswith(".py") else min(4, machine.cores())


def pytest_collection_modifyitems(items):
    """The files that take longest start first, so that no worker is left alone with one."""
    items.sort(key=lambda item: item.path.parent.name not in ("cloud", "fleets", "selftest"))


@pytest.fixture(autouse=True)
def _work_in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True, scope="session")
def _helper_modules_import_everywhere():
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(TESTS), os.getenv("PYTHONPATH")]))


@pytest.fixture(autouse=True, scope="session")
def _keep_the_signing_key_out_of_the_real_home(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(autouse=True, scope="session")
def _servers_close_at_once():
    """Each stand-in server would take up to half a second to end."""
    socketserver.BaseServer.serve_forever.__defaults__ = (0.02,)


@pytest.fixture
def frequent_statuses(monkeypatch):
    """For a test that steers a run from its callback."""
    monkeypatch.setattr("qfleet.training.supervisor._SHOW_EVERY_SECONDS", hasty.SHOW_EVERY_SECONDS)


@pytest.fixture
def command():
    """Runs `qfleet ARGUMENTS` in a process of its own."""

    def run(*arguments, **options):
        line = [sys.executable, "-m", "qfleet", *map(str, arguments)]
        return subprocess.run(line, capture_output=True, text=True, timeout=240, **options)

    return run


@pytest.fixture(scope="session")
def fork_server(_helper_modules_import_everywhere):
    with forking.server() as address:
        yield address


@pytest.fixture
def forked_workers(fork_server):
    """A Ray that this process starts has workers that start quickly."""
    with forking.workers_from(fork_server):
        yield


@pytest.fixture
def redis():
    with servers.redis_server() as server:
        yield server


@pytest.fixture(scope="session")
def bucket():
    with servers.s3_server() as url:
        yield url
