from unittest import mock

import pytest

import qfleet
from acting import set_up
from qfleet.capacity import machine
from qfleet.capacity.footprint import Sizes
from qfleet.capacity.plan import Plan
from qfleet.fleets.on_ray import capacity
from qfleet.fleets.on_ray.nodes import Node
from qfleet.fleets.on_ray.placement import Placement
from qfleet.fleets.serial import SerialFleet
from qfleet.runs.folder import RunFolder
from qfleet.runs.status import Status, balanced_count
from qfleet.settings.sources import load_config
from qfleet.training.scaling import AutoScaler, most_actors
from qfleet_core.records import Evaluation
from qfleet_core.seeds import Stream
from qfleet_core.sizing import GB


@pytest.mark.parametrize(
    ("actors", "actors_busy", "learner_busy", "wanted"),
    [
        (8, 1.0, 0.1, 16),  # starving, so it doubles and no more
        (8, 1.0, 0.6, 12),  # 8 × 0.85 / 0.6 = 11.3
        (8, 1.0, 0.85, 8),
        (8, 0.8, 1.0, 8),
        (8, 0.25, 1.0, 3),  # two actors' work, and room to spare
        (8, 0.0, 1.0, 1),
        (8, 0.2, 0.2, 8),  # both wait for something else, which no count would mend
    ],
)
def test_the_balanced_count_feeds_the_learner_without_idle_actors(
    actors, actors_busy, learner_busy, wanted
):
    assert balanced_count(actors, actors_busy, learner_busy) == wanted


@pytest.mark.slow
def test_sixteen_actors_keep_the_same_samples_per_insert_as_two():
    for actors in (2, 16):
        settings = {"actors.count": actors, "actors.envs_per_actor": 2, "eval.episodes": 1}
        settings |= {"stop.env_steps": 1400, "stop.score": None, "replay.samples_per_insert": 3.2}
        status = qfleet.train("worlds:Constant-v0", settings, serial=True, progress=False)
        assert (status.env_steps, status.samples) == (1400, 3.2 * 400)


def test_the_best_policy_is_the_very_one_evaluated_and_a_tie_goes_to_the_newest(monkeypatch):
    scores, evaluated = iter([1, 7, 3, 7, 2, 2, 2]), []

    def evaluate(fleet, task):
        evaluated.append(task.weights)
        score = 5 if task.episodes[0] == Stream.FINAL_EVALUATION else next(scores)
        fleet._evaluating = iter([Evaluation(task.weights.version, [score], 0, 1, 0)])

    monkeypatch.setattr(SerialFleet, "evaluate", evaluate)
    settings = {"stop.env_steps": 3000, "eval.every_env_steps": 500}
    status = qfleet.train("cartpole", settings, out="run", serial=True, progress=False)
    best = RunFolder("run").policy("best")
    assert (status.eval_score, status.last_eval_score, best.info.score) == (7, 2, 7)
    assert best.weights.version == evaluated[3].version != evaluated[1].version
    for name, tensor in evaluated[3].tensors().items():
        assert (best.weights.tensors()[name] == tensor).all()
    assert evaluated[-2].version == status.updates
    assert (evaluated[-1].version, status.fresh_score) == (best.weights.version, 5)


@pytest.mark.slow
def test_frames_that_stop_compressing_stay_within_the_budget_and_that_is_said():
    settings = {"replay.capacity": 3000, "replay.memory_gb": 3e-4, "stop.env_steps": 3000}
    settings |= {"env.id": "watched_worlds:Static-v0", "replay.samples_per_insert": 1}
    status = qfleet.train("vector", settings, out="run", serial=True, progress=False)
    assert 250_000 < status.replay_bytes <= 300_000
    assert status.replay_size + status.evicted_for_memory == 3000 > status.replay_size
    assert any("memory budget" in notice for notice in status.notices)


def test_an_endless_episode_is_capped_and_labelled():
    settings = {"stop.env_steps": 100, "eval": {"episodes": 3, "max_episode_steps": 40}}
    status = qfleet.train("worlds:Endless-v0", settings, serial=True, progress=False)
    assert (status.eval_score, status.last_eval_capped) == (40, 3)


def test_auto_waits_for_fresh_readings_after_each_change():
    scaler, actors = AutoScaler(load_config("cartpole", ["actors.count=auto"])), 16
    for second in range(12, 20):
        fields = {"actors": actors, "actors_wanted": actors, "train_seconds": second, "updates": 1}
        status = Status(run="", env_id="", actors_busy=0.5, learner_busy=1, **fields)
        actors = scaler.wanted(status, cores=64)
    assert actors == 10


@pytest.mark.parametrize("preset", ["atari", "apex", "dqn", "pong"])
@pytest.mark.parametrize(("needed", "cores"), [(6, 16), (30, 64), (117, 192), (117, 16)])
def test_an_atari_preset_fills_a_gpu_within_a_minute(preset, needed, cores):
    """An actor makes 2,000 steps a second, and takes ten seconds to start."""
    config = load_config(preset)
    scaler, actors, wanted, asked_at = AutoScaler(config), 1, 1, 0
    for second in range(60):
        actors = wanted if second >= asked_at + 10 else actors
        fields = {"actors": actors, "actors_wanted": wanted, "train_seconds": second}
        fields |= {"learner_busy": min(1, actors / needed), "actors_busy": min(1, needed / actors)}
        warm = 2000 * second > config.warmup_transitions
        status = Status(run="", env_id="", device="cuda", updates=int(warm), **fields)
        if (new := scaler.wanted(status, cores)) != wanted:
            wanted, asked_at = new, second
    assert min(needed, cores - 1) <= actors <= min(1.2 * needed + 1, cores - 1)


@pytest.mark.parametrize(("overflow", "wanted"), [(False, 11), (True, 26)])
def test_auto_counts_only_the_cores_that_its_actors_could_have(overflow, wanted):
    """Of the worker's 16, this run has three, and another run five."""
    head = Node("head", {"CPU": 16, "GPU": 1}, {"CPU": 16})
    nodes = [head, Node("worker", {"CPU": 16}, {"CPU": 8})]
    placement = Placement(False, head, 1, 0, 1, gpu_nodes=("head",), overflow=overflow)
    assert most_actors(load_config("apex"), placement.cores_in_reach(nodes, 3)) == wanted


def test_actors_never_take_the_memory_that_the_replay_has_yet_to_fill(monkeypatch):
    config, spec = set_up("worlds:Counter-v0", {"replay.capacity": 16_000_000})
    plan = Plan(config, spec, 20 * GB, cores=64, sizes=Sizes(chunk_bytes=16_000))
    monkeypatch.setattr(machine, "free_memory_bytes", lambda: 24 * GB)
    monkeypatch.setattr(capacity, "live_nodes", list)
    placement = mock.Mock(private=True, shortfall=lambda *_: None)
    room = capacity.Capacity(plan, mock.Mock(reserving=lambda _: placement), None, print)
    room.check(4)
    assert 30 * plan.role_bytes["actor"] < 0.8 * 24 * GB
    with pytest.raises(qfleet.BadInputError, match="free beside a full replay"):
        room.check(30)
