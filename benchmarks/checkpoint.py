"""Checkpoints of a replay that holds a million Atari transitions: size, cost and restore time.

    python benchmarks/checkpoint.py

To spare an hour of play, the replay is filled with 50,000 transitions of Seaquest at random,
repeated. Each chunk is stored and compressed alone, so repeats cost as much as new ones.
"""

import itertools
import statistics
import tempfile
import time
from pathlib import Path

import qfleet
from data_path import QUIET, random_packets
from qfleet.capacity.plan import check_env
from qfleet.runs.checkpoints import Checkpoints, Model, Progress
from qfleet.runs.folder import RunFolder
from qfleet.runs.lease import Lease
from qfleet.settings.sources import load_config
from qfleet_core import config_text
from qfleet_learner.learner import Learner
from qfleet_replay import snapshots
from qfleet_replay.replay import Replay

TRANSITIONS = 1_000_000
SETTINGS = QUIET | {"env.id": "ALE/Seaquest-v5", "replay.capacity": TRANSITIONS}
STRETCH_SECONDS = 40


def fill(run: Path) -> None:
    config, folder = load_config("apex", SETTINGS), RunFolder(run)
    shard, packets = Replay(config, 10**10), list(random_packets(config, 50_000))
    for packet in itertools.cycle(packets):
        if len(shard.store.keys) == TRANSITIONS:
            break
        shard.insert(packet)
    model = Model(Learner(config, check_env(config).spec).state(), None)
    Lease(folder.storage, 1, print).close()
    folder.write("config.yaml", config_text.dump(config).encode())
    started = time.perf_counter()
    files = [snapshots.snapshot(shard, 0)]
    Checkpoints(folder, 1, 2, print).save(Progress(env_steps=TRANSITIONS), model, files)
    size = sum(path.stat().st_size for path in run.rglob("*") if path.is_file())
    print(f"Whole checkpoint: {size / 1e6:,.0f} MB, in {time.perf_counter() - started:.1f} s")


def resume(run: Path, every_seconds: float) -> tuple[float, float]:
    """The seconds until training goes on, and the env steps a second from then."""
    started, seen = time.perf_counter(), []

    def watch(status) -> bool:
        if status.state == "running":
            seen.append((time.perf_counter(), status))
        return bool(seen) and time.perf_counter() - seen[0][0] > STRETCH_SECONDS + 5

    settings = SETTINGS | {"checkpoint.every_seconds": every_seconds}
    qfleet.train("apex", settings, out=run, callback=watch, progress=False)
    assert seen[0][1].replay_size == TRANSITIONS
    steady = [(at, status.env_steps) for at, status in seen if at > seen[0][0] + 5]
    return seen[0][0] - started, statistics.linear_regression(*zip(*steady, strict=True)).slope


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        fill(run := Path(scratch, "run"))
        print("| Checkpoints | From `train` to training (s) | Env steps a second |\n|---|---|---|")
        # Six times as often as the default, so that the cost stands out from the noise.
        for every in (10**6, 10, 10**6, 10):
            restore, rate = resume(run, every)
            label = "every 10 s" if every == 10 else "none"
            print(f"| {label} | {restore:.1f} | {rate:,.0f} |", flush=True)
