import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

import servers
from qfleet.fleets.on_ray.session import LOCAL_SWITCHES

TESTS = Path(__file__).parent

# Before Ray is imported, and inherited by every process that a test starts.
os.environ.update(LOCAL_SWITCHES)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _work_in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True, scope="session")
def _helper_modules_import_everywhere():
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(TESTS), os.getenv("PYTHONPATH")]))


@pytest.fixture(autouse=True, scope="session")
def _keep_the_signing_key_out_of_the_real_home(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture
def command():
    """Runs `qfleet ARGUMENTS` in a process of its own."""

    def run(*arguments, **options):
        line = [sys.executable, "-m", "qfleet", *map(str, arguments)]
        return subprocess.run(line, capture_output=True, text=True, timeout=240, **options)

    return run


@pytest.fixture
def redis():
    with servers.redis_server() as server:
        yield server


@pytest.fixture(scope="session")
def bucket():
    with servers.s3_server() as url:
        yield url
