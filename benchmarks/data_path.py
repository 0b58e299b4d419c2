"""The data path: what an actor loses to it, what the replay stores, and how actors scale.

python benchmarks/data_path.py [actor] [replay] [scaling]
"""

import statistics
import sys
import tempfile
import time
from contextlib import closing

import numpy as np
import torch

import qfleet
from qfleet.capacity import machine
from qfleet.capacity.plan import check_env
from qfleet.fleets.on_ray.session import private_ray
from qfleet.runs.folder import RunFolder
from qfleet.settings.sources import load_config
from qfleet_actors.actor import Actor
from qfleet_actors.rollout import make_envs
from qfleet_core.agent import Agent
from qfleet_core.networks import QNetwork
from qfleet_core.precision import acting_dtype
from qfleet_core.weights import get_weights
from qfleet_replay.replay import Replay

GAMES = ["Pong", "Breakout", "SpaceInvaders", "Seaquest", "MsPacman"]
QUIET = {"eval": {"episodes": 1, "max_episode_steps": 1, "every_env_steps": 10**9}}


def collection_rate(config, overrides, seconds: float) -> float:
    """Env steps a second that reach the replay in a real run, after its first two seconds."""
    with tempfile.TemporaryDirectory() as run:
        qfleet.train(
            config, QUIET | overrides | {"stop.seconds": seconds + 2}, out=run, progress=False
        )
        rows = [row for row in RunFolder(run).history() if 2 <= row["train_seconds"] <= seconds + 2]
    times, steps = ([row[key] for row in rows] for key in ("train_seconds", "env_steps"))
    return statistics.linear_regression(times, steps).slope


def bare_rate(config, seconds: float) -> float:
    """Steps a second of the emulator and the network alone, on stacks that never change."""
    spec, count = check_env(config).spec, config.actors.envs_per_actor
    network = Agent(config.network, spec, count, dtype=acting_dtype(config)).network
    rng = np.random.default_rng(0)
    with closing(make_envs(config.env, spec, np.arange(count))) as envs, torch.inference_mode():
        frames, _ = envs.reset(seed=list(range(count)))
        stacks = torch.from_numpy(np.repeat(frames[:, None], spec.stack, 1))
        steps, started = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - started) < seconds:
            network(stacks)
            envs.step(rng.integers(spec.actions, size=count))
            steps += count
    return steps / elapsed


def actor() -> None:
    # Warm-up never ends, so the learner is idle and the limiter never holds the actor back.
    overrides = {"replay": {"capacity": 500_000, "warmup_transitions": 500_000}}
    print("| Game | Stepping and inference alone | One actor, into the replay | Share |")
    print("|---|---|---|---|")
    for game in ("Pong", "Seaquest"):
        settings = overrides | {"env.id": f"ALE/{game}-v5", "exploration.ladder_base": 1}
        config = load_config("apex", settings)
        before, real = bare_rate(config, 5), collection_rate("apex", settings, 15)
        bare = (before + bare_rate(config, 5)) / 2
        print(f"| {game} | {bare:,.0f} | {real:,.0f} | {real / bare:.0%} |", flush=True)


def random_packets(config, transitions: int):
    """Packets of random play. The network is tiny, since it does not choose the actions."""
    tiny = config.network.model_copy(update={"convolutions": ((1, 8, 8),), "hidden": ()})
    random = config.exploration.model_copy(update={"ladder_base": 1.0})
    config = config.model_copy(update={"network": tiny, "exploration": random})
    spec = check_env(config).spec
    with closing(Actor(config, spec, 0)) as player:
        player.load(get_weights(QNetwork(tiny, spec), 0))
        while transitions > 0:
            if packet := player.step():
                transitions -= len(packet.transitions)
                yield packet


def replay() -> None:
    print("| Game | Bytes a transition |\n|---|---|")
    sizes, capacity = [], 20_000
    for game in GAMES:
        settings = {"capacity": capacity, "warmup_transitions": 0}
        config = load_config("apex", {"env.id": f"ALE/{game}-v5", "replay": settings})
        shard = Replay(config, 10**9)
        for packet in random_packets(config, capacity):
            shard.insert(packet)
        sizes.append(shard.report().replay_bytes / shard.report().replay_size)
        print(f"| {game} | {sizes[-1]:,.0f} |", flush=True)
    print(f"| Mean | {statistics.fmean(sizes):,.0f} |")


def scaling() -> None:
    settings = {
        "env": {
            "id": "paced_worlds:Paced-v0",
            "kwargs": {"inner": "CartPole-v1", "seconds": 0.005},
        },
        "actors.envs_per_actor": 4,
        "replay.samples_per_insert": 4,
    }
    print("| Actors | Env steps a second | Times one actor |\n|---|---|---|")
    rates = {}
    for count in (1, 8):
        rates[count] = collection_rate("vector", settings | {"actors.count": count}, 12)
        print(f"| {count} | {rates[count]:,.0f} | {rates[count] / rates[1]:.1f} |", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    parts = {"actor": actor, "replay": replay, "scaling": scaling}
    with private_ray(machine.cores(), 500_000_000):
        for name in sys.argv[1:] or parts:
            parts[name]()
            print()
