"""Pong end to end: env steps a second beside Stable-Baselines3, RLlib and the machine's limit.

python benchmarks/atari.py --peers .peers/bin/python
python benchmarks/atari.py --peers .peers/bin/python --variants --repeats 1
python benchmarks/atari.py --samples-per-insert 8 --seconds 30

Every side does the work of the `dqn` preset at batch 256: the same emulator and preprocessing, 16
games, the Nature network, plain DQN, and Adam with clipping, with ε = 0.01 and no evaluation. The
peers offer only float32 on a CPU, so one row patches bfloat16 into Stable-Baselines3.
The limit is every core doing nothing but qfleet's stepping, inference and updates. All cores that
this process may use are used: choose them with taskset.
"""

import multiprocessing
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import linear_regression, median
from typing import NamedTuple
from unittest import mock

import torch

from data_path import QUIET, bare_rate
from measuring import (
    add_peers_option,
    count,
    median_and_spread,
    options_parser,
    print_table,
    run_peer,
    run_qfleet,
)
from qfleet.capacity import machine
from qfleet.capacity.plan import check_env
from qfleet.runs.folder import RunFolder
from qfleet.settings.sources import load_config
from qfleet_actors import atari
from qfleet_actors.envs import find_env
from qfleet_core.config import Config
from qfleet_learner.feed import Batch
from qfleet_learner.learner import Learner

WORK = {
    "exploration.epsilon": 0.01,
    "replay.capacity": 100_000,
    "replay.warmup_transitions": 1024,
    "learner.batch_size": 256,
    "learner.device": "cpu",
    **{f"eval.{key}": value for key, value in QUIET["eval"].items()},
}
PRECISIONS = {"qfleet": {}, "qfleet, float32": {"learner.precision": "float32"}}
TWO_ACTORS = {"actors.count": 2, "learner.threads": 2}
"""At 1 sample per insert one actor is the bottleneck. SB3 gains nothing from more games."""
KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(10**9), "MALLOC_TRIM_THRESHOLD_": str(10**9)}
"""For the peers and the limit: stops glibc from giving back a batch's memory after each update."""
COLUMNS = ["Updates", "Env steps/s", "× float32 peer", "× bfloat16 peer", "Of limit", "Per insert"]


@dataclass
class Peer:
    script: str
    settings: dict[str, int] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)


PEERS = {
    "Stable-Baselines3": Peer("sb3_atari.py"),
    "Stable-Baselines3, patched": Peer("sb3_atari.py", {"bfloat16": True}),
    "RLlib": Peer("rllib_atari.py", {"remote_runners": 0}),
}
# Whether these help depends on how threads share the cores, so --variants tries them.
VARIANTS = {
    "Stable-Baselines3, idle threads sleep": Peer(
        "sb3_atari.py", environment={"OMP_WAIT_POLICY": "PASSIVE"}
    ),
    "Stable-Baselines3, one emulator thread": Peer("sb3_atari.py", {"emulator_threads": 1}),
    "RLlib, remote runner": Peer("rllib_atari.py", {"remote_runners": 1}),
}


class Rate(NamedTuple):
    env_steps_per_second: float
    samples_per_insert: float
    """By the trainer's own counters."""
    method: str = "float32"
    """How its updates were computed."""


def steady_rate(points: Sequence[Sequence[float]], samples_per_insert: int) -> Rate:
    """The rate of a trace of (seconds, env steps, samples trained).

    Steps arrive in bursts and may run ahead of training, so only those trained for are counted.
    """
    seconds, env_steps, samples = zip(*points, strict=True)
    trained = linear_regression(seconds, samples).slope
    collected = linear_regression(seconds, env_steps).slope
    return Rate(trained / samples_per_insert, trained / collected)


def qfleet_rate(overrides: dict, seconds: float) -> Rate:
    # After warm-up the actor builds a lead of some 5,000 samples' worth of steps. While it does,
    # the rate reads low and fewer samples per insert are counted than were asked for.
    ratio = overrides["replay.samples_per_insert"]
    start = 2 + 8 / ratio
    end = start + seconds
    settings = [f"{key}={value}" for key, value in (overrides | {"stop.seconds": end}).items()]
    with tempfile.TemporaryDirectory() as run:
        run_qfleet("train", "dqn", *settings, "--out", run)
        rows, method = RunFolder(run).history(), RunFolder(run).status().update_method
    points = [
        (row["train_seconds"], row["env_steps"], row["samples"])
        for row in rows
        if row["samples"] and start <= row["train_seconds"] <= end
    ]
    return steady_rate(points, ratio)._replace(method=method)


def peer_rate(python: str, peer: Peer, config: Config, seconds: float) -> Rate:
    """Runs a peer on the work that `config` describes."""
    learner, ratio = config.learner, round(config.samples_per_insert)
    work = {
        "ale": atari.settings(find_env(config.env.id), config.env),
        "envs": config.actors.envs_per_actor,
        "epsilon": config.exploration.epsilon.end,
        "capacity": config.replay.capacity,
        "warmup_transitions": config.warmup_transitions,
        "samples_per_insert": ratio,
        "batch_size": learner.batch_size,
        "learning_rate": learner.learning_rate.end,
        "adam_epsilon": learner.adam_epsilon,
        "max_gradient_norm": learner.max_gradient_norm,
        "target_period_env_steps": learner.target_period_updates * learner.batch_size // ratio,
        "torch_threads": machine.cores(),
        "emulator_threads": machine.cores(),
        "bfloat16": False,
    }
    with mock.patch.dict(os.environ, KEEP_MEMORY | peer.environment):
        points = run_peer(python, peer.script, seconds=seconds, **work | peer.settings)
    method = "bfloat16" if peer.settings.get("bfloat16") else "float32"
    return steady_rate(points, ratio)._replace(method=method)


def update_rate(config: Config, seconds: float) -> float:
    """Samples a second of the update step alone, on a batch that never changes."""
    spec, size = check_env(config).spec, config.learner.batch_size
    now, later = torch.randint(256, (2, size, *spec.stack_shape), dtype=torch.uint8)
    actions, discounts = torch.randint(spec.actions, (size,)), torch.full((size,), 0.99)
    batch = Batch(now, actions, torch.randn(size), discounts, later, None)
    learner = Learner(config, spec)
    learner.prepare(batch)
    step, learning_rate = learner.step, config.learner.learning_rate.end
    for _ in range(3):
        step(batch, learning_rate)
    samples, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds:
        step(batch, learning_rate)
        samples += size
    return samples / elapsed


def core_rates(overrides: dict, seconds: float) -> tuple[float, float]:
    torch.set_num_threads(1)
    config = load_config("dqn", overrides)
    return bare_rate(config, seconds), update_rate(config, seconds)


class Limit(NamedTuple):
    """What all cores together do in a second, if they only act or only update."""

    env_steps: float
    samples: float

    @classmethod
    def measure(cls, overrides: dict, seconds: float) -> "Limit":
        """Runs one single-threaded process on each core, all at once."""
        cores = machine.cores()
        with (
            mock.patch.dict(os.environ, KEEP_MEMORY),
            multiprocessing.get_context("spawn").Pool(cores) as pool,
        ):
            each = pool.starmap(core_rates, [(overrides, seconds)] * cores, chunksize=1)
        return cls(*map(sum, zip(*each, strict=True)))

    def env_steps_per_second(self, samples_per_insert: int) -> float:
        return 1 / (1 / self.env_steps + samples_per_insert / self.samples)


def rate_rows(
    rates: dict[str, list[Rate]], limits: dict[str, list[Limit]], samples_per_insert: int
) -> Iterator[tuple[str, ...]]:
    speeds = {name: [rate.env_steps_per_second for rate in runs] for name, runs in rates.items()}
    methods = {name: " or ".join(sorted({r.method for r in runs})) for name, runs in rates.items()}
    allowed = {
        name: [limit.env_steps_per_second(samples_per_insert) for limit in runs]
        for name, runs in limits.items()
    }

    def over_fastest_peer(speed: list[float], method: str) -> str:
        peers = [name for name in speeds if methods[name] == method and "qfleet" not in name]
        fastest = max((median(speeds[name]) for name in peers), default=None)
        return f"{median(speed) / fastest:.2f}" if fastest else ""

    def figures(speed: list[float]) -> list[str]:
        ratios = (over_fastest_peer(speed, method) for method in ("float32", "bfloat16"))
        return [median_and_spread(speed), *ratios]

    for name, speed in speeds.items():
        limit = allowed["qfleet, float32" if methods[name] == "float32" else "qfleet"]
        counted = median_and_spread([rate.samples_per_insert for rate in rates[name]], ".2f")
        yield name, methods[name], *figures(speed), f"{median(speed) / median(limit):.0%}", counted
    for name, speed in allowed.items():
        yield f"The limit of {name}", methods[name], *figures(speed), "", ""


def main() -> None:
    parser = options_parser(__doc__)
    add_peers_option(parser)
    parser.add_argument("--seconds", type=count, default=10, help="of each measurement (10)")
    parser.add_argument("--repeats", type=count, default=3, help="of each measurement (3)")
    parser.add_argument("--rllib-repeats", type=count, default=1, help="it starts slowly (1)")
    parser.add_argument("--samples-per-insert", type=count, nargs="+", default=[1, 8], metavar="N")
    parser.add_argument("--variants", action="store_true", help="try more settings of the peers")
    options = parser.parse_args()
    if options.seconds < 4:
        parser.error(f"--seconds {options.seconds} is too short for a steady rate: give 4 or more")
    peers = (PEERS | VARIANTS if options.variants else PEERS) if options.peers else {}

    # Each repeat measures everything, so that a drift in the machine's speed touches all alike.
    limits = defaultdict(list)
    rates = {ratio: defaultdict(list) for ratio in options.samples_per_insert}
    for repeat in range(options.repeats):
        for name, precision in PRECISIONS.items():
            limits[name].append(Limit.measure(WORK | precision, options.seconds / 4))
        for ratio, measured in rates.items():
            work = WORK | {"replay.samples_per_insert": ratio}
            for name, precision in PRECISIONS.items():
                measured[name].append(qfleet_rate(work | precision, options.seconds))
                if ratio == 1:
                    two = qfleet_rate(work | precision | TWO_ACTORS, options.seconds)
                    measured[f"{name}, two actors"].append(two)
            config = load_config("dqn", work)
            for name, peer in peers.items():
                if repeat < options.rllib_repeats or not name.startswith("RLlib"):
                    measured[name].append(peer_rate(options.peers, peer, config, options.seconds))

    print(f"Cores: {machine.cores()}. Median (least to greatest) of the repeats.\n")
    for ratio, measured in rates.items():
        print_table([f"Pong, {ratio} per insert", *COLUMNS], rate_rows(measured, limits, ratio))
    print_table(
        ["Behind the limit", "Stepping and inference alone, steps/s", "Updates alone, samples/s"],
        ([name, *map(median_and_spread, zip(*runs, strict=True))] for name, runs in limits.items()),
    )


if __name__ == "__main__":
    main()
