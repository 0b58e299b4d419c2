"""Crowds of actors that no machine here could start, as stand-ins on a clock of the test's own."""

import asyncio
from collections import Counter
from concurrent.futures import Future
from dataclasses import replace
from types import SimpleNamespace

import pytest
from ray.exceptions import ActorDiedError

from qfleet.capacity.plan import Plan, check_env
from qfleet.fleets.on_ray import capacity, fleet, roll_call, roster, stalls, transfers
from qfleet.fleets.on_ray.member import Member
from qfleet.fleets.on_ray.nodes import Node
from qfleet.fleets.on_ray.placement import Placement
from qfleet.fleets.on_ray.replay_shell import Published, ReplayShell
from qfleet.fleets.on_ray.shells import ActorOrders, LearnerShift
from qfleet.fleets.origin import Origin
from qfleet.fleets.protocol import Restart
from qfleet.runs.checkpoints import Checkpoints
from qfleet.settings.sources import load_config
from qfleet_core.errors import TrainingError
from qfleet_core.records import ActorReport, CacheState, LearnerReport
from storing import ROOMY, numbered_packet


def plan_with(settings):
    config = load_config("CartPole-v1", {"replay.capacity": 2_000_000} | settings)
    return Plan(config, check_env(config).spec, ROOMY, cores=2)


def finished(result):
    future = Future()
    future.set_result(result)
    return future


class StandIn:
    """A Ray handle. An actor's shift is answered when `Crowd.pass_time` reaches its end."""

    def __init__(self, crowd):
        self._crowd = crowd

    def __getattr__(self, method):
        def remote(*arguments):
            answer = self._crowd.answer(self, method, *arguments)
            return SimpleNamespace(future=lambda: answer)

        return SimpleNamespace(remote=remote)


class Crowd:
    """The real fleet and roster, with this in place of Ray."""

    def __init__(self, monkeypatch, actors, settings=None):
        self.now, self.shifts, self.closing, self.killed = 1000.0, {}, {}, set()
        self.calls, self.reports, self.steps = Counter(), [], 1
        for module in (fleet, roster, stalls):
            monkeypatch.setattr(module, "clock", SimpleNamespace(now=lambda: self.now))
        shell = SimpleNamespace(remote=lambda: StandIn(self), options=lambda **_: shell)
        ray = SimpleNamespace(remote=lambda _: shell, kill=self.killed.add)
        monkeypatch.setattr(roster, "ray", ray)
        # Any real call would start a Ray, with its defaults.
        for module in (capacity, roster, roll_call):
            monkeypatch.setattr(module, "live_nodes", list)
        monkeypatch.setattr(roster.Roster, "collect", self._without_waiting(roster.Roster.collect))
        monkeypatch.setattr(transfers, "open_replay", lambda *_: None)
        plan = plan_with({"actors.count": actors} | (settings or {}))
        placement = Placement(True, Node("a" * 56, {}, {}), 0, 0, 0)
        room, sentry = capacity.Capacity(plan, placement, None, print), SimpleNamespace(loss=None)
        saver = SimpleNamespace(submit=lambda job: finished(job(Checkpoints(None, 1, 1, str))))
        self.fleet = fleet.RayFleet(plan, Origin(saver, None, str, str), room, sentry)
        self.calls_in_rounds = []
        while len(self.shifts) < actors:
            self.advance()

    @staticmethod
    def _without_waiting(collect):
        return lambda self, timeout: collect(self, 0)

    def answer(self, handle, method, *arguments):
        self.calls[method] += 1
        if method == "work" and isinstance(arguments[0], ActorOrders):
            self.shifts[handle] = (self.now + arguments[0].seconds, arguments[0], Future())
            return self.shifts[handle][2]
        if method == "close" and handle in self.shifts:
            return self.closing.setdefault(handle, Future())
        if method in ("begin", "work"):
            report = LearnerReport(0, 0, "cpu", None, 0, 0.0)
            return finished(LearnerShift(report, Published(0, None), False))
        return finished(roster.Whereabouts("node", "host", 1, 2, 3) if "call" in method else None)

    def advance(self):
        before = self.calls.total()
        self.reports += self.fleet.advance()
        self.calls_in_rounds.append(self.calls.total() - before)

    def pass_time(self, seconds):
        """Says how many shifts ended."""
        self.now += seconds
        ended = [handle for handle, shift in self.shifts.items() if shift[0] <= self.now]
        for handle in ended:
            _, orders, answer = self.shifts.pop(handle)
            answer.set_result(ActorReport(orders.rank, [], 0.0, orders.seconds, self.steps))
            self.closing.pop(handle, Future()).set_result(None)
        return len(ended)

    def run(self, seconds, step=0.02):
        """How many shifts ended in each step."""
        ended = []
        for _ in range(round(seconds / step)):
            ended.append(self.pass_time(step))
            self.advance()
        return ended

    def restarts(self):
        return sum(isinstance(report, Restart) for report in self.reports)


def test_a_report_touches_no_other_actor_however_many_there_are(monkeypatch):
    crowd, touched = Crowd(monkeypatch, 1024), set()
    handle, (_, _, answer) = crowd.shifts.popitem()
    answer.set_result(ActorReport(0, [], 0.0, 0.1))
    crowd.now += 0.01

    def watched(member, name):
        if vars_of(member, "role") == "actor":
            touched.add(vars_of(member, "handle"))
        return vars_of(member, name)

    vars_of = object.__getattribute__
    monkeypatch.setattr(Member, "__getattribute__", watched, raising=False)
    crowd.advance()
    crowd.advance()
    assert (touched, len(crowd.shifts)) == ({handle}, 1024)


def test_a_large_fleet_is_launched_called_and_heard_a_few_at_a_time(monkeypatch):
    crowd = Crowd(monkeypatch, 1024)
    ended = crowd.run(20)
    assert max(crowd.calls_in_rounds) < 40
    # 200 reports a second are four in each step.
    assert set(ended[-500:]) <= {3, 4, 5}
    assert sum(ended[-500:]) == pytest.approx(2000, abs=2)


def test_ranks_close_up_when_actors_die_and_their_node_is_looked_up_once(monkeypatch):
    crowd, lookups = Crowd(monkeypatch, 64), []
    monkeypatch.setattr(roster, "live_nodes", lambda: lookups.append(1) or [])
    monkeypatch.setattr(crowd.fleet, "_fill_places", lambda: False)
    for handle in list(crowd.shifts)[::2]:
        crowd.shifts.pop(handle)[2].set_exception(ActorDiedError())
    survivors = list(crowd.shifts)
    crowd.run(1)
    crowd.advance()
    assert (crowd.restarts(), len(lookups)) == (32, 1)
    orders = [crowd.shifts[handle][1] for handle in survivors]
    assert [(each.rank, each.actors) for each in orders] == [(rank, 32) for rank in range(32)]


def test_a_long_shift_is_not_taken_for_being_stuck_but_silence_after_it_is(monkeypatch):
    crowd = Crowd(monkeypatch, 1024, {"supervision.stuck_seconds": 2})
    crowd.run(10)
    assert crowd.restarts() == 0
    silent, (due_at, _, _) = crowd.shifts.popitem()
    crowd.run(due_at + 1.9 - crowd.now)
    assert not crowd.killed
    crowd.run(0.7)
    assert (crowd.killed, crowd.restarts()) == ({silent}, 1)


def test_a_late_actor_is_shown_as_silent_and_named_when_nothing_else_moves(monkeypatch):
    crowd = Crowd(monkeypatch, 2)
    for waiting_for, silent in ((None, 1), ("an answer from 2 actor(s) on host", 2)):
        crowd.shifts.popitem()
        crowd.run(7, step=0.1)
        assert sum(process.silent for process in crowd.fleet.processes()) == silent
        assert crowd.fleet.waiting_for == waiting_for


def test_a_run_whose_roles_all_answer_and_never_move_says_so_and_then_ends(monkeypatch):
    crowd = Crowd(monkeypatch, 2, {"supervision.stuck_seconds": 10})
    crowd.steps = 0
    crowd.run(50, step=0.1)
    assert crowd.fleet.waiting_for == "experience, although every role answers"
    with pytest.raises(TrainingError, match=r"waited 5\d s for experience"):
        crowd.run(10, step=0.1)


def test_time_in_which_something_else_holds_the_trainer_is_no_stall(monkeypatch):
    crowd = Crowd(monkeypatch, 2, {"supervision.stuck_seconds": 10})
    crowd.steps = 0
    crowd.run(300, step=100)
    assert crowd.fleet.waiting_for is None


def test_an_actor_that_is_long_in_failing_before_its_first_packet_still_ends_the_run(monkeypatch):
    crowd = Crowd(monkeypatch, 1, {"supervision.max_tries": 2, "supervision.stuck_seconds": 9999})
    monkeypatch.setattr(roster.Roster, "_has_lost_node", lambda *_: False)

    def fail_after_ten_minutes():
        crowd.run(600, step=2)
        crowd.shifts.popitem()[1][2].set_exception(ActorDiedError())
        crowd.advance()

    fail_after_ten_minutes()
    with pytest.raises(TrainingError, match="actor failed 2 times"):
        fail_after_ten_minutes()


def test_dismissed_actors_finish_a_long_shift_and_close_before_they_are_killed(monkeypatch):
    crowd = Crowd(monkeypatch, 2048)
    crowd.fleet.scale(1)
    for _ in range(16):
        crowd.run(1, step=1)
        assert not crowd.killed & crowd.shifts.keys()
    assert len(crowd.killed) == crowd.calls["close"] == 2047


def test_waiting_inserts_pass_the_gate_in_order_of_arrival_whoever_comes_as_it_opens():
    learner = {"batch_size": 4, "prefetch_batches": 1}
    plan = plan_with(
        {"replay": {"warmup_transitions": 0, "samples_per_insert": 1}, "learner": learner}
    )

    async def order_of_admission():
        shard, admitted, tasks = ReplayShell(), [], []
        await shard.start(plan, 0)
        await shard.open([shard], 0, 0, None)

        async def insert(sender):
            await shard.insert(replace(numbered_packet(0, [4]), sender=sender))
            admitted.append(sender)

        tasks += [asyncio.create_task(insert(sender)) for sender in range(50)]
        await asyncio.sleep(0)
        for sender in range(50, 100):
            # A newcomer, ready to run before any waiting insert is woken.
            tasks.append(asyncio.create_task(insert(sender)))
            await shard.forgive()
            await asyncio.sleep(0)
        while len(admitted) < 100:
            await shard.grant([CacheState(range(0), 0)])
            await asyncio.sleep(0)
        return admitted

    assert asyncio.run(order_of_admission()) == list(range(100))
