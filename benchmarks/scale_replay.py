"""One real replay shard under a crowd of senders: inserts, sampling, and both at once."""

import asyncio
import itertools
import pickle
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from statistics import fmean, median
from typing import NamedTuple

import numpy as np
import ray

from measuring import median_and_spread, print_table
from qfleet.capacity.plan import Plan, check_env
from qfleet.fleets.on_ray.nodes import live_nodes
from qfleet.fleets.on_ray.placement import place
from qfleet.fleets.on_ray.replay_shell import Published, ReplayShell
from qfleet.settings.sources import load_config
from qfleet_core.records import CacheState, Priorities

SENDER_PROCESSES = 2
_PLAYED_TRANSITIONS = 4096
_DISTINCT_TRANSITIONS = 1_000_000
"""Beyond this many, stored chunks share their bytes, so that any capacity fits in memory."""
_NEVER_WAIT, _ALWAYS_WAIT = 1e-9, 100_000
"""Samples per insert at which the gate holds back no insert, and no draw."""


def atari_config(game: str, capacity: int = 1_000_000, samples_per_insert: float = 1):
    replay = {"capacity": capacity, "warmup_transitions": 0}
    replay["samples_per_insert"] = samples_per_insert
    return load_config(
        "apex", {"env.id": f"ALE/{game}-v5", "replay": replay, "stop.env_steps": None}
    )


@cache
def packets_of(game: str) -> list:
    from data_path import random_packets  # It imports torch, which no sender or shard should.

    # The first packets show little but a game's opening screen.
    played = list(random_packets(atari_config(game), 2 * _PLAYED_TRANSITIONS))
    return played[len(played) // 2 :]


def wire_bytes(game: str) -> float:
    """What a transition takes in a packet."""
    return fmean(len(pickle.dumps(packet)) / len(packet.transitions) for packet in packets_of(game))


@cache
def plan_of(game: str) -> Plan:
    config = atari_config(game)
    return Plan(config, check_env(config).spec, 10**12, 1)


class Reading(NamedTuple):
    seconds: float
    cpu_seconds: float
    """Of the shard's process, Ray's threads included."""
    transitions: int
    samples: int = 0
    sent_bytes: int = 0


class MeteredShard(ReplayShell):
    async def fill(self, packets: list) -> None:
        copies = -(-_DISTINCT_TRANSITIONS // _PLAYED_TRANSITIONS)
        distinct = [packet for _ in range(copies) for packet in pickle.loads(pickle.dumps(packets))]
        for packet in itertools.cycle(distinct):
            self._replay.insert(packet)
            if self._replay.store.keys.start:
                return

    async def chunk_numbers(self) -> range:
        return self._replay.store.chunk_numbers

    async def read(self) -> Reading:
        return Reading(time.perf_counter(), time.process_time(), self._gate.env_steps)


@ray.remote(num_cpus=0, enable_task_events=False)
class Senders:
    """Stands for many actors. Each has one insert in flight, and takes no time to build it."""

    def __init__(self, shard, packets: list) -> None:
        self._shard, self._packets, self._tasks = shard, packets, []

    async def add(self, senders: range) -> None:
        self._tasks += [asyncio.create_task(self._send(sender)) for sender in senders]

    async def _send(self, sender: int) -> None:
        for sequence in itertools.count(1):
            packet = self._packets[(sender + sequence) % len(self._packets)]
            await self._shard.insert.remote(replace(packet, sender=sender, sequence=sequence))


def start_shard(plan: Plan):
    options = place(plan.config, live_nodes()).options("replay")
    shard = ray.remote(**options, enable_task_events=False)(MeteredShard).remote()
    ray.get(shard.start.remote(plan, 0))
    ray.get(shard.open.remote([shard], 0, plan.config.warmup_transitions, None))
    return shard


@contextmanager
def full_shard(game: str, capacity: int, samples_per_insert: float):
    """A shard, and a function that raises the number of its senders."""
    config, packets = atari_config(game, capacity, samples_per_insert), packets_of(game)
    shard = start_shard(replace(plan_of(game), config=config))
    crowds, present = [Senders.remote(shard, packets) for _ in range(SENDER_PROCESSES)], 0
    ray.get(shard.fill.remote(packets))
    # Every receipt names the weights, and Ray's accounts of that reference are part of the work.
    ray.get(shard.publish.remote(Published(0, ray.put(bytes(200_000)))))

    def grow(senders: int) -> None:
        nonlocal present
        new, present = range(present, senders), senders
        ray.get([crowd.add.remote(new[k::SENDER_PROCESSES]) for k, crowd in enumerate(crowds)])

    try:
        yield shard, grow
    finally:
        for process in (*crowds, shard):
            ray.kill(process)


class Sampler:
    """Stands for a learner that trains in no time: it draws, and returns random priorities."""

    def __init__(self, shard, cached_share: float) -> None:
        self._shard, self._rng = shard, np.random.default_rng(0)
        stored = ray.get(shard.chunk_numbers.remote())
        slots = round(cached_share * len(stored))
        self._cache = CacheState(stored[-slots:], slots)
        self._samples = self._sent_bytes = 0

    def work(self, seconds: float) -> None:
        deadline = time.perf_counter() + seconds
        while time.perf_counter() < deadline:
            (part,) = ray.get(self._shard.grant.remote([self._cache])).parts
            self._cache = self._cache._replace(held=part.held)
            errors = self._rng.random(len(part.keys), np.float32)
            self._shard.update_priorities.remote(Priorities(0, part.replay_id, part.keys, errors))
            self._samples += len(part.keys)
            self._sent_bytes += sum(map(len, (*part.arrivals, *part.misses.values())))
            self._sent_bytes += sum(v.nbytes for v in vars(part).values() if hasattr(v, "nbytes"))

    def read(self) -> Reading:
        reading = ray.get(self._shard.read.remote())
        return reading._replace(samples=self._samples, sent_bytes=self._sent_bytes)


def windows(work, read, options) -> list[Reading]:
    """What changed in each repeat, after half of one to settle."""
    work(options.seconds / 2)
    readings = [read()]
    for _ in range(options.repeats):
        work(options.seconds)
        readings.append(read())
    return [Reading(*change) for change in np.diff(readings, axis=0)]


def _rate(spans: list[Reading], counter: str) -> str:
    return median_and_spread([getattr(span, counter) / span.seconds for span in spans])


def _cpu_seconds(spans: list[Reading], counter: str) -> list[float]:
    return [span.cpu_seconds / getattr(span, counter) for span in spans]


def _microseconds(seconds: list[float]) -> str:
    return median_and_spread([1e6 * each for each in seconds], ".1f")


def inserts(options, figures: dict) -> None:
    def rows() -> Iterator[tuple]:
        usual = options.capacity
        cases = [("Pong", usual), (options.game, usual), (options.game, 10 * usual)]
        for game, capacity in dict.fromkeys(cases):
            with full_shard(game, capacity, _NEVER_WAIT) as (shard, grow):
                for actors in options.actors:
                    grow(actors)
                    spans = windows(time.sleep, lambda: ray.get(shard.read.remote()), options)
                    cpu = _cpu_seconds(spans, "transitions")
                    figures["insert_seconds"] = median(cpu)
                    label = game, f"{wire_bytes(game):,.0f}", f"{capacity:,}", f"{actors:,}"
                    yield *label, _rate(spans, "transitions"), _microseconds(cpu)

    print(
        "Inserts into one full, prioritised shard through Ray. The shard and the packets (random "
        f"play, 256 transitions each) are real. {SENDER_PROCESSES} processes stand for the actors, "
        "each with one insert in flight. Nothing is sampled. Beyond a million transitions, stored "
        "chunks share their bytes.\n"
    )
    header = ["Game", "Bytes a transition", "Replay", "Actors", "Transitions a second"]
    print_table([*header, "Shard's CPU µs a transition"], rows())


def sampling(options, figures: dict) -> None:
    def rows() -> Iterator[tuple]:
        for capacity in (options.capacity, 10 * options.capacity):
            with full_shard(options.game, capacity, _ALWAYS_WAIT) as (shard, grow):
                for actors in options.actors:
                    grow(actors)
                    for cached in (1.0, 0.1):
                        sampler = Sampler(shard, cached)
                        spans = windows(sampler.work, sampler.read, options)
                        cpu = _cpu_seconds(spans, "samples")
                        sent = median(span.sent_bytes / span.samples for span in spans)
                        figures["sample", cached] = median(cpu), sent
                        label = f"{capacity:,}", f"{actors:,}", f"{cached:.0%}"
                        yield *label, _rate(spans, "samples"), _microseconds(cpu), f"{sent:,.0f}"

    print(
        f"Sampling {options.game} from one full shard through Ray, four batches of 512 a draw, "
        "while every actor's insert waits at the gate. A stand-in learner returns random "
        "priorities and decodes nothing. Cached is the share of the replay that it claims to "
        "hold.\n"
    )
    header = ["Replay", "Actors", "Cached", "Samples a second", "Shard's CPU µs a sample"]
    print_table([*header, "Bytes a sample"], rows())


def together(options, figures: dict) -> None:
    def rows() -> Iterator[tuple]:
        with full_shard(options.game, options.capacity, 4) as (shard, grow):
            for actors in options.actors:
                grow(actors)
                sampler = Sampler(shard, 1.0)
                spans = windows(sampler.work, sampler.read, options)
                cpu = _microseconds(_cpu_seconds(spans, "transitions"))
                yield f"{actors:,}", _rate(spans, "transitions"), _rate(spans, "samples"), cpu

    print(
        f"Both at once, held by the gate to 4 samples per insert: {options.game}, a replay of "
        f"{options.capacity:,}, all of it cached, with the same stand-ins.\n"
    )
    header = ["Actors", "Transitions a second", "Samples a second"]
    print_table([*header, "Shard's CPU µs a transition and its samples"], rows())
