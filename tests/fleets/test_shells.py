"""The roles' shells by hand, with stand-ins for Ray's calls."""

import asyncio
import itertools
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from acting import packets, set_up, started_actor
from late_device import LateDevice
from qfleet.capacity.plan import Plan
from qfleet.fleets.on_ray import replay_shell, shells
from qfleet.fleets.on_ray.replay_shell import Grant, Published, Receipt, ReplayShell
from qfleet_core.records import CacheState
from storing import ROOMY, Path, numbered_packet

NO_CACHE = [CacheState(range(0), 0)]


def small_plan():
    learner = {"batch_size": 4, "prefetch_batches": 3, "publish_period_updates": 2, "device": "cpu"}
    replay = {"warmup_transitions": 0, "prioritised": True, "samples_per_insert": 1}
    settings = {"learner": learner | {"cache_gb": 0}, "replay": replay, "actors.chunk_steps": 6}
    settings["network.scale_values"] = False
    return Plan(*set_up("worlds:Counter-v0", settings), ROOMY, cores=1)


class Shard:
    """Grants its draws, and then no more. It keeps what the learner sends."""

    def __init__(self, plan, draws):
        path, grants, self.versions, self.priorities = Path(plan.config, plan.spec, 0), [], [], []
        with started_actor(plan.config, plan.spec) as actor:
            for packet in packets(actor, 10 * draws)[:draws]:
                path.insert(packet)
                grants.append(Grant(0, path.draw().parts))
        grants = iter(grants)
        self.grant = SimpleNamespace(remote=lambda _: [next(grants, None)])
        self.publish = SimpleNamespace(remote=lambda sent: self.versions.append(sent.version))
        self.update_priorities = SimpleNamespace(remote=self.priorities.append)


@pytest.fixture
def late_learner(monkeypatch):
    monkeypatch.setattr(shells, "ray", SimpleNamespace(put=lambda x: x, get_gpu_ids=list))
    monkeypatch.setattr(shells, "Lender", lambda **_: SimpleNamespace(lend=lambda x: x))
    monkeypatch.setattr(shells, "_get", lambda call: call[0])
    monkeypatch.setattr(shells, "_arrived", lambda *_: True)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    plan, shell = small_plan(), shells.LearnerShell()
    shard = Shard(plan, draws=3)
    shell.start(plan, mock.Mock())
    shell.begin(None)
    with LateDevice(monkeypatch):
        yield shell, shard


def test_a_run_is_exhausted_only_once_the_device_has_handed_over_everything(late_learner):
    shell, shard = late_learner
    shift = shell.work(60, [shard], 1)
    assert (shift.exhausted, shift.report.updates, shift.weights.version) == (True, 7, 6)
    assert (shard.versions, len(shard.priorities)) == ([0, 2, 4, 6], 3)
    assert torch.backends.cudnn.benchmark


def test_weights_that_were_on_their_way_never_follow_newer_ones(late_learner):
    shell, shard = late_learner
    while shell.work(0, [shard], 1).report.updates < 3:
        pass
    assert shard.versions == [0]
    assert shell.publish().weights.version == 3
    shell.work(60, [shard], 1)
    assert shard.versions == [0, 2, 3, 4, 6]


async def opened():
    shard = ReplayShell()
    await shard.start(small_plan(), 0)
    await shard.open([shard], 0, 0, None)
    return shard


@pytest.mark.parametrize(("seconds", "later", "batches"), [(60, 2, 3), (0.01, 0, 1)])
def test_a_draw_waits_a_moment_to_be_full(monkeypatch, seconds, later, batches):
    monkeypatch.setattr(replay_shell, "_GATHER_SECONDS", seconds)

    async def samples():
        shard = await opened()
        grant = asyncio.create_task(shard.grant(NO_CACHE))
        for sequence in range(1, 2 + later):
            await shard.insert(numbered_packet(0, [4], sequence=sequence))
            await asyncio.sleep(0.001)
        return len((await grant).parts[0].keys)

    assert asyncio.run(samples()) == 4 * batches


def test_a_receipt_names_any_weights_but_the_actors_own():
    async def named(loaded):
        shard = await opened()
        await shard.publish(Published(7, SimpleNamespace(binary=lambda: b"new")))
        return bool((await shard.insert(numbered_packet(0, [4]), loaded)).weights)

    assert [asyncio.run(named(each)) for each in (None, b"old", b"new")] == [True, True, False]


def lags_in_packets(actors, dying=0):
    """For each packet, how many came in between its start and its admission."""

    async def run():
        shard, lags, played = await opened(), [], set()

        async def act(sender):
            for sequence in itertools.count(1):
                began, packet = shard._gate.env_steps, numbered_packet(0, [12], sequence=sequence)
                await asyncio.sleep(0)
                receipt = await shard.insert(replace(packet, sender=sender))
                lags.append((receipt.env_steps - began) // 12 - 1)
                played.add((sender, len(lags) > 3 * actors))
                if receipt.crowded:
                    await shard.turn(None)
                if sender < dying:
                    return

        tasks = [asyncio.create_task(act(sender)) for sender in range(actors)]
        while len(lags) < 6 * actors:
            await asyncio.sleep(0.001)
            await asyncio.wait_for(shard.grant(NO_CACHE), 10)
        for task in tasks:
            task.cancel()
        return lags, {sender for sender, late in played if late}

    return asyncio.run(run())


def test_spare_actors_take_turns_so_that_their_packets_are_fresh():
    lags, playing = lags_in_packets(16)
    assert max(lags[:16]) == 15
    assert max(lags[48:]) <= 3
    assert playing == set(range(16))


def test_turns_that_die_with_their_actors_are_given_again(monkeypatch):
    monkeypatch.setattr(replay_shell, "_GATHER_SECONDS", 0.002)
    assert lags_in_packets(16, dying=12)[1] == {12, 13, 14, 15}


@pytest.mark.parametrize(
    ("crowded", "wanted"),
    [
        (False, "play insert play load insert play load insert"),
        (True, "play insert play load insert turn load play insert turn load play"),
    ],
)
def test_an_actor_plays_ahead_unless_it_must_wait_for_a_turn(monkeypatch, crowded, wanted):
    log, shell, ids = [], shells.ActorShell(), itertools.count()

    def logged(word, result):
        return lambda *_: (log.append(word), result())[1]

    def receipt():
        name = bytes([next(ids) % 256])
        return Receipt(4, crowded, 0, Published(0, SimpleNamespace(binary=lambda: name)))

    shard = mock.Mock()
    shard.insert.remote, shard.turn.remote = logged("insert", receipt), logged("turn", receipt)
    shell._actor, shell._index, shell._heard = mock.Mock(), 0, print
    shell._actor.explorer.env_steps, shell._loaded = 0, b"first"
    shell._actor.step = logged("play", lambda: numbered_packet(0, [4]))
    shell._actor.load = logged("load", list)
    monkeypatch.setattr(shells, "_get", lambda call: call)
    monkeypatch.setattr(shells, "_arrived", lambda *_: True)
    monkeypatch.setattr(shells, "time", SimpleNamespace(monotonic=lambda: len(log) / 1e6))
    shell.work(shells.ActorOrders(len(wanted.split()) / 1e6, [shard], None, 0, 0, 1))
    assert " ".join(log) == wanted
