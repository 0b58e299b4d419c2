"""Busy shares, advice, cost, meters and discovery, against hand-computed numbers."""

import json
import socket
import threading
import time
import urllib.error
import urllib.request
from types import SimpleNamespace

import psutil
import pytest
import torch

import qfleet
from qfleet.monitoring import discovery, terminal
from qfleet.monitoring.prometheus import reachable_host
from qfleet.runs.boards.redis import RedisBoard
from qfleet.runs.checkpoints import Progress
from qfleet.runs.status import Process, Status, busiest
from qfleet.runs.trainer_id import TrainerId
from qfleet.settings.sources import load_config
from qfleet.training import counters
from qfleet_core.records import ActorReport, GateReport, LearnerReport, ReplayReport
from qfleet_learner.gpu_meter import GpuMeter
from qfleet_replay.meter import Meter
from running import ENDLESS


def test_a_tally_turns_reports_into_shares_frames_and_dollars(monkeypatch):
    clock = SimpleNamespace(now=100.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(counters, "time", clock)
    monkeypatch.setattr(counters, "clock", SimpleNamespace(now=clock.monotonic))
    keys = ["replay.shards=2", "cost.dollars_per_hour=900", "cost.dollars_per_actor_hour=450"]
    counted = counters.Counters(load_config("ALE/Pong-v5", keys), Progress(dollars=7.0), 4)
    counted.start_clock()
    counted.snapshot(actors=2)
    clock.now += 4
    for report in [
        ActorReport(0, [], 0.1, busy_seconds=1.0),
        ActorReport(1, [], 0.1, busy_seconds=3.0),
        LearnerReport(1, 32, "cuda", None, 0, busy_seconds=1.0, gpu_busy=0.2),
        ReplayReport(0, 5, 0, 0, 0, age_seconds=9.0, busy_seconds=0.2),
        ReplayReport(1, 5, 0, 0, 0, age_seconds=4.0, busy_seconds=3.0),
        GateReport(10, 0, None),
    ]:
        counted.add(report)
    s = Status(run="r", env_id="e", **counted.snapshot(actors=2))
    assert (s.actors_busy, s.learner_busy, s.replay_busy) == (0.5, 0.25, 0.75)
    assert (s.bottleneck, s.frames, s.replay_age_seconds, s.gpu_busy) == ("replay", 40, 9, 0.2)
    assert s.busy_seconds == {"actor": 2, "learner": 1, "replay": 1.6}
    assert s.waiting_seconds == {"actor": 2, "learner": 3, "replay": 2.4}
    assert s.dollars == 7 + 4 * (900 + 2 * 450) / 3600


def running(actors_busy, learner_busy, replay_busy=0.05, **fields):
    shares = {"actors_busy": actors_busy, "learner_busy": learner_busy, "replay_busy": replay_busy}
    usual = {"state": "running", "actors": 8, "actors_wanted": 8, "updates": 1}
    return Status(
        run="r", env_id="e", bottleneck=busiest(*shares.values()), **shares | usual | fields
    )


SHARD = Process(role="replay", node="n", pid=TrainerId.own().pid)


@pytest.mark.parametrize(
    ("status", "advice"),
    [
        (running(0.97, 0.29), "learner idle 71%: scale to 24 actors"),
        (running(0.97, 0.01), "scale to 32 actors"),
        (running(0.97, 0.1, 0.6), "scale to 12 actors"),
        (running(0.97, 0.9), "in balance"),
        (running(0.3, 0.95), "lower replay.samples_per_insert; 3 actors would do"),
        (running(0.3, 0.2, 0.9, processes=(SHARD, SHARD)), "replay.shards=4"),
        (running(0.97, 0.9, gradient_below_epsilon=0.2), "in balance"),
        (running(0.97, 0.9, gradient_below_epsilon=0.8), "80% of a layer's gradient is far below"),
        (
            running(0.97, 0.9, targets_beyond_bins=0.2),
            "in balance. Also, 20% of targets",
        ),
        (running(0.2, 0.3), "mostly waits"),
        (running(0.97, 0, updates=0), "warming up"),
        (running(0, 0, actors=0, missing="CPUs"), "waiting for 8 actors, so add machines"),
        (running(0.6, 0.3, processes=(SHARD,), trainer=TrainerId.own()), "drop --serial"),
    ],
)
def test_the_advice_says_what_to_change(status, advice):
    assert advice in json.loads(status.model_dump_json())["advice"]
    assert advice in dict(terminal.rows(status))["advice"]


def test_a_log_gets_the_advice_now_and_then(capsys):
    shown = terminal.Display()
    for second in range(200):
        shown.show(running(0.97, 0.29, train_seconds=second))
    line = "Bottleneck: actors (learner idle 71%: scale to 24 actors)"
    assert capsys.readouterr().err.count(line) == 2


@pytest.mark.slow
def test_a_run_stops_at_its_budget_and_a_resume_spends_only_what_is_added():
    def train(dollars):
        keys = [*ENDLESS, "learner.threads=1", "cost.dollars_per_hour=3600"]
        keys += [f"stop.dollars={dollars}", "stop.seconds=100"]
        return qfleet.train("cartpole", keys, out="run", serial=True, progress=False)

    first = train(0.5)
    assert (first.reason, first.advice) == ("reached stop.dollars=0.5", None)
    assert first.dollars >= max(0.5, first.train_seconds)
    assert dict(terminal.rows(first))["cost"] == f"${first.dollars:.2f}"
    assert train(0.5).epoch == 1
    started = time.monotonic()
    second = train(first.dollars + 0.25)
    assert 0.25 <= second.dollars - first.dollars <= time.monotonic() - started


def test_the_replays_age_follows_its_oldest_key():
    times = iter([0, 10, 20, 30, 40])
    meter = Meter(lambda: next(times))
    keys = [range(0), range(5), range(9), range(4, 12), range(5, 12)]
    assert [meter.age_seconds(each) for each in keys] == [0, 0, 10, 20, 20]


def test_gpu_readings_that_fail_are_left_out(monkeypatch):
    def fail(_device):
        raise RuntimeError("no driver")

    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _device: (30, 100))
    monkeypatch.setattr(torch.cuda, "utilization", lambda _device: 40)
    memory, gpu = {"gpu_used_bytes": 70, "gpu_total_bytes": 100}, torch.device("cuda")
    assert GpuMeter(gpu).read() == memory | {"gpu_busy": 0.4}
    assert GpuMeter(torch.device("cpu")).read() == {}
    monkeypatch.setattr(torch.cuda, "utilization", fail)
    assert GpuMeter(gpu).read() == memory
    monkeypatch.setattr(torch.cuda, "mem_get_info", fail)
    assert GpuMeter(gpu).read() == {}


def test_listening_everywhere_advertises_an_address_that_others_can_reach(monkeypatch):
    addresses = {"lo": "127.0.0.1", "down": "10.0.0.1", "link": "169.254.0.9", "eth": "10.0.0.7"}
    found = {n: [SimpleNamespace(family=socket.AF_INET, address=a)] for n, a in addresses.items()}
    stats = {name: SimpleNamespace(isup=name != "down") for name in addresses}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: found)
    monkeypatch.setattr(psutil, "net_if_stats", lambda: stats)
    assert list(map(reachable_host, ["0.0.0.0", "::", "127.0.0.1"])) == [
        "10.0.0.7",
        "::1",
        "127.0.0.1",
    ]


def test_discovery_lists_live_and_lately_lost_runs_and_owns_up_to_an_outage(redis):
    elsewhere = TrainerId(host="elsewhere", pid=1, machine="m", birth_seconds=0)
    runs = {  # the port, the seconds of silence, and other fields
        "a": (1, 0, {}),
        "b": (2, 0, {}),
        "lost": (3, 100, {}),
        "lost, and its port taken": (1, 100, {}),
        "long lost": (4, 4000, {}),
        "ended": (5, 0, {"state": "finished"}),
        "on another machine's loopback": (6, 0, {"trainer": elsewhere}),
    }
    for name, (port, silence, fields) in runs.items():
        url, board = f"http://127.0.0.1:{port}/metrics", RedisBoard(redis.url, name)
        board.write_status(running(1, 1, metrics_url=url, time=time.time() - silence, **fields))
    with discovery.server(board.server.runs, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/"
        with urllib.request.urlopen(url) as answer:
            found = {group["labels"]["run"]: group["targets"] for group in json.load(answer)}
        assert found == {"a": ["127.0.0.1:1"], "b": ["127.0.0.1:2"], "lost": ["127.0.0.1:3"]}
        redis.kill()
        with pytest.raises(urllib.error.HTTPError, match="503"):
            urllib.request.urlopen(url)
        server.shutdown()
