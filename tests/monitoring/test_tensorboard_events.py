import subprocess
import sys
from contextlib import closing

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from qfleet.monitoring.history import History
from qfleet.runs.folder import RunFolder
from qfleet.runs.lease import Lease, LeaseLostError
from recorded_runs import record_run, status_at


def reader(run):
    return EventAccumulator(f"{run}/tensorboard")


def points(events, tag):
    return [(e.step, make_ndarray(e.tensor_proto).item()) for e in events.Reload().Tensors(tag)]


def record(history, *statuses):
    for status in statuses:
        history.add(status)
        history.flush()


def test_tensorboard_reads_each_metric_and_each_evaluation_once():
    record_run("run", [10, -20.5])
    assert points(reader("run"), "score/evaluation") == [(1000, 10), (3000, -20.5)]
    assert points(reader("run"), "score/best") == [(1000, 10), (3000, 10)]
    assert points(reader("run"), "score/training")[1:3] == [(2000, 5), (3000, -10.25)]


def test_a_running_tensorboard_sees_new_points_and_drops_those_rolled_back():
    first, events = History(RunFolder("run"), epoch=1), reader("run")
    record(first, status_at(1, loss=1))
    assert points(events, "learning/loss") == [(1000, 1)]
    record(first, status_at(2, loss=2), status_at(3, loss=3))
    assert points(events, "learning/loss") == [(1000, 1), (2000, 2), (3000, 3)]
    record(History(RunFolder("run"), epoch=2), status_at(2, loss=7))
    assert points(events, "learning/loss") == [(1000, 1), (2000, 7)]


def test_the_last_status_is_written_at_once_whatever_its_size():
    last = status_at(1, state="failed", env_steps=2**40, loss=1e300, time=1234.5)
    record(History(RunFolder("run"), epoch=1), status_at(1, loss=1), last)
    events = reader("run")
    assert points(events, "learning/loss") == [(1000, 1), (2**40, pytest.approx(3.4e38))]
    assert events.Tensors("learning/loss")[-1].wall_time == 1234.5


@pytest.mark.slow
def test_events_reach_a_bucket_unchanged(bucket):
    remote = record_run(f"{bucket}/events", [3])
    for name in remote.storage.names("tensorboard"):
        RunFolder("copy").write(f"tensorboard/{name}", remote.read(f"tensorboard/{name}"))
    assert points(reader("copy"), "score/evaluation") == [(1000, 3)]


def test_a_trainer_that_lost_the_run_writes_no_events():
    folder = RunFolder("run")
    with closing(Lease(folder.storage, 20, print)) as folder.lease:
        history = History(folder, epoch=1)
        record(history, status_at(1, loss=1))
        folder.storage.write("leases/000002.json", b"")
        with pytest.raises(LeaseLostError):
            record(history, status_at(2, loss=2))
    assert folder.storage.names("tensorboard") == ["events.out.tfevents.000001.000000"]


def test_the_history_imports_nothing_heavy():
    code = "import sys, qfleet.monitoring.history; print(*sys.modules)"
    imported = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "qfleet.monitoring.tensorboard" in imported
    assert not imported & {"torch", "ray", "gymnasium", "scipy", "tensorflow", "boto3"}
