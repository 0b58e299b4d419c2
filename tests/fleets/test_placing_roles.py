"""Where Ray puts each role, on nodes with declared GPUs, and which role a run waits for."""

import time
from pathlib import Path

import pytest
import ray
import torch

import qfleet
from qfleet.fleets.on_ray.nodes import Node, live_nodes
from qfleet.fleets.on_ray.placement import HOME, place
from qfleet.settings.sources import load_config
from qfleet.training import counters
from running import ENDLESS, cluster

STORE = {"object_store_memory": 100_000_000}


def slow_the_role_named_in(file):
    """A hook for Ray's workers. It slows work inside each role's own clock."""

    def hook():
        import importlib.abc
        import importlib.machinery
        import sys

        targets = {
            "qfleet_actors.rollout": ("actors", "Rollout", "stepping", 0.03),
            "qfleet_learner.update": ("learner", "UpdateStep", "__call__", 0.2),
            "qfleet_replay.store": ("replay", "Store", "append", 0.3),
        }

        def slow(module):
            role, owner, name, seconds = targets[module.__name__]
            work = getattr(getattr(module, owner), name)

            def slowed(*arguments):
                time.sleep(seconds * (file.read_text() == role))
                return work(*arguments)

            setattr(getattr(module, owner), name, slowed)

        # On import, so that only the workers that need torch load it.
        class Loader(importlib.machinery.SourceFileLoader):
            def exec_module(self, module):
                super().exec_module(module)
                slow(module)

        class Finder(importlib.abc.MetaPathFinder):
            def find_spec(self, name, path, target=None):
                if name not in targets:
                    return None
                spec = importlib.machinery.PathFinder.find_spec(name, path)
                spec.loader = Loader(name, spec.origin)
                return spec

        sys.meta_path.insert(0, Finder())

    return hook


@pytest.fixture(scope="module")
def slowed(tmp_path_factory):
    """A head without CPUs, a GPU node of eight and a CPU node of two. Gives the role's file."""
    file = tmp_path_factory.mktemp("slow") / "role"
    file.write_text("")
    nodes = [{"num_cpus": 0}, {"num_cpus": 8, "num_gpus": 1}, {"num_cpus": 2}]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_prestart_worker_first_driver", "0")
        patch.setenv("RAY_enable_worker_prestart", "0")
        ray.cloudpickle.register_pickle_by_value(__import__(__name__))
        with cluster(*(node | STORE for node in nodes)) as started:
            hook = {"worker_process_setup_hook": slow_the_role_named_in(file)}
            ray.init(address=started.address, runtime_env=hook, log_to_driver=False)
            yield file
            ray.shutdown()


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
    keys.append("learner.device=cpu")
    qfleet.train("cartpole", keys, out=Path("run"), callback=watch, progress=False)
    assert {role: status.bottleneck for role, status in seen.items()} == {r: r for r in cures}
    for role, cure in cures.items():
        assert cure in seen[role].advice


@pytest.mark.skipif(torch.cuda.is_available(), reason="the declared GPU must be a sham")
def test_a_learner_whose_gpu_torch_cannot_use_ends_the_run_with_the_fix(slowed):
    with pytest.raises(qfleet.TrainingError, match=r"has a GPU, but torch .* learner.device=cpu"):
        qfleet.train("cartpole", out="run", progress=False)
    assert qfleet.read_status("run").restarts == {}


def test_actors_fill_the_cpu_nodes_before_the_gpu_node(slowed):
    roles = ["learner", "replay", "replay", "evaluator", "actor", "actor", "actor"]
    assert landings(load_config("cartpole"), roles) == ["GPU"] * 4 + ["CPU", "CPU", "GPU"]


def test_the_btr_presets_actors_fit_beside_the_learner_on_one_gpu(slowed):
    config = load_config("btr", ["env.id=ALE/Pong-v5"])
    assert landings(config, ["learner", "evaluator", "actor", "actor"]) == ["GPU"] * 4
    placement = place(config, live_nodes())
    assert placement.shortfall(2, live_nodes()) is None
    assert "has 8 beside its GPUs, so 4 are missing" in placement.shortfall(3, live_nodes())


def test_an_actor_wider_than_every_node_is_refused(slowed):
    with pytest.raises(qfleet.BadInputError, match=r"never fit.*actors.threads=9.*largest has 8"):
        place(load_config("cartpole", ["actors.threads=9"]), live_nodes())


def test_without_a_gpu_the_marked_node_is_home(slowed):
    nodes = [Node("worker", {"CPU": 4}, {}), Node("head", {HOME: 1}, {})]
    assert place(load_config("cartpole"), nodes).home.id == "head"
