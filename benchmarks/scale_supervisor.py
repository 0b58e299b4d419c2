"""A real run's supervisor, status and metrics, with a crowd of stand-in actors."""

import asyncio
import itertools
import tempfile
import time
import urllib.request
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import numpy as np
import ray

import qfleet
from measuring import median_and_spread, print_table
from qfleet.fleets.on_ray import fleet
from qfleet.fleets.on_ray.roster import Roster
from qfleet.fleets.on_ray.shells import LearnerShell
from qfleet.runs.boards import open_board
from qfleet.runs.folder import Command, RunFolder
from qfleet_core.records import ActorReport

STAND_IN_PROCESSES = 2
_SCRAPES = 20


@ray.remote(num_cpus=0, max_concurrency=100_000, enable_task_events=False)
class Sleepers:
    """Serves any number of actors' places, and sleeps through their shifts."""

    async def start(self, *_) -> None:
        pass

    async def work(self, orders) -> ActorReport:
        await asyncio.sleep(orders.seconds)
        return ActorReport(orders.rank, [1.0], 0.1, orders.seconds, steps=1)

    async def close(self) -> None:
        pass


class SleepingLearner(LearnerShell):
    """Sleeps through its shifts, and notes how long it waits for each."""

    def start(self, *arguments) -> None:
        super().start(*arguments)
        self._waits, self._ended_at = [], None

    def work(self, seconds: float, *_):
        self._waits += [time.perf_counter() - self._ended_at] if self._ended_at else []
        time.sleep(seconds)
        shift, self._ended_at = self.publish(), time.perf_counter()
        return shift

    def take_waits(self) -> list[float]:
        waits, self._waits = self._waits, []
        return waits


class Span(NamedTuple):
    seconds: float
    cpu_seconds: float
    reports: int
    learner_waits: list[float]


class Probe:
    """Steers a run from its callback, through each count of actors in turn."""

    def __init__(self, run: str, options) -> None:
        self._run, self._options = run, options
        self.sleepers = [Sleepers.remote() for _ in range(STAND_IN_PROCESSES)]
        self.supervisor_rows, self.metrics_rows = [], []
        self._script = self._steer()

    def roster(self, *arguments) -> Roster:
        self._roster = Roster(*arguments)
        places = itertools.cycle(self.sleepers)
        launcher = SimpleNamespace(remote=lambda: next(places))
        self._roster._classes["actor"] = SimpleNamespace(options=lambda **_: launcher)
        return self._roster

    def __call__(self, status) -> bool:
        self._status = status
        return next(self._script, "ended") == "ended"

    def _steer(self):
        for actors in self._options.actors:
            while self._status.state != "running":
                yield
            open_board(self._run).send(Command(actors=actors, epoch=1))
            while self._status.actors != actors:
                yield
            # A span is at least one shift of every actor.
            seconds = max(self._options.seconds, fleet.shift_period_seconds(actors))
            spans = []
            for _ in range(1 + self._options.repeats):
                spans.append((yield from self._span(seconds)))
            self.supervisor_rows.append(_supervisor_row(actors, spans[1:]))
            self.metrics_rows.append((f"{actors:,}", *self._metrics()))

    def _span(self, seconds: float):
        learner = self._roster.of("learner")[0].handle
        started, cpu, episodes = time.perf_counter(), time.process_time(), self._status.episodes
        while time.perf_counter() - started < seconds:
            yield
        elapsed, cpu = time.perf_counter() - started, time.process_time() - cpu
        # The first wait includes this probe's last call.
        waits = ray.get(learner.take_waits.remote())[1:]
        return Span(elapsed, cpu, self._status.episodes - episodes, waits)

    def _metrics(self) -> tuple:
        direct, took = urllib.request.build_opener(urllib.request.ProxyHandler({})), []
        for _ in range(_SCRAPES):
            started = time.perf_counter()
            with direct.open(self._status.metrics_url) as reply:
                lines = reply.read().splitlines()
            took.append(1e3 * (time.perf_counter() - started))
        history = sorted(Path(self._run, "metrics").glob("*.jsonl"))[-1]
        return (
            sum(not line.startswith(b"#") for line in lines),
            median_and_spread(took, ".1f"),
            f"{len(RunFolder(self._run).status().model_dump_json()):,}",
            f"{len(history.read_bytes().splitlines()[-1]):,}",
        )


def _supervisor_row(actors: int, spans: list[Span]) -> tuple:
    waits_ms = 1e3 * np.concatenate([span.learner_waits for span in spans])
    return (
        f"{actors:,}",
        median_and_spread([span.reports / span.seconds for span in spans]),
        median_and_spread([span.cpu_seconds / span.seconds for span in spans], ".1%"),
        median_and_spread([1e3 * span.cpu_seconds / span.reports for span in spans], ".2f"),
        f"{waits_ms.mean():.1f}",
        f"{waits_ms.max():.0f}",
    )


def supervisor(options, figures: dict) -> None:
    settings = {"replay.capacity": 2_000_000, "checkpoint.every_seconds": 10**6, "eval.episodes": 1}
    with tempfile.TemporaryDirectory() as run:
        probe, kill = Probe(run, options), ray.kill
        with (
            mock.patch.multiple(fleet, Roster=probe.roster, LearnerShell=SleepingLearner),
            mock.patch.object(fleet.Capacity, "check"),
            mock.patch.object(ray, "kill", lambda each: each in probe.sleepers or kill(each)),
        ):
            qfleet.train("CartPole-v1", settings, out=run, callback=probe, progress=False)
        for sleepers in probe.sleepers:
            ray.kill(sleepers)

    print(
        "The supervisor of a real run, which is scaled to each count in turn. "
        f"{STAND_IN_PROCESSES} processes serve all the actors' places, and they and the learner "
        "sleep through their shifts. CPU is that of the whole trainer process. The learner waits "
        "between two shifts for the supervisor.\n"
    )
    header = ["Actors", "Reports a second", "Share of a core", "CPU ms a report"]
    print_table([*header, "Learner's mean wait, ms", "Its longest, ms"], probe.supervisor_rows)
    print("Metrics and records of the same run.\n")
    header = ["Actors", "Series", "A scrape, ms", "Bytes a status", "Bytes a history row"]
    print_table(header, probe.metrics_rows)
