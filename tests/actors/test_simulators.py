"""Real simulators share state, hold ports, are slow, and meddle with their process."""

import random
import socket
import sys
import textwrap
from contextlib import closing
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch

import qfleet
import simulators
from acting import linear_weights, unpack
from qfleet.capacity.plan import check_env
from qfleet.runs import env_output
from qfleet.runs.folder import RunFolder
from qfleet.settings.sources import load_config
from qfleet_actors import isolation, sharing
from qfleet_actors.actor import Actor
from qfleet_actors.envs import make_env
from qfleet_actors.evaluator import Evaluator
from qfleet_actors.isolation import SimulatorError
from qfleet_actors.probe import probe
from qfleet_actors.spool import Spool
from qfleet_core.config_sections import EnvConfig

QUICK = {
    "actors": {"envs_per_actor": 2, "chunk_steps": 4},
    "network.hidden": [8],
    "replay": {"warmup_transitions": 40, "samples_per_insert": 2},
    "learner.batch_size": 8,
    "eval": {"episodes": 3, "every_env_steps": 50},
    "stop.env_steps": 120,
    "metrics.port": None,
}


def train(name, settings=(), out="run", serial=True, **kwargs):
    config = QUICK | {
        "env": {"id": name if ":" in name else f"simulators:{name}", "kwargs": kwargs}
    }
    return qfleet.train(config, dict(settings), out=out, serial=serial, progress=False)


def habits(name, **kwargs):
    found = probe(EnvConfig(id=f"simulators:{name}", kwargs=kwargs), 4).spec.habits
    return found.own_process, found.alone


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def on(path, source):
    Path(path).write_text(textwrap.dedent(source))


@pytest.mark.parametrize(
    "name", ["SharedClock", "NoisySharedClock", "OneAtATime", "OnceAProcess", "Singleton"]
)
def test_state_that_a_process_shares_is_found_before_training(name):
    assert habits(name) == (True, False)


@pytest.mark.parametrize("name", ["World", "Noisy", "Maze", "Dice", "Server"])
def test_instances_that_leave_each_other_alone_share_a_process(name):
    assert habits(name) == (False, False)


@pytest.mark.slow
def test_a_port_or_a_lock_that_a_machine_shares_allows_one_instance(monkeypatch):
    monkeypatch.setattr(sharing, "_BLOCKED_SECONDS", 0.5)
    assert habits("Server", port=free_port(), counted=True) == (True, True)
    lock = {"lock": str(Path("lock").resolve())}
    config = EnvConfig(id="simulators:Licensed", kwargs=lock)
    spec = probe(config.model_copy(update={"own_process": False}), 4).spec
    assert sharing._trouble(config, spec, steps=6) == "clash"


@pytest.mark.slow
def test_shared_state_trains_and_evaluates_rightly_and_leaves_no_process():
    before = set(psutil.Process().children())
    status = train("SharedClock")
    assert (status.train_score, status.eval_score) == (5, 5)
    assert "gets a process" in status.notices[0]
    assert qfleet.evaluate("run").scores == [5] * 3
    assert set(psutil.Process().children()) <= before
    # The same run in one process is wrong, so the processes are what made it right.
    assert train("SharedClock", {"env.own_process": False}, out="shared").eval_score != 5


@pytest.mark.slow
@pytest.mark.parametrize("serial", [True, False])
@pytest.mark.usefixtures("forked_workers")
def test_a_fixed_port_trains_with_one_instance_and_is_evaluated_at_the_end(serial):
    port = free_port()
    status = train("Server", serial=serial, port=port)
    assert (status.state, status.train_score, status.eval_score) == ("finished", 5, 5)
    assert (status.evaluations, status.restarts) == (1, {})
    if serial:
        assert qfleet.evaluate("run", envs=8).scores == [5] * 3
        with pytest.raises(qfleet.BadInputError, match=r"Only one instance .* actors\.count=1"):
            train("Server", {"actors.count": 2}, out="two", port=port)


def test_evaluation_holds_no_more_instances_than_an_actor_and_can_be_switched_off(monkeypatch):
    held, close = [], Evaluator.close
    monkeypatch.setattr(
        Evaluator, "close", lambda own: (held.append(len(own._players)), close(own))
    )
    train("World", {"eval.episodes": 9})
    qfleet.evaluate("run")
    status = train("World", {"eval.episodes": 0}, out="unjudged")
    assert held == [2, 2, 0]
    assert (status.state, status.evaluations, status.eval_score) == ("finished", 0, None)
    assert qfleet.evaluate("unjudged").scores == [5] * 20
    with pytest.raises(qfleet.BadInputError, match=r"stop\.score=1 needs evaluation"):
        train("World", {"eval.episodes": 0, "stop.score": 1}, out="never")


@pytest.mark.slow
def test_paths_keep_their_meaning_when_a_constructor_changes_the_folder(tmp_path):
    Path("pay.txt").write_text("2")
    one = {"actors.envs_per_actor": 1}
    assert train("Wanderer", one, out="runs/a").eval_score == 10
    assert train("Wanderer", one | {"stop.env_steps": 160}, out="runs/a").restored_updates
    assert Path.cwd() == tmp_path
    assert qfleet.read_status("runs/a").env_steps == 160


@pytest.mark.slow
def test_a_module_that_changes_the_folder_as_it_is_imported_plays_there(tmp_path):
    Path("data").mkdir()
    Path("data/pay.txt").write_text("3")
    on(
        "mover.py",
        """
        import os, pathlib, worlds
        os.chdir("data")
        class Mover(worlds.World):
            def play(self, action):
                return float(pathlib.Path("pay.txt").read_text()), False
        """,
    )
    assert train("mover:Mover", {"actors.envs_per_actor": 1}).eval_score == 15
    assert (tmp_path / "run/status.json").exists()
    assert Path.cwd() == tmp_path


DEPOT = """
    import argparse, worlds
    parser = argparse.ArgumentParser()
    parser.add_argument("--length", type=int, default=3)
    LENGTH = parser.parse_args().length
    class Depot(worlds.World):
        def __init__(self):
            super().__init__(LENGTH)
"""


@pytest.mark.slow
@pytest.mark.usefixtures("forked_workers")
def test_the_command_line_gives_one_environment_on_ray_and_in_later_commands(monkeypatch, command):
    on("depot.py", DEPOT)
    monkeypatch.setattr(sys, "argv", ["main.py", "--length", "8"])
    status = train("depot:Depot", serial=False)
    assert (status.train_score, status.eval_score) == (8, 8)
    assert command("eval", "run", "--episodes", "1").stdout.startswith("Mean      8\n")
    # Not qfleet's own, which this module's parser would refuse.
    assert command("check", "depot:Depot", "--seconds", "0.01").returncode == 0


def test_a_command_line_that_the_environment_does_not_read_is_not_stored(monkeypatch):
    on("quiet.py", "from worlds import World\nif __name__ == '__main__':\n    import argparse")
    monkeypatch.setattr(sys, "argv", ["main.py", "--token", "hunter2"])
    train("quiet:World")
    assert b"hunter2" not in Path("run/policies/best.safetensors").read_bytes()


def test_a_seed_decides_a_serial_run_on_global_generators_and_the_callers_are_left_alone():
    def states():
        return random.getstate(), np.random.get_state()[1].tolist()  # noqa: NPY002

    def outcome(out, **settings):
        status = train("Dice", settings, out=out)
        return status.train_score, status.q_mean

    before = states()
    first = outcome("a")
    assert states() == before
    random.seed(1), np.random.seed(1), torch.manual_seed(1)  # noqa: NPY002
    assert outcome("b", **{"eval.every_env_steps": 20}) == first != outcome("c", seed=1)
    assert qfleet.evaluate("a", envs=3).scores == qfleet.evaluate("a", envs=1).scores


@pytest.mark.slow
def test_on_ray_each_process_draws_its_own_stream_and_what_it_prints_is_kept(tmp_path, monkeypatch):
    """With a temporary folder too long for Ray's sockets, as under Slurm."""
    (scratch := tmp_path / "scratch/some_user/slurm_jobs/1234567").mkdir(parents=True)
    monkeypatch.setenv("TMPDIR", str(scratch))
    on(
        "tutorial.py",
        """
        import random, numpy, torch, simulators
        random.seed(42), numpy.random.seed(42), torch.manual_seed(42)
        class Dice(simulators.Dice):
            def begin(self):
                simulators.Chatty.begin(self)
                print("from Python")
        """,
    )
    train("tutorial:Dice", {"actors.count": 2, "stop.env_steps": 600}, serial=False, log="d{pid}")
    firsts = [path.read_text().split()[:3] for path in Path().glob("d[0-9]*")]
    assert len(firsts) == 4  # the trainer's trial, two actors and the evaluator
    assert len({draw for draws in firsts for draw in draws}) == 12
    lines = set(Path("run/output.log").read_text().splitlines())
    roles, texts = ("actor 0", "actor 1", "evaluator"), ("from Python", "from compiled code")
    assert lines == {f"[{role}] {text}" for role in roles for text in texts}


@pytest.mark.slow
@pytest.mark.parametrize("own_process", [False, True])
def test_a_serial_run_shows_what_is_printed_and_keeps_it(own_process, capsys):
    train("Chatty", {"env.own_process": own_process, "actors.envs_per_actor": 1})
    assert "stepped" in capsys.readouterr().out
    lines = Path("run/output.log").read_text().splitlines()
    assert {"[serial] simulator ready", "[serial] stepped ", "[serial] a warning"} <= set(lines)


def test_the_log_keeps_its_beginning_and_its_end_within_a_megabyte_across_resumes():
    for life in range(2):
        with closing(env_output.OutputLog(RunFolder("run"))) as log:
            for number in range(3000):
                log.add("actor 0", f"{life} {number} {'x' * 1000}")
    kept = Path("run/output.log").read_bytes()
    assert len(kept) == 1_000_000
    assert kept.startswith(b"[actor 0] 0 0 x")
    assert kept.splitlines()[-1].startswith(b"[actor 0] 1 2999 x")
    spool = Spool()
    spool.file.write(b"first" + b"x" * 10**6 + b"last")
    taken = spool.take()
    assert (taken[:5], taken[-4:], len(taken) < 20_000, spool.take()) == ("first", "last", True, "")


@pytest.mark.slow
@pytest.mark.usefixtures("forked_workers")
def test_slow_resets_overlap_on_ray_and_only_a_call_that_is_stuck_counts_as_stuck():
    """Four resets in a row would outlast the patience."""
    settings = {"actors.envs_per_actor": 4, "supervision.stuck_seconds": 3, "eval.episodes": 0}
    settings |= {"stop.env_steps": 200}
    status = train("SlowReset", settings, serial=False, seconds=0.8, log="log", limit=25)
    assert (status.state, status.train_score, status.restarts) == ("finished", 25, {})
    began, ended = np.loadtxt("log")[-4:].T
    assert began.max() < ended.min()


@pytest.mark.slow
def test_an_instance_that_resets_holds_no_other_up_and_is_named_once_it_is_stuck(monkeypatch):
    monkeypatch.setattr(isolation, "_CLOSING_SECONDS", 0.1)
    on(
        "uneven.py",
        """
        import os, time, numpy, worlds
        class Uneven(worlds.World):
            "The first to be made takes an hour to reset. It shows 100 more than the other."
            def __init__(self):
                super().__init__()
                self.first, self.episodes = os.open("order", os.O_APPEND | os.O_WRONLY), 0
                os.write(self.first, b"x")
                self.first = os.lseek(self.first, 0, os.SEEK_CUR) == 1
            def begin(self):
                self.episodes += 1
                time.sleep(3600 * (self.first and self.episodes > 1))
            def observe(self):
                return numpy.array([100 * self.first + self.steps], numpy.float32)
        """,
    )
    Path("order").write_text("x")
    settings = {"env.id": "uneven:Uneven", "env.own_process": True, "network.hidden": []}
    config = load_config(QUICK, settings | {"network.standardise_observations": False})
    spec = probe(config.env.model_copy(update={"own_process": False}), 4).spec
    Path("order").write_text("")
    sent = []
    with closing(Actor(config, spec, 0, stuck_seconds=2)) as actor:
        actor.load(linear_weights(config, spec))
        with pytest.raises(SimulatorError, match="stuck in reset"):  # noqa: PT012
            while True:
                sent += filter(None, [actor.step()])
    steps = [(each.stack.item(), each.next_stack.item()) for each in unpack(sent, config, spec)]
    assert [pair for pair in steps if pair[0] >= 100] == [(100 + i, 101 + i) for i in range(5)]
    others = [pair for pair in steps if pair[0] < 100]
    assert len(others) > 100
    assert others == [(i % 5, i % 5 + 1) for i in range(len(others))]


def test_many_slow_calls_in_one_process_are_not_one_stuck_call():
    settings = {"env.own_process": False, "actors.envs_per_actor": 3, "env.kwargs.seconds": 0.11}
    config = load_config(QUICK, settings | {"env.id": "simulators:SlowReset", "network.hidden": []})
    found = check_env(config)
    with closing(Actor(config, found.spec, 0)) as actor:
        actor.load(linear_weights(config, found.spec))
        players = actor._rollout._envs._players
        for _ in range(5):
            actor.step()
        reset_so_far = []
        for _ in range(3):
            actor.step()
            reset_so_far.append(sum(player.env.steps == 0 for player in players))
    assert reset_so_far == [1, 2, 3]


def test_a_process_of_its_own_ends_in_good_order():
    make_env(EnvConfig(id="simulators:Diarist", own_process=True)).close()
    assert Path("diary").read_text() == "dear diary"


@pytest.mark.slow
def test_a_serial_run_keeps_what_the_script_has_set_in_a_slow_environment():
    gym.register("Scripted-v0", lambda: simulators.SlowReset(0.11))
    found = [probe(EnvConfig(id="Scripted-v0"), 2, serial) for serial in (True, False)]
    assert [each.spec.habits.own_process for each in found] == [False, True]


def test_a_simulator_that_dies_is_named_with_its_last_words(capsys):
    with make_env(EnvConfig(id="simulators:Crashing", own_process=True)) as env:
        env.reset()
        Path("crash").touch()
        with pytest.raises(SimulatorError, match="died in step"):
            env.step(0)
    assert "out of licences" in capsys.readouterr().out
