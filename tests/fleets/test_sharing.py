"""Several runs on one cluster."""

import json
import os
import signal
from concurrent.futures import Future
from contextlib import ExitStack, closing
from types import SimpleNamespace
from unittest import mock

import pytest
import ray
from ray._private.ray_constants import AUTOSCALER_RESOURCE_REQUEST_CHANNEL
from ray.experimental.internal_kv import _internal_kv_get

import qfleet
from qfleet.capacity.plan import Plan
from qfleet.fleets.on_ray import autoscaler, capacity, fleet, ledger
from qfleet.fleets.on_ray.autoscaler import Bundle
from qfleet.fleets.on_ray.ledger import EXPIRY_SECONDS, Book, Claim
from qfleet.fleets.on_ray.nodes import Node, live_nodes
from qfleet.fleets.on_ray.placement import place
from qfleet.ray_internals import cluster_status
from qfleet.settings.sources import load_config
from running import SLEEPY, Trainer, cluster, pids
from servers import wait_for

CPU, GB = Bundle({"CPU": 1}, {}), 10**9
STORE = {"object_store_memory": 100_000_000}


@pytest.fixture
def joined(forked_workers):
    """A head without CPUs, which this process has joined."""
    with cluster({"num_cpus": 0} | STORE) as nodes:
        ray.init(address=nodes.address, log_to_driver=False)
        yield nodes
        ray.shutdown()


def requested_cpus():
    constraints = cluster_status().cluster_resource_state.cluster_resource_constraints
    requests = [each for constraint in constraints for each in constraint.resource_requests]
    legacy = json.loads(_internal_kv_get(AUTOSCALER_RESOURCE_REQUEST_CHANNEL) or "[]")
    return sum(each.count for each in requests) + len(legacy)


def reserved(resource):
    return sum(
        node.resources.get(resource, 0) - node.free.get(resource, 0) for node in live_nodes()
    )


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_four_runs_finish_on_a_cluster_with_room_for_two_though_one_is_killed(joined):
    for _ in range(2):
        joined.add_node(num_cpus=1, **STORE)
    arguments = ["vector", *SLEEPY, "checkpoint.every_seconds=1", "--address", joined.address]
    with ExitStack() as stack:

        def start(name, *settings):
            return stack.enter_context(Trainer(name, *arguments, *settings))

        first, second = start("first"), start("second")
        for trainer in (first, second):
            saved = trainer.until(lambda s: s.updates and s.checkpoint_age_seconds is not None)
        held = reserved("memory")
        assert held > 2 * saved.replay_budget_bytes + GB

        late = [start(name, "stop.env_steps=400") for name in ("third", "fourth")]
        for trainer in late:
            status = trainer.until(lambda status: status.missing)
            assert (status.state, status.processes) == ("starting", ())
            assert "No node has 1 CPU" in status.missing
        assert (reserved("memory"), requested_cpus()) == (held, 4)

        saved = first.until(lambda s: s.checkpoint_age_seconds < s.train_seconds - 1)
        first.process.kill()
        assert [trainer.exit_code() for trainer in late] == [0, 0]
        again = start("first", f"stop.env_steps={saved.env_steps + 1000}")
        assert again.exit_code() == 0, again.output
        wait_for(lambda: requested_cpus() == 1, 2 * EXPIRY_SECONDS)

        whole = second.until(lambda status: status.state == "running")
        assert (whole.restarts, whole.actors) == ({}, 1)
        second.process.terminate()
        assert second.exit_code() == 143
        assert start("second", "stop.seconds=0.001").exit_code() == 0
    statuses = [qfleet.read_status(name) for name in ("first", "second", "third", "fourth")]
    assert [status.state for status in statuses] == ["finished"] * 4
    assert statuses[0].restored_updates
    wait_for(lambda: (reserved("memory"), requested_cpus()) == (0, 0))


@pytest.mark.slow
@pytest.mark.usefixtures("frequent_statuses")
def test_evaluations_go_on_when_the_cores_come_after_the_run(joined, monkeypatch):
    monkeypatch.setattr(fleet.RayFleet, "free_evaluation", 0)
    waits = []

    def watch(status):
        if status.missing and not waits:
            waits.append(status)
            joined.add_node(num_cpus=1, **STORE)
        return status.evaluations >= 5

    keys = [*SLEEPY, "eval.every_env_steps=100", "stop.seconds=60"]
    status = qfleet.train("vector", keys, callback=watch, progress=False)
    assert (status.state, waits[0].processes) == ("stopped", ())


@pytest.mark.slow
def test_a_run_that_spends_its_dollars_while_it_waits_ends_at_once(joined):
    # The dollars must not run out while the cluster's ledger is still starting.
    with closing(ledger.Account()) as account:
        wait_for(lambda: account.renew(Claim([], "waiting")))
    keys = [*SLEEPY, "cost.dollars_per_hour=3600", "stop.dollars=4"]
    status = qfleet.train("vector", keys, progress=False)
    assert status.reason == "reached stop.dollars=4 while waiting for room in the cluster"
    assert not any("Another run" in notice for notice in status.notices)


@pytest.mark.slow
@pytest.mark.usefixtures("forked_workers", "frequent_statuses")
def test_a_new_evaluator_gets_its_memory_back_from_an_actor_that_was_waiting(monkeypatch):
    roles = dict.fromkeys(("learner", "replay", "evaluator", "actor"), GB)
    monkeypatch.setattr(Plan, "role_bytes", roles)
    monkeypatch.setattr(capacity, "_START_SECONDS", 2)
    monkeypatch.setattr(fleet.RayFleet, "free_evaluation", 1e9)
    with cluster({"num_cpus": 2, "memory": 4 * GB} | STORE) as nodes:
        ray.init(address=nodes.address, log_to_driver=False)
        struck = []

        def watch(status):
            if status.evaluations and not struck:
                struck.append(status)
                os.kill(*pids(status, "evaluator"), signal.SIGKILL)
            return bool(struck) and status.evaluations > struck[0].evaluations + 2

        keys = [*SLEEPY, "actors.count=2", "eval.every_env_steps=100", "stop.seconds=60"]
        status = qfleet.train("vector", keys, callback=watch, progress=False)
        ray.shutdown()
    assert (status.state, struck[0].actors) == ("stopped", 1)


def test_a_ledger_that_keeps_failing_is_named_and_then_ends_the_run(monkeypatch):
    failed, now = Future(), [0.0]
    failed.set_exception(ImportError("no qfleet on the head"))
    stand_in = mock.Mock(**{"enter.remote.return_value.future.return_value": failed})
    monkeypatch.setattr(ledger, "_ledger", lambda: stand_in)
    monkeypatch.setattr(ledger, "clock", SimpleNamespace(now=lambda: now[0]))
    account = ledger.Account()

    def renew_for(seconds):
        for _ in range(seconds):
            now[0] += 1
            assert account.renew(Claim([], "waiting")) is None

    renew_for(50)
    assert "no qfleet on the head" in account.failure
    with pytest.raises(qfleet.TrainingError, match="no qfleet on the head"):
        renew_for(20)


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
