"""A refusal leaves a run as it was, a lack of the machine's is named, and a warning saves."""

import errno
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import qfleet
from qfleet.fleets.launch import Launcher
from qfleet.runs.storage import Storage

SHORT = {"learner.threads": 1, "stop.env_steps": 16, "eval.episodes": 1, "metrics.port": None}
LONGER = {"stop.env_steps": 32, "learner.learning_rate": 0.5}
FULL = OSError(errno.ENOSPC, "No space left on device")
NOT_UTF_8 = os.fsdecode(b"caf\xe9")


def train(changes=None, out="run", serial=True, **options):
    overrides = SHORT | (changes or {})
    return qfleet.train("cartpole", overrides, out=out, serial=serial, progress=False, **options)


def contents():
    files = (path for path in Path("run").rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in files if path.parent.name != "leases"}


@pytest.mark.parametrize(
    ("error", "kind", "message"),
    [
        (qfleet.BadInputError("No room."), qfleet.BadInputError, "No room"),
        (OSError(errno.EMFILE, "Too many open files"), qfleet.BadInputError, "ulimit -n"),
        (RuntimeError("Ray did not start."), RuntimeError, "did not start"),
    ],
)
def test_a_launch_that_fails_leaves_a_finished_run_as_it_was(error, kind, message, monkeypatch):
    def launch(*_):
        raise error

    train()
    before = contents()
    monkeypatch.setattr(Launcher, "fleet", launch)
    with pytest.raises(kind, match=message):
        train(LONGER)
    assert contents() == before


@pytest.mark.parametrize("first_failure", ["leases/", "lineage.json", "config.yaml"])
@pytest.mark.parametrize("resuming", [False, True])
def test_a_full_disk_is_named_and_the_same_command_works_later(
    first_failure, resuming, monkeypatch
):
    def write(self, name, data, real=Storage.write, **options):
        if name.startswith(first_failure):
            Path(str(self), name).parent.mkdir(parents=True, exist_ok=True)
            raise FULL
        real(self, name, data, **options)

    before = resuming and train() and contents()
    with monkeypatch.context() as patch:
        patch.setattr(Storage, "write", write)
        with pytest.raises(qfleet.BadInputError, match=r"/run .*No space left.*Free some space"):
            train(LONGER)
    assert not resuming or contents() == before
    assert train(LONGER).env_steps == 32


def test_a_seed_that_is_refused_after_another_has_trained_is_a_failure():
    def train_seeds():
        qfleet.train_seeds("cartpole", SHORT, seeds=[0, 1], out="run", serial=True, progress=False)

    Path("run/seed-1/notes").mkdir(parents=True)
    with pytest.raises(qfleet.TrainingError, match=r"Seed 1 failed.*holds something else"):
        train_seeds()
    with pytest.raises(qfleet.BadInputError, match="holds something else"):
        train_seeds()


def test_too_few_open_files_are_refused_unless_the_limit_can_be_raised(monkeypatch):
    limits = [48, 48]
    monkeypatch.setattr(resource, "getrlimit", lambda _: tuple(limits))
    monkeypatch.setattr(resource, "setrlimit", lambda _, new: limits.__setitem__(slice(2), new))
    apart = {"env.own_process": True, "actors.envs_per_actor": 3}
    for changes, serial in (({}, False), (apart, True)):
        with pytest.raises(qfleet.BadInputError, match=r"open files, and the limit is 48.*ulimit"):
            train(changes, serial=serial)
    assert not Path("run").exists()
    limits[:] = 8, 48
    assert train().state == "finished"
    assert limits[0] > 8


def test_ray_is_not_started_without_room_for_its_logs(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    with pytest.raises(qfleet.BadInputError, match=r"0\.0 MB free.*TMPDIR"):
        train(serial=False)


def test_a_name_that_is_not_utf_8_is_read_and_is_not_trained_in(tmp_path, monkeypatch):
    with pytest.raises(qfleet.BadInputError, match=r"caf\\xe9 is not UTF-8"):
        train(out=NOT_UTF_8)
    train()
    Path("run").rename(NOT_UTF_8)
    assert r"caf\\xe9" in qfleet.read_status(NOT_UTF_8).model_dump_json()
    assert train(from_run=NOT_UTF_8).state == "finished"
    (tmp_path / "empty" / NOT_UTF_8).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "empty" / NOT_UTF_8)
    with pytest.raises(qfleet.BadInputError, match=r"Ray cannot work with .*caf\\xe9"):
        train(out=tmp_path / "other", serial=False)


@pytest.mark.parametrize("warning", [signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU])
def test_a_schedulers_warning_is_delivered_once_the_run_is_saved(warning):
    states = []
    before = signal.signal(warning, lambda *_: states.append(qfleet.read_status("run").state))
    try:
        changes = {"stop.env_steps": 2000, "eval.every_env_steps": 100, "stop.score": None}
        status = train(changes, callback=lambda _: signal.raise_signal(warning))
    finally:
        signal.signal(warning, before)
    assert (states, status.reason) == (["stopped"], f"interrupted by {warning.name}")
    assert train({"stop.env_steps": status.env_steps + 16}).restored_updates == status.updates


def test_a_warning_to_the_whole_job_spares_what_the_launch_started(monkeypatch):
    codes, launch = [], Launcher.fleet
    warned = "import signal; signal.raise_signal(signal.SIGUSR1)"

    def launch_with_a_child(*arguments):
        codes.append(subprocess.run([sys.executable, "-S", "-c", warned]).returncode)
        return launch(*arguments)

    monkeypatch.setattr(Launcher, "fleet", launch_with_a_child)
    train()
    assert codes == [0]
