import signal
import time
from contextlib import closing
from pathlib import Path
from unittest import mock

import pytest

import qfleet
from qfleet.runs.lease import Lease, LeaseLostError
from qfleet.runs.storage import Storage
from qfleet.runs.trainer_id import TrainerId
from running import ENDLESS, HASTY, Trainer
from servers import wait_for

SERIAL = ["cartpole", *ENDLESS, "--serial", "checkpoint.every_seconds=0.05"]


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.slow)])
def storage(request, tmp_path):
    root = "." if request.param == "disk" else request.getfixturevalue("bucket")
    return Storage(f"{root}/{tmp_path.name}")


def test_only_one_writer_creates_an_exclusive_file(storage):
    storage.write("leases/1", b"first", exclusive=True)
    with pytest.raises(FileExistsError):
        storage.write("leases/1", b"second", exclusive=True)
    assert (storage.names("leases"), storage.read("leases/1")) == (["1"], b"first")


def test_a_live_holder_is_not_displaced_and_a_released_lease_is_free(storage):
    first = Lease(storage, 10, print)
    with pytest.raises(qfleet.BadInputError, match="is being trained by process"):
        Lease(storage, 10, print)
    first.close()
    second = Lease(storage, 10, pytest.fail)
    second.close()
    assert (first.epoch, second.epoch) == (1, 2)


def test_a_claim_that_is_sent_twice_does_not_lose_to_itself(storage, monkeypatch):
    write = storage.write

    def repeated_after_a_lost_answer(*arguments, **options):
        write(*arguments, **options)
        write(*arguments, **options)

    monkeypatch.setattr(storage, "write", repeated_after_a_lost_answer)
    with closing(Lease(storage, 10, pytest.fail)) as lease:
        assert lease.epoch == 1


def test_a_claim_loses_to_another_that_lands_first(storage, monkeypatch):
    with closing(Lease(storage, 10, print)):
        monkeypatch.setattr(storage, "names", lambda folder: [])
        with pytest.raises(qfleet.BadInputError, match="has just taken"):
            Lease(storage, 10, print)


def test_a_lease_that_cannot_be_renewed_says_so_once(monkeypatch):
    said, storage = [], Storage("run")
    with closing(Lease(storage, 0.05, said.append)):
        monkeypatch.setattr(storage, "write", write := mock.Mock(side_effect=OSError("it is full")))
        wait_for(lambda: write.call_count > 3)
    assert len(said) == 1
    assert "it is full" in said[0]


def test_a_silent_holder_elsewhere_is_waited_out_and_then_cannot_write(storage, monkeypatch):
    elsewhere = TrainerId(host="other", pid=1, machine="other", birth_seconds=0)
    with monkeypatch.context() as patch:
        patch.setattr(TrainerId, "own", lambda: elsewhere)
        patch.setattr(Lease, "_renew", lambda _: None)
        began = time.time()
        old = Lease(storage, 1, print)
    new = Lease(storage, 10, print)
    assert time.time() >= began + 1
    new.write("file", b"new")
    for attempt in (lambda: old.write("file", b"old"), lambda: old.delete("file")):
        with pytest.raises(LeaseLostError):
            attempt()
    old.close()
    new.close()
    assert storage.read("file") == b"new"


def test_on_a_disk_a_write_that_has_passed_its_check_is_still_stopped(monkeypatch):
    monkeypatch.setattr(Lease, "_renew", lambda _: None)
    old, new = Lease(Storage("run"), 0, print), Lease(Storage("run"), 0, print)
    new.write("file", b"new")
    monkeypatch.setattr(old, "_confirm", lambda: None)
    with pytest.raises(FileNotFoundError):
        old.write("file", b"old")
    assert Path("run/file").read_bytes() == b"new"


@pytest.mark.slow
def test_a_paused_trainer_that_wakes_after_a_takeover_writes_nothing():
    arguments = [*SERIAL, "checkpoint.lease_seconds=2"]
    with Trainer("run", *arguments, program=HASTY) as first:
        first.until(lambda status: status.checkpoint_age_seconds is not None and status.updates)
        first.process.send_signal(signal.SIGSTOP)
        with Trainer("run", *arguments, program=HASTY) as second:
            second.until(lambda status: status.state == "running")
            assert qfleet.stop("run").state == "stopped"
            assert second.exit_code() == 0
        before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
        first.process.send_signal(signal.SIGCONT)
        assert first.exit_code() == 1
    assert "Another trainer has taken over" in first.output
    assert {p: p.read_bytes() for p in Path("run").rglob("*") if p.is_file()} == before


@pytest.mark.slow
def test_kill_9_amid_constant_saving_never_loses_a_checkpoint_or_waits_for_the_lease():
    arguments, safe_updates = [*SERIAL, "checkpoint.lease_seconds=3600"], 0
    for delay in (0.0, 0.013, 0.029, 0.041):
        with Trainer("run", *arguments, program=HASTY) as trainer:
            start = trainer.until(lambda status: status.state == "running")
            assert (start.restored_updates or 0) >= safe_updates
            shown = trainer.until(lambda status, start=start: status.updates > start.updates)
            # A checkpoint captured after that status was shown must hold at least its updates.
            trainer.until(
                lambda s, shown=shown: s.time - (s.checkpoint_age_seconds or 1e9) > shown.time + 0.1
            )
            safe_updates = shown.updates
            time.sleep(delay)
            trainer.process.kill()
            assert trainer.exit_code() == -signal.SIGKILL
        assert qfleet.read_status("run").state == "lost"
        assert "Skipping" not in trainer.output
