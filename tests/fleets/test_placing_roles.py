"""Where Ray puts each role, on nodes with declared GPUs, and which role a run waits for."""

import pkgutil
import sys
import time
from pathlib import Path

import pytest
import ray
import torch

import forking
import qfleet
from qfleet.fleets.on_ray import fleet
from qfleet.fleets.on_ray.nodes import Node, live_nodes
from qfleet.fleets.on_ray.placement import HOME, place
from qfleet.settings.sources import load_config
from qfleet.training import counters
from running import ENDLESS, cluster

pytestmark = pytest.mark.slow

STORE = {"object_store_memory": 100_000_000}


@pytest.fixture(scope="module", autouse=True)
def _cluster(fork_server):
    """A head without CPUs, a GPU node of eight and a CPU node of two."""
    nodes = [{"num_cpus": 0}, {"num_cpus": 8, "num_gpus": 1}, {"num_cpus": 2}]
    with forking.workers_from(fork_server), cluster(*(node | STORE for node in nodes)) as started:
        ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
        ray.init(address=started.address, log_to_driver=False)
        yield
        ray.shutdown()


def slow_down(role, file):
    """While `file` names the role, its work takes longer, inside the role's own clock."""
    path, method, seconds = {
        "actors": ("qfleet_actors.rollout:Rollout", "stepping", 0.03),
        "learner": ("qfleet_learner.update:UpdateStep", "__call__", 0.2),
        "replay": ("qfleet_replay.store:Store", "append", 0.3),
    }[role]
    owner = pkgutil.resolve_name(path)
    work = getattr(owner, method)

    def slowed(*arguments):
        time.sleep(seconds * (file.read_text() == role))
        return work(*arguments)

    setattr(owner, method, slowed)


@pytest.fixture
def slowed(monkeypatch, tmp_path):
    """The file that names the role to slow."""
    file = tmp_path / "role"
    shells = {"actors": "ActorShell", "learner": "LearnerShell", "replay": "ReplayShell"}
    for role, name in shells.items():
        shell = getattr(fleet, name)

        def begin(self, role=role, shell=shell):
            shell.__init__(self)
            slow_down(role, file)

        monkeypatch.setattr(fleet, name, type(name, (shell,), {"__init__": begin}))
    return file


class Probe:
    async def node(self):  # as the replay is, whose many call slots would otherwise be threads
        return ray.get_runtime_context().get_node_id()


def landings(config, roles):
    """The kind of node on which each role starts, while all those before it hold their places."""
    nodes = live_nodes()
    kinds = {n.id: next((k for k in ("GPU", "CPU") if k in n.resources), "head") for n in nodes}
    placement, probes, found = place(config, nodes), [], []
    for role in roles:
        probes.append(ray.remote(**placement.options(role))(Probe).remote())
        found.append(kinds[ray.get(probes[-1].node.remote(), timeout=100)])
    for probe in probes:
        ray.kill(probe)
    return found


def test_each_slowed_role_is_named_with_its_cure(slowed, monkeypatch):
    monkeypatch.setattr(counters, "_WINDOW_SECONDS", 2.0)
    cures = {
        "actors": "scale to",
        "learner": "give the learner a GPU",
        "replay": "replay.shards=2",
    }
    roles, seen = list(cures), {}
    slowed.write_text(roles[0])

    def watch(status):
        role = slowed.read_text()
        shares = {name: getattr(status, f"{name}_busy") for name in cures}
        if roles and status.updates and shares.pop(role) > 0.7 and max(shares.values()) < 0.4:
            seen[roles.pop(0)] = status
            slowed.write_text(roles[0] if roles else "")
        return not roles

    keys = [*ENDLESS, "learner.threads=1", "stop.seconds=150", "learner.prefetch_batches=2"]
    keys += ["learner.device=cpu", "eval.episodes=0"]
    qfleet.train("cartpole", keys, out=Path("run"), callback=watch, progress=False)
    assert {role: status.bottleneck for role, status in seen.items()} == {r: r for r in cures}
    for role, cure in cures.items():
        assert cure in seen[role].advice


@pytest.mark.skipif(torch.cuda.is_available(), reason="the declared GPU must be a sham")
def test_a_learner_whose_gpu_torch_cannot_use_ends_the_run_with_the_fix():
    with pytest.raises(qfleet.TrainingError, match=r"has a GPU, but torch .* learner.device=cpu"):
        qfleet.train(
            "cartpole", {"eval.episodes": 0, "stop.score": None}, out="run", progress=False
        )
    assert qfleet.read_status("run").restarts == {}


def test_actors_fill_the_cpu_nodes_before_the_gpu_node():
    roles = ["learner", "replay", "replay", "evaluator", "actor", "actor", "actor"]
    assert landings(load_config("cartpole"), roles) == ["GPU"] * 4 + ["CPU", "CPU", "GPU"]


def test_the_btr_presets_actors_fit_beside_the_learner_on_one_gpu():
    config = load_config("btr", ["env.id=ALE/Pong-v5"])
    assert landings(config, ["learner", "evaluator", "actor", "actor"]) == ["GPU"] * 4
    placement = place(config, live_nodes())
    assert placement.shortfall(2, live_nodes()) is None
    assert "has 8 beside its GPUs, so 4 are missing" in placement.shortfall(3, live_nodes())


def test_an_actor_wider_than_every_node_is_refused():
    with pytest.raises(qfleet.BadInputError, match=r"never fit.*actors.threads=9.*largest has 8"):
        place(load_config("cartpole", ["actors.threads=9"]), live_nodes())


def test_without_a_gpu_the_marked_node_is_home():
    nodes = [Node("worker", {"CPU": 4}, {}), Node("head", {HOME: 1}, {})]
    assert place(load_config("cartpole"), nodes).home.id == "head"
