"""Runs inside one Ray session, steered from their callbacks."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest

import forking
import qfleet
from odd_learners import Dictator, SlowLearner
from qfleet.fleets.on_ray import fleet, roster, stalls
from qfleet.fleets.on_ray.session import private_ray
from qfleet.runs.boards import open_board
from qfleet.runs.checkpoints import Checkpoints
from qfleet.runs.folder import Command, RunFolder
from qfleet_core import archive
from running import pids

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("frequent_statuses")]

BASE = {
    "actors.envs_per_actor": 4,
    "actors.chunk_steps": 8,
    "network.hidden": [32],
    "replay": {"warmup_transitions": 200, "samples_per_insert": 8},
    "learner": {"gamma": 0.9, "batch_size": 64, "learning_rate": 5e-3, "target_period_updates": 10},
    "eval.episodes": 0,
    "stop.seconds": 200,
}


@pytest.fixture(scope="module", autouse=True)
def _ray(fork_server):
    with forking.workers_from(fork_server), private_ray(2, 200_000_000):
        yield


def train(env_id, settings=None, script=None, **kwargs):
    """`script` is a generator that is sent each status. The run stops when it ends."""
    if script:
        script = script()
        next(script)

    def callback(status):
        try:
            script.send(status)
        except StopIteration:
            return True
        return False

    config = BASE | {"env": {"id": env_id, "kwargs": kwargs}}
    status = qfleet.train(config, settings or {}, out="run", callback=script and callback)
    assert "stop.seconds" not in status.reason
    return status


def until(condition):
    while not condition(status := (yield)):
        pass
    return status


def scale(actors):
    open_board("run").send(Command(actors=actors, epoch=1))


def test_q_values_match_exact_ones_with_two_actors_and_two_shards():
    settings = {"actors.count": 2, "replay.shards": 2, "replay.prioritised": True}
    settings |= {"exploration.epsilon": 1, "stop.env_steps": 8000}
    settings["learner.learning_rate"] = {"start": 5e-3, "end": 1e-4, "env_steps": 8000}
    status = train("worlds:Chain-v0", settings)
    policy = qfleet.load_policy("run", "latest")
    exact = [[0.5, 0.729], [0.5, 0.81], [0.5, 0.9], [0.5, 1.0]]
    np.testing.assert_allclose([policy.q_values(cell) for cell in range(4)], exact, atol=0.02)
    assert (status.env_steps, status.samples) == (8000, 8 * (8000 - 200))


def test_samples_per_insert_hold_throughout_when_actors_far_outpace_the_learner(monkeypatch):
    monkeypatch.setattr(fleet, "LearnerShell", SlowLearner)
    status = train("worlds:Constant-v0", {"actors.count": 4, "stop.env_steps": 3000})
    assert status.samples == 8 * (3000 - 200)
    rows = [row for row in RunFolder("run").history() if 0 < row["samples"] < status.samples]
    owed = [8 * (row["env_steps"] - 200) - row["samples"] for row in rows]
    assert len(owed) > 3
    # The slack, a packet, two draws in the learner's hands, and the age of its report.
    assert max(owed) < 512 + 256 + 2 * 512 + 5 * 512


def test_published_weights_reach_every_actor_even_if_their_version_is_older(monkeypatch, tmp_path):
    order, logs = tmp_path / "order", tmp_path / "logs"
    order.write_text("2")
    logs.mkdir()
    monkeypatch.setattr(fleet, "LearnerShell", type("Shell", (Dictator,), {"order": str(order)}))

    def all_play(action, status):
        files = [logs / str(pid) for pid in pids(status, "actor")]
        tails = [file.read_text()[-100:] for file in files if file.exists()]
        return tails == [action * 100] * 3

    def script():
        yield from until(lambda status: all_play("2", status))
        order.with_name("next").write_text("1")
        order.with_name("next").replace(order)
        yield from until(lambda status: all_play("1", status))

    settings = {"actors.count": 3, "exploration.epsilon": 0}
    assert (
        train("watched_worlds:Tattling-v0", settings, script, folder=str(logs)).state == "stopped"
    )


def test_the_ladder_follows_auto_up_and_down_and_then_a_scaling_that_outlasts_a_resume(
    monkeypatch, tmp_path
):
    """`auto` adds actors while the learner starves, and removes them when they are idle."""
    monkeypatch.setattr("qfleet.training.scaling.SETTLE_SECONDS", 2.5)
    monkeypatch.setattr("qfleet.training.counters._WINDOW_SECONDS", 2)
    slow = tmp_path / "slow"
    slow.touch()

    def ladder_of(envs):
        mean = np.mean([0.4 ** (1 + 7 * i / (envs - 1)) for i in range(envs)])
        return lambda s: s.actors == envs // 4 and s.exploration == pytest.approx(mean)

    def script():
        yield from until(ladder_of(12))
        slow.unlink()
        yield from until(ladder_of(4))
        scale(3)
        yield from until(ladder_of(12))
        scale(2)
        yield from until(ladder_of(8))

    def resumed():
        status = yield from until(lambda status: status.state == "running")
        assert status.actors_wanted == 2
        yield from until(ladder_of(8))

    settings = {"actors": {"count": "auto", "max_count": 3}, "exploration.kind": "ladder"}
    settings |= {"replay.samples_per_insert": 64, "learner.batch_size": 32}
    first = train("watched_worlds:Dragging-v0", settings, script, trigger=str(slow))
    assert max(row["actors_wanted"] for row in RunFolder("run").history()) == 3
    second = train("watched_worlds:Dragging-v0", settings, resumed, trigger=str(slow))
    assert (second.restored_updates, second.restarts) == (first.updates, {})


def test_a_stuck_actor_is_replaced(tmp_path, monkeypatch):
    for module in (roster, stalls):  # start-up and the other roles keep their time
        monkeypatch.setattr(module, "PATIENCE", 100)

    def script():
        before = yield from until(lambda status: status.updates)
        (tmp_path / "jam").touch()
        after = yield from until(lambda s: pids(s, "actor") not in ([], pids(before, "actor")))
        yield from until(lambda status: status.updates > after.updates + 20)

    settings = {"supervision.stuck_seconds": 3}
    status = train("watched_worlds:Jamming-v0", settings, script, trigger=str(tmp_path / "jam"))
    assert any("Actor 0 was stuck" in notice for notice in status.notices)


def test_roles_that_die_before_any_checkpoint_start_afresh_and_say_so():
    def script():
        before = yield from until(lambda status: status.updates)
        for role in ("learner", "replay"):
            os.kill(pids(before, role)[0], signal.SIGKILL)
        after = yield from until(lambda s: len(s.restarts) == 2 and not s.recovering)
        assert after.env_steps >= before.env_steps
        yield from until(lambda status: status.updates > after.updates + 20)

    status = train("worlds:Sleeping-v0", {"checkpoint.every_seconds": 1000}, script, seconds=0.001)
    assert status.restored_updates is None
    assert sum("no checkpoint yet" in notice for notice in status.notices) == 2


def test_a_bug_in_the_environment_ends_the_run_with_its_traceback_and_keeps_the_work():
    with pytest.raises(qfleet.TrainingError, match=r"(?s)failed 2 times.*worlds\.py.*has a bug"):
        train("worlds:Raising-v0", {"supervision.max_tries": 2}, after=150)
    status = qfleet.read_status("run")
    assert (status.state, status.restarts) == ("failed", {"actor": 1})
    assert qfleet.load_policy("run").updates == status.updates > 0


def test_a_simulator_that_crashes_before_its_first_packet_ends_the_run():
    settings = {"supervision.max_tries": 2, "actors": {"envs_per_actor": 1, "chunk_steps": 64}}
    with pytest.raises(qfleet.TrainingError, match="actor failed 2 times"):
        train("watched_worlds:Crashing-v0", settings, spared=os.getpid())


def test_every_checkpoint_counts_exactly_the_steps_in_its_replay():
    settings = {"checkpoint": {"every_seconds": 0.2, "keep": 100}, "stop.env_steps": 15_000}
    train("worlds:Constant-v0", settings | {"replay.samples_per_insert": 2})
    manifests = [archive.unpack(p.read_bytes(), "")[0] for p in Path("run").glob("*/*.manifest.*")]
    assert len({manifest["progress"]["env_steps"] for manifest in manifests}) > 1
    for manifest in manifests:
        stored = max(manifest["shards"][0]["segments"].values(), default=0)
        assert stored == manifest["progress"]["env_steps"]


def test_a_nan_reward_ends_the_run_at_once_and_names_the_environment():
    with pytest.raises(
        qfleet.TrainingError, match="NanReward-v0 returned a NaN or infinite reward"
    ):
        train("worlds:NanReward-v0", {"actors.count": 3}, after=150)
    assert qfleet.read_status("run").restarts == {}
    assert list(Path("run/checkpoints").glob("*manifest*"))


def test_a_run_that_is_stopped_while_its_replay_is_down_still_saves_and_evaluates():
    def script():
        status = yield from until(lambda status: status.updates)
        os.kill(pids(status, "replay")[0], signal.SIGKILL)

    status = train(
        "worlds:Constant-v0", {"eval": {"episodes": 2, "every_env_steps": 10**9}}, script
    )
    assert (status.state, status.evaluations) == ("stopped", 1)
    assert Checkpoints(RunFolder("run"), 9, 3, print).open().updates == status.updates > 0


def test_a_learner_that_keeps_dying_before_any_checkpoint_ends_the_run():
    def script():
        killed = []
        while True:
            status = yield from until(
                lambda s: s.updates and pids(s, "learner") not in ([], killed)
            )
            os.kill((killed := pids(status, "learner"))[0], signal.SIGKILL)

    settings = {"supervision.max_tries": 2, "checkpoint.every_seconds": 1000}
    with pytest.raises(qfleet.TrainingError, match="learner failed 2 times"):
        train("worlds:Constant-v0", settings, script)


def test_lent_objects_do_not_pile_up_in_their_owner():
    import ray

    from qfleet.ray_internals import Lender

    @ray.remote(num_cpus=0)
    class Owner:
        lender = Lender(returned_within=10)

        def lend(self):
            return [self.lender.lend(ray.put(b"weights"))]

        def entries(self):
            return ray._private.worker.global_worker.core_worker.get_memory_store_size()

    owner = Owner.remote()
    for _ in range(200):
        assert ray.get(ray.get(owner.lend.remote())[0]) == b"weights"
    assert ray.get(owner.entries.remote()) < 50
