"""Weights from the real learner, by way of the gate's receipts, into a crowd of actors."""

import copy
import itertools
import time
from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

import ray
from ray._private import internal_api

from measuring import median_and_spread, print_table
from qfleet.fleets.on_ray.shells import ActorShell, LearnerShell
from qfleet.fleets.on_ray.user_code import UserCode
from scale_replay import plan_of, start_shard

PUBLISHES_PER_SECOND = 4
PACKETS_PER_SECOND = 50
"""About what 50,000 samples a second come to, at 4 samples per insert."""


class Spent(NamedTuple):
    cpu_seconds: float
    times: int


class Publisher(LearnerShell):
    def start(self, plan, code) -> None:
        import torch

        super().start(plan, code)
        self._learner.step.compute_in(torch.bfloat16)  # as on a GPU

    def run(self, shard, seconds: float) -> Spent:
        self._shards, cpu = [shard], time.process_time()
        times = sum(bool(self.publish()) for _ in _ticks(PUBLISHES_PER_SECOND, seconds))
        return Spent(time.process_time() - cpu, times)

    def weights_bytes(self) -> int:
        sent = self._learner.for_actors(self._learner.weights())
        return sum(array.nbytes for array in sent.tensors().values())


class Loaders:
    """Stands for many actors, which share one network but each hold what a real one holds."""

    def __init__(self, plan) -> None:
        self._first = ActorShell()
        self._first.start(plan, UserCode.of(plan), 0, ())

    def become(self, actors: int, shard) -> None:
        self._shard = shard
        self._turns = itertools.cycle([copy.copy(self._first) for _ in range(actors)])

    def run(self, seconds: float) -> Spent:
        cpu, times = time.process_time(), 0
        for _ in _ticks(PACKETS_PER_SECOND, seconds):
            next(self._turns)._load(ray.get(self._shard.admit.remote(0, 0)).weights)
            times += 1
        return Spent(time.process_time() - cpu, times)


def _ticks(per_second: float, seconds: float) -> Iterator[None]:
    started = time.perf_counter()
    for tick in range(max(1, round(per_second * seconds))):
        time.sleep(max(0.0, started + tick / per_second - time.perf_counter()))
        yield


def _pinned_bytes() -> int:
    stats = internal_api.get_memory_info_reply(ray._private.state.state).store_stats
    return stats.object_store_bytes_primary_copy


def _milliseconds(spent: tuple[Spent, ...]) -> str:
    return median_and_spread([1e3 * each.cpu_seconds / each.times for each in spent], ".1f")


def weights(options, figures: dict) -> None:
    plan = plan_of(options.game)
    learner = ray.remote(num_cpus=0)(Publisher).remote()
    loaders = ray.remote(num_cpus=0)(Loaders).remote(plan)
    ray.get(learner.start.remote(plan, UserCode.of(plan)))
    shard = start_shard(plan)
    figures["weights_bytes"] = ray.get(learner.weights_bytes.remote())

    def run(seconds: float) -> list[Spent]:
        return ray.get([learner.run.remote(shard, seconds), loaders.run.remote(seconds)])

    def rows() -> Iterator[tuple]:
        for actors in options.actors:
            ray.get([loaders.become.remote(actors, shard), learner.run.remote(shard, 0)])
            # Until every actor has had a turn.
            run(max(options.seconds / 2, actors / PACKETS_PER_SECOND - options.seconds))
            spans = [(*run(options.seconds), _pinned_bytes()) for _ in range(options.repeats)]
            published, loaded, pinned = zip(*spans, strict=True)
            pinned_mb = f"{median(pinned) / 1e6:,.0f}"
            yield f"{actors:,}", _milliseconds(published), _milliseconds(loaded), pinned_mb

    print(
        f"Weights of {figures['weights_bytes'] / 1e6:.1f} MB, published {PUBLISHES_PER_SECOND} "
        f"times a second by the real learner. One process stands for the actors, which between "
        f"them take {PACKETS_PER_SECOND} receipts a second from the real gate and load what each "
        "names. All is on one machine: transfers between nodes, and Ray's accounts of many "
        "borrowing processes, are not measured.\n"
    )
    header = ["Actors", "Learner's CPU ms a publish", "Actor's CPU ms a packet"]
    print_table([*header, "MB pinned in the object store"], rows())
    for process in (learner, loaders, shard):
        ray.kill(process)
