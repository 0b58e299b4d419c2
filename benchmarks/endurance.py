"""Memory over a long `qfleet train`, as a table. It can also pause the learner part of the way.

    python benchmarks/endurance.py --minutes 10 apex env.id=ALE/Pong-v5
    python benchmarks/endurance.py --minutes 34 --pause 31:33 benchmarks/soak.yaml

Memory is the proportional set size of the whole process tree, so Ray's object store, and with it
every queued message, counts once.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

import qfleet

COLUMNS = ["actor", "replay", "learner", "evaluator", "rest"]


def megabytes(trainer: psutil.Process, status) -> Counter:
    roles, used = {process.pid: process.role for process in status.processes}, Counter()
    for process in [trainer, *trainer.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            used[roles.get(process.pid, "rest")] += process.memory_full_info().pss / 1e6
    return used


def folder_megabytes(run: Path) -> float:
    total = 0
    for path in run.rglob("*"):
        with suppress(FileNotFoundError):
            total += path.stat().st_size
    return total / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--every", type=float, default=1, help="minutes between rows")
    parser.add_argument("--pause", default="0:0", help="FROM:TO, in minutes")
    parser.add_argument("train", nargs="+", help="the config and its overrides")
    arguments = parser.parse_args()
    pause_from, pause_to = map(float, arguments.pause.split(":"))

    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, "run")
        line = [sys.executable, "-m", "qfleet", "train", *arguments.train, "--out", str(run)]
        line.append(f"stop.seconds={arguments.minutes * 60}")
        trainer = psutil.Popen(line, stdout=subprocess.DEVNULL)
        heads = ["Minute", "Env steps", "Updates", "Replay size", *COLUMNS, "Total", "Run folder"]
        print("|", " | ".join(heads), "|\n" + "|---" * len(heads) + "|", flush=True)
        next_row, paused, peak = arguments.every, None, 0.0
        while trainer.poll() is None:
            time.sleep(2)
            if not (run / "status.json").exists():
                continue
            status = qfleet.read_status(run)
            minute = status.train_seconds / 60
            if status.state != "running":
                continue
            if paused is None and pause_from <= minute < pause_to:
                (paused,) = (psutil.Process(p.pid) for p in status.processes if p.role == "learner")
                paused.suspend()
            elif paused and minute >= pause_to:
                with suppress(psutil.NoSuchProcess):  # after a minute it is replaced
                    paused.resume()
                paused = None
            if minute >= next_row:
                next_row += arguments.every
                used = megabytes(trainer, status)
                peak = max(peak, used.total())
                cells = [minute, status.env_steps, status.updates, status.replay_size]
                cells += [*(used[role] for role in COLUMNS), used.total(), folder_megabytes(run)]
                print("|", " | ".join(f"{cell:,.0f}" for cell in cells), "|", flush=True)
        status = qfleet.read_status(run)

    print(
        f"\n{status.state}: {status.env_steps:,} env steps in {status.train_seconds:,.0f} s, "
        f"{status.samples_per_insert:.4f} samples per insert, restarts {status.restarts}. Replay "
        f"{status.replay_bytes / 1e6:,.0f} MB of a budget of "
        f"{status.replay_budget_bytes / 1e6:,.0f}, cache {status.cache_bytes / 1e6:,.0f} MB, "
        f"largest total {peak:,.0f} MB."
    )


if __name__ == "__main__":
    main()
