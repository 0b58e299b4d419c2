"""Container limits, and the memory check at launch."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import qfleet
from acting import set_up
from qfleet.capacity import machine
from qfleet.capacity.footprint import Footprint, Sizes
from qfleet.capacity.plan import check_env, plan_cluster, plan_local
from qfleet.settings.sources import load_config
from qfleet_core import network_size
from qfleet_core.config_sections import NetworkConfig
from qfleet_core.networks import QNetwork
from qfleet_core.weights import get_weights


def planned(config, serial=True):
    return plan_local(config, check_env(config), serial)


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """Stands in for the kernel's files, on a machine of 64 cores."""
    monkeypatch.setattr(machine, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)

    def write(files):
        for name, text in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(f"{text}\n")

    return write


V2 = {
    "own": "0::/pod/box",
    "pod/box/cpu.max": "max 100000",
    "pod/box/memory.max": 9000,
    "pod/cpu.max": "250000 100000",
    "pod/memory.max": 10_000,
    "pod/memory.stat": "anon 3000\nfile 6000\nshmem 500",
    "memory.max": "max",
    "other/memory.max": 1,
}
V1 = {
    "own": "5:memory:/docker/hidden\n4:cpu,cpuacct:/docker/hidden\n3:cpuset:/",
    "cpu,cpuacct/cpu.cfs_quota_us": 150_000,
    "cpu,cpuacct/cpu.cfs_period_us": 50_000,
    "cpu,cpuacct/docker/cpu.cfs_quota_us": -1,
    "cpu,cpuacct/docker/cpu.cfs_period_us": 100_000,
    "memory/memory.limit_in_bytes": 10_000,
    "memory/memory.stat": "rss 1\ntotal_cache 6000\ntotal_rss 3000\ntotal_shmem 500",
}


@pytest.mark.parametrize("files", [V1, V2], ids=["v1", "v2"])
def test_the_tightest_cgroup_decides_and_memory_in_use_is_not_free(cgroups, files):
    cgroups(files)
    assert (machine.cores(), machine.free_memory_bytes()) == (3, 6500)


def test_without_cgroups_the_whole_machine_counts(cgroups):
    assert machine.cores() == 64
    assert machine.free_memory_bytes() > 10**8


def test_a_replay_that_fits_the_machine_but_not_its_container_is_refused(cgroups):
    config = load_config("cartpole", {"replay.capacity": 2e6, "learner.cache_gb": 0})
    planned(config)
    cgroups({"own": "0::/", "memory.max": 300_000_000})
    with pytest.raises(qfleet.BadInputError, match=r"replay\.capacity=2000000 needs about"):
        planned(config)
    with pytest.raises(qfleet.BadInputError, match=r"Lower actors\.count"):
        planned(config, serial=False)


def suggestion(given):
    with pytest.raises(qfleet.BadInputError) as caught:
        planned(load_config("vector", given))
    return re.search(r"Set (.*), or", str(caught.value))[1].split()


SMALL = ["env.id=CartPole-v1", "actors.envs_per_actor=2", "replay.capacity=1e9"]


@pytest.mark.parametrize("memory_gb", [2e-5, 1e-4, 0.01, 0.3])
@pytest.mark.parametrize("prioritised", ["false", "true"])
def test_the_suggested_capacity_is_accepted_and_is_not_far_too_small(memory_gb, prioritised):
    given = [*SMALL, f"replay.memory_gb={memory_gb}", f"replay.prioritised={prioritised}"]
    given += suggestion(given)
    plan = planned(load_config("vector", given))
    assert suggestion([*given, f"replay.capacity={2 * plan.config.replay.capacity}"])


def test_a_replay_of_the_suggested_capacity_fills_up_within_its_budget():
    given = [*SMALL, "replay.memory_gb=2e-4", "replay.samples_per_insert=0.1", "eval.episodes=1"]
    given += suggestion(given)
    status = qfleet.train("vector", [*given, "stop.env_steps=5000"], serial=True, progress=False)
    assert status.replay_bytes <= 200_000
    assert status.replay_size == load_config("vector", given).replay.capacity


@pytest.mark.parametrize(
    "network",
    [
        {"hidden": [30, 20], "noisy": True, "quantiles": 8},
        {"kind": "cnn", "hidden": [64], "dueling": True, "centre_images": True},
    ],
)
def test_a_network_too_large_to_build_is_measured_like_a_small_one(network, monkeypatch):
    _, spec = set_up("worlds:Drift-v0", {"env.frame_stack": 4}, side=84)
    config = NetworkConfig(**network)
    real = network_size.measure(config, spec)
    assert real.weight_bytes == get_weights(QNetwork(config, spec), 0).flat.nbytes
    assert 1 < real.sample_bytes / (4 * 4 * 84 * 84) < 3  # the input as floats, and a little more
    monkeypatch.setattr(network_size, "_QUICK_BYTES", 0)
    unbuilt = network_size.measure(config, spec)
    assert unbuilt.weight_bytes == real.weight_bytes
    assert unbuilt.sample_bytes == pytest.approx(real.sample_bytes, rel=0.1)  # layouts may differ


@pytest.mark.slow
def test_planning_for_ray_sizes_the_network_and_leaves_torch_unloaded():
    widths = ["network.hidden=[64,64]", "network.hidden=[800,800]"]
    script = (
        "import sys, qfleet.training.train\n"
        "from qfleet.capacity.plan import check_env, plan_local\n"
        "from qfleet.settings.sources import load_config\n"
        f"for width in {widths}:\n"
        "    config = load_config('cartpole', [width])\n"
        "    plan = plan_local(config, check_env(config), serial=False)\n"
        "    print(plan.sizes.network.weight_bytes)\n"
        "print('torch' in sys.modules)"
    )
    *sizes, loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    small, large = (planned(load_config("cartpole", [w])).sizes.network for w in widths)
    assert small.weight_bytes <= int(sizes[0]) <= 4_000_000  # a bound, which needs no torch at all
    assert (int(sizes[1]), loaded) == (large.weight_bytes, "False")


def test_a_cluster_run_fits_the_memory_that_it_was_planned_for():
    config = load_config("apex", ["replay.shards=2"])
    needs = plan_cluster(config, check_env(config), 8 * 10**9, 4).role_bytes
    assert 4 * 10**9 < needs["learner"] + 2 * needs["replay"] + needs["evaluator"] <= 8 * 10**9


def test_chunks_that_are_drawn_from_beyond_the_cache_are_charged_to_both_ends():
    def roles(*overrides):
        config = load_config("dqn", ["learner.cache_gb=0", *overrides])
        return Footprint(config, spec, Sizes(chunk_bytes=10**6)).roles

    spec = check_env(load_config("dqn")).spec
    few, many = roles("learner.prefetch_batches=1"), roles("learner.prefetch_batches=11")
    for role in ("learner", "replay"):
        assert many[role] - few[role] >= 10 * 32 * 10**6
