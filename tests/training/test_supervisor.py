"""What the supervisor promises whichever fleet it drives, shown on the serial one."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import qfleet
from qfleet.fleets import in_process, serial
from qfleet.runs.checkpoints import Checkpoints
from qfleet.runs.folder import RunFolder
from qfleet.training import courier
from qfleet_core import clock
from servers import wait_for

SMALL = {
    "actors.envs_per_actor": 4,
    "replay": {"warmup_transitions": 100, "samples_per_insert": 4},
    "eval": {"episodes": 5, "every_env_steps": 128},
    "stop.env_steps": 1000,
}


def train(env_id, settings=None, out="run", **options):
    config = SMALL | {"env.id": env_id}
    return qfleet.train(config, settings or {}, out=out, serial=True, progress=False, **options)


@pytest.mark.parametrize("error", [OSError("mine"), SystemExit(7), qfleet.BadInputError("mine")])
def test_a_callback_that_raises_gets_its_own_exception_once_all_is_saved(error, monkeypatch):
    raised, write = [], RunFolder.write
    monkeypatch.setattr("qfleet.training.supervisor._SHOW_EVERY_SECONDS", 0)
    monkeypatch.setattr(RunFolder, "write", lambda *a: time.sleep(0.02) or write(*a))

    def callback(status):
        if status.updates:
            raised.append(status)
            raise error

    with pytest.raises(type(error)) as caught:
        train("worlds:Constant-v0", callback=callback)
    status, manifest = qfleet.read_status("run"), Checkpoints(RunFolder("run"), 9, 3, print).open()
    assert caught.value is error
    assert (len(raised), status.state) == (1, "failed")
    assert manifest.updates == status.updates >= raised[0].updates
    assert max(manifest.shards[0].segments.values()) == status.env_steps


@pytest.mark.slow
def test_how_a_serial_run_is_sliced_in_time_changes_nothing(monkeypatch):
    monkeypatch.setattr(serial.SerialFleet, "free_evaluation", 0)  # so that the budget decides

    def evaluated(out):
        seen = {}
        train("CartPole-v1", {"stop.env_steps": 3000}, out, callback=lambda s: note(seen, s))
        best = RunFolder(out).policy("best").weights.tensors()
        return seen, {name: tensor.tobytes() for name, tensor in best.items()}

    def note(seen, status):
        if status.evaluations:
            seen.setdefault(status.evaluations, (status.updates, status.last_eval_score))

    monkeypatch.setattr(in_process, "_SLICE_SECONDS", 1000)
    whole_turns = evaluated("whole")
    monkeypatch.setattr(in_process, "_SLICE_SECONDS", 2e-5)
    assert evaluated("sliced") == whole_turns
    assert 3 < len(whole_turns[0]) < 20


def test_no_policy_wins_by_luck_and_the_winner_ends_on_fresh_episodes():
    status = train("watched_worlds:Lottery-v0")
    scores = {row["last_eval_score"] for row in RunFolder("run").history() if row["evaluations"]}
    assert status.evaluations > 5
    assert scores == {status.eval_score}
    assert RunFolder("run").policy("best").weights.version == status.updates
    assert 0 < status.fresh_score != status.eval_score


def test_a_resume_with_other_episodes_scores_the_best_policy_on_those_first():
    many = train("watched_worlds:Lottery-v0", {"eval.episodes": 50})
    few = train("watched_worlds:Lottery-v0", {"eval.episodes": 1, "stop.env_steps": 1100})
    assert many.eval_score > few.eval_score == few.last_eval_score


def test_a_score_on_a_resumed_runs_other_episodes_does_not_end_it():
    many = train("watched_worlds:Lottery-v0", {"eval.episodes": 50})
    settings = {"eval.episodes": 1, "stop.env_steps": 1500, "stop.score": many.eval_score}
    Path("run/status.json").unlink()  # or it would count as finished
    few = train("watched_worlds:Lottery-v0", settings)
    assert few.reason == "reached stop.env_steps=1500"


def test_a_call_that_holds_the_trainer_is_named_in_the_status(monkeypatch):
    monkeypatch.setattr(courier, "_HELD_UP_SECONDS", 0)

    def dawdle(status):
        return wait_for(lambda: qfleet.read_status("run").waiting_for)

    seen = []
    train("worlds:Constant-v0", callback=lambda status: seen.append(dawdle(status)) or True)
    assert "a call that has held the trainer" in seen[0]


@pytest.mark.slow
def test_the_clock_stands_still_in_a_suspension_but_not_while_the_gil_is_held():
    script = "from qfleet_core import clock; a = clock.now(); print(flush=True); input()"
    line = [sys.executable, "-c", f"{script}; print(clock.now() - a)"]
    with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        os.kill(child.pid, signal.SIGSTOP)
        before = clock.now()
        ctypes.PyDLL(None).sleep(4)
        os.kill(child.pid, signal.SIGCONT)
        assert float(child.communicate(b"\n")[0]) < 3.5
    wait_for(lambda: clock.now() - before > 4, 1.5)
