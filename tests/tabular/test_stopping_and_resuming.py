"""A table's run has the life of any other: it can be stopped, killed and resumed."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import qfleet
from qfleet.runs.boards import open_board
from qfleet.runs.checkpoints import Checkpoints
from qfleet.runs.folder import Command, RunFolder
from qfleet.tabular import q_learning
from qfleet_core import archive
from qfleet_learner.tabular import TableLearner
from servers import wait_for

GRID = "qfleet.worlds:Grid4x3-v0"
ENDLESS = 10**9
FIXTURES = Path(__file__).parents[1] / "fixtures/format-1"


def learn(env_id=GRID, out="run", **options):
    return qfleet.solve(env_id, "q-learning", out=out, **options)


def checkpoint(run="run"):
    checkpoints = Checkpoints(RunFolder(run), 99, 3, print)
    return checkpoints.model(checkpoints.open()).learner


def files():
    return {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}


@pytest.fixture
def once_under_way(monkeypatch):
    """Calls a function once, when the table has had 500 updates."""
    waiting, real = [], TableLearner.update

    def update(self, *transitions):
        real(self, *transitions)
        if waiting and self.updates >= 500:
            waiting.pop()()

    monkeypatch.setattr(TableLearner, "update", update)
    return waiting.append


def test_stop_ends_a_run_which_then_goes_on_with_all_that_it_had(once_under_way):
    once_under_way(lambda: open_board("run").send(Command(actors=None, epoch=1)))
    stopped = learn(episodes=ENDLESS)
    played, before = stopped.run.episodes, checkpoint()
    assert stopped.run.state == qfleet.read_status("run").state == "stopped"
    assert played == len(stopped.episode_scores) > 0
    assert stopped.run.progress == played / ENDLESS
    assert not any(row["advice"] for row in RunFolder("run").history())

    resumed = learn(episodes=played + 5)
    after = checkpoint()
    assert (resumed.run.state, resumed.run.episodes) == ("finished", played + 5)
    assert resumed.episode_scores[:-5] == stopped.episode_scores
    assert resumed.run.eval_score >= stopped.run.eval_score
    assert after.tensors["visits"].sum() == resumed.iterations == resumed.run.env_steps
    untouched = after.tensors["visits"] == before.tensors["visits"]
    assert (after.tensors["q"] == before.tensors["q"])[untouched].all()
    assert np.count_nonzero(before.tensors["q"][untouched]) > 0


def test_episodes_that_a_checkpoint_held_and_no_report_had_are_counted_on_resume():
    learn(episodes=20)
    checkpoints = Checkpoints(RunFolder("run"), 1, 3, print)
    manifest = checkpoints.open()
    behind = manifest.progress.model_copy(update={"episodes": 7})
    rewritten = manifest.model_copy(update={"progress": behind}).model_dump(mode="json")
    Path("run", manifest.name).write_bytes(archive.pack(rewritten, {}))
    assert learn(episodes=30).run.episodes == 30


def test_a_resume_keeps_the_bins_and_explores_from_the_episode_that_it_had_reached(monkeypatch):
    learn("CartPole-v1", episodes=20, bins=2, env_kwargs={"max_episode_steps": 5})
    edges, used, real = checkpoint().tensors["edges"], set(), q_learning.epsilon_greedy
    monkeypatch.setattr(
        q_learning, "epsilon_greedy", lambda q, e, rng: used.update(e.tolist()) or real(q, e, rng)
    )
    learn("CartPole-v1", episodes=23, bins=2, env_kwargs={"max_episode_steps": 5})
    assert sorted(used, reverse=True)[:3] == pytest.approx([21**-0.5, 22**-0.5, 23**-0.5])
    assert checkpoint().tensors["edges"].tolist() == edges.tolist()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_is_delivered_once_the_table_is_saved(number, once_under_way):
    once_under_way(lambda: signal.raise_signal(number))
    handler = signal.signal(number, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            learn(episodes=ENDLESS)
    finally:
        signal.signal(number, handler)
    status = qfleet.read_status("run")
    assert (status.state, status.reason) == ("stopped", f"interrupted by {number.name}")
    assert qfleet.load_policy("run").updates == checkpoint().updates == status.updates >= 500


@pytest.mark.slow
def test_a_killed_run_resumes_from_its_checkpoint():
    line = [sys.executable, "-m", "qfleet", "solve", GRID, "--method=q-learning", "--out=run"]
    with subprocess.Popen([*line, f"--episodes={ENDLESS}"], stderr=subprocess.DEVNULL) as child:
        try:
            wait_for(RunFolder("run").has_checkpoint, 60)
        finally:
            child.kill()
    assert qfleet.read_status("run").state == "lost"
    saved = checkpoint()
    scores = saved.tensors["scores"].tolist()
    resumed = learn(episodes=len(scores) + 20)
    assert (resumed.run.state, resumed.run.episodes) == ("finished", len(scores) + 20)
    assert resumed.iterations > resumed.run.restored_updates == saved.updates > 0
    assert resumed.episode_scores[:-20] == scores


def test_a_finished_run_gives_its_result_again_and_is_left_alone():
    first, before = learn(episodes=20), files()
    for episodes in (20, 10, None):
        again = learn(episodes=episodes)
        assert (again.q.tolist(), again.grid) == (first.q.tolist(), first.grid)
        assert (again.iterations, again.episode_scores) == (first.iterations, first.episode_scores)
    assert files() == before


def test_how_a_run_is_sliced_in_time_changes_nothing(monkeypatch):
    def outcome(seconds):
        monkeypatch.setattr("qfleet.fleets.in_process._SLICE_SECONDS", seconds)
        found = learn(out=f"{seconds}", episodes=300, env_kwargs={"max_episode_steps": 8})
        rows = RunFolder(f"{seconds}").history()
        evaluated = {row["evaluations"]: row["last_eval_score"] for row in rows}
        return found.q.tolist(), found.episode_scores, [evaluated[n] for n in range(1, 11)]

    assert outcome(1000) == outcome(1e-4)


def test_other_settings_are_refused_and_change_nothing():
    own = {"env_id": "CartPole-v1", "episodes": 1, "bins": 2}
    learn(**own)
    before = files()
    for change, named in [
        ({"env_id": "MountainCar-v0"}, "env.id=MountainCar-v0 (the run has CartPole-v1)"),
        ({"env_kwargs": {"sutton_barto_reward": True}}, "env.kwargs"),
        ({"gamma": 0.5}, "gamma=0.5 (the run has 0.99)"),
        ({"bins": 3}, "bins=3 (the run has 2)"),
        ({"seed": 1}, "seed=1 (the run has 0)"),
        ({"temperature": 1}, "temperature="),
    ]:
        with pytest.raises(qfleet.BadInputError, match="cannot be resumed") as refusal:
            learn(**own | {"episodes": 9} | change)
        assert named in str(refusal.value)
    with pytest.raises(qfleet.BadInputError, match="holds a table"):
        qfleet.train("cartpole", out="run", serial=True)
    with pytest.raises(qfleet.BadInputError, match="--out"):
        qfleet.solve(GRID, out="run")
    assert files() == before


@pytest.mark.parametrize(("name", "message"), [("cartpole", "holds a network"), ("table", "--out")])
def test_a_network_or_a_table_with_no_checkpoint_is_not_overwritten(name, message):
    shutil.copytree(FIXTURES / name, "run")
    before = files()
    with pytest.raises(qfleet.BadInputError, match=message):
        learn("CartPole-v1")
    assert files() == before


def test_a_planners_run_took_no_steps_and_is_not_learned_over():
    found = qfleet.solve(GRID, out="run")
    status = qfleet.read_status("run")
    assert (status.reason, status.env_steps) == ("solved by value-iteration", 0)
    assert status.updates == found.iterations
    with pytest.raises(qfleet.BadInputError, match="method=q-learning"):
        learn()
