"""Several runs on one cluster."""

import json
from contextlib import ExitStack

import pytest
import ray
from ray._private.ray_constants import AUTOSCALER_RESOURCE_REQUEST_CHANNEL
from ray.experimental.internal_kv import _internal_kv_get

import qfleet
from qfleet.config_source import load_config
from qfleet.on_ray import autoscaler, fleet
from qfleet.on_ray.autoscaler import Bundle
from qfleet.on_ray.ledger import EXPIRY_SECONDS, Book, Claim
from qfleet.on_ray.nodes import Node, live_nodes
from qfleet.on_ray.placement import place
from running import ENDLESS, Trainer, cluster
from servers import wait_for

CPU, GB = Bundle({"CPU": 1}, {}), 10**9
STORE = {"object_store_memory": 100_000_000}
SLEEPY = ["vector", *ENDLESS, "env.id=worlds:Constant-v0", "replay.samples_per_insert=1"]


@pytest.fixture
def joined():
    """A head without CPUs, which this process has joined."""
    with cluster({"num_cpus": 0} | STORE) as nodes:
        ray.init(address=nodes.address, log_to_driver=False)
        yield nodes
        ray.shutdown()


def requested_cpus():
    constraints = autoscaler._status().cluster_resource_state.cluster_resource_constraints
    requests = [each for constraint in constraints for each in constraint.resource_requests]
    legacy = json.loads(_internal_kv_get(AUTOSCALER_RESOURCE_REQUEST_CHANNEL) or "[]")
    return sum(each.count for each in requests) + len(legacy)


def reserved(resource):
    return sum(
        node.resources.get(resource, 0) - node.free.get(resource, 0) for node in live_nodes()
    )


@pytest.mark.timeout(600)
def test_four_runs_finish_on_a_cluster_with_room_for_two_though_one_is_killed(joined):
    for _ in range(2):
        joined.add_node(num_cpus=1, **STORE)
    arguments = [*SLEEPY, "checkpoint.every_seconds=1", "--address", joined.address]
    with ExitStack() as stack:

        def start(name, steps=None):
            limit = [f"stop.env_steps={steps}"] if steps else []
            return stack.enter_context(Trainer(name, *arguments, *limit))

        first, second = start("first"), start("second")
        for trainer in (first, second):
            saved = trainer.until(lambda s: s.updates and s.checkpoint_age_seconds is not None)
        held = reserved("memory")
        assert held > 2 * saved.replay_budget_bytes + GB

        late = [start("third", 2000), start("fourth", 2000)]
        for trainer in late:
            status = trainer.until(lambda status: status.missing)
            assert (status.state, status.processes) == ("starting", ())
            assert "No node has 1 CPU" in status.missing
        assert (reserved("memory"), requested_cpus()) == (held, 4)

        saved = first.until(lambda s: s.checkpoint_age_seconds < s.train_seconds - 1)
        first.process.kill()
        assert [trainer.exit_code() for trainer in late] == [0, 0]
        again = start("first", saved.env_steps + 2000)
        assert again.exit_code() == 0, again.output
        wait_for(lambda: requested_cpus() == 1, 2 * EXPIRY_SECONDS)

        whole = second.until(lambda status: status.state == "running")
        assert (whole.restarts, whole.actors) == ({}, 1)
        second.process.terminate()
        assert second.exit_code() == 143
        assert start("second", 1).exit_code() == 0
    statuses = [qfleet.read_status(name) for name in ("first", "second", "third", "fourth")]
    assert [status.state for status in statuses] == ["finished"] * 4
    assert statuses[0].restored_updates
    wait_for(lambda: (reserved("memory"), requested_cpus()) == (0, 0))


def test_evaluations_go_on_when_the_cores_come_after_the_run(joined, monkeypatch):
    monkeypatch.setattr(fleet.RayFleet, "free_evaluation", 0)
    waits = []

    def watch(status):
        if status.missing and not waits:
            waits.append(status)
            joined.add_node(num_cpus=1, **STORE)
        return status.evaluations >= 5

    keys = [*SLEEPY[1:], "eval.every_env_steps=100", "stop.seconds=60"]
    status = qfleet.train("vector", keys, callback=watch, progress=False)
    assert (status.state, waits[0].processes) == ("stopped", ())


def test_requests_add_up_and_a_silent_runs_share_is_withdrawn():
    book = Book()
    book.enter("a", Claim([CPU] * 2, "placed"), now=0)
    book.enter("b", Claim([CPU] * 3, "waiting"), now=10)
    assert len(book.request(refused=False)) == 5
    book.expire(EXPIRY_SECONDS + 1)
    assert len(book.request(refused=False)) == 3


def test_past_the_autoscalers_limits_only_the_first_waiting_run_asks():
    book = Book()
    for run, count, stage in (("a", 1, "placed"), ("b", 2, "waiting"), ("c", 4, "waiting")):
        book.enter(run, Claim([CPU] * count, stage), now=0)
    assert [len(book.request(refused)) for refused in (False, True, False)] == [7, 3, 3]
    book.enter("a", None, now=0)
    assert len(book.request(refused=False)) == 6


def test_one_run_launches_at_a_time_and_the_oldest_is_next():
    book, turns = Book(), []
    steps = "a waiting, b waiting, c launching, b launching, a launching, c placed, a waiting"
    for run, stage in map(str.split, steps.split(", ")):
        book.enter(run, Claim([], stage), now=0)
        turns.append(book.turn)
    assert turns == [None, None, "c", "c", "c", "a", "b"]


@pytest.mark.parametrize(
    ("taken", "outcome"),
    [
        ({}, "first"),
        ({"first": {"GPU": 1}}, "second"),
        ({"first": {"GPU": 1}, "second": {"memory": 4 * GB}}, "1 GPU and 5.0 GB of memory free"),
        (
            {"first": {"CPU": 1}, "second": {"CPU": 1}},
            "1 CPU and 1.0 GB of memory free for an actor",
        ),
    ],
)
def test_a_run_settles_only_where_its_gpu_memory_and_first_actor_all_fit(taken, outcome):
    whole = {"CPU": 1, "GPU": 1, "memory": 8 * GB}
    nodes = [Node(name, whole, whole).without(taken.get(name, {})) for name in ("first", "second")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(autoscaler, "present", bool)
        placement = place(load_config("cartpole", ["replay.shards=2"]), nodes)
    placement = placement.reserving({"learner": GB, "replay": 2 * GB, "evaluator": GB, "actor": GB})
    found = placement.settled(nodes, ["evaluator", "actor"])
    assert outcome in (found if isinstance(found, str) else found.home.id)
