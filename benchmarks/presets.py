"""Trains presets with `qfleet train`, scores them on fresh episodes, and prints Markdown tables.

python benchmarks/presets.py acrobot mountaincar lunarlander
python benchmarks/presets.py cartpole --seeds 10
python benchmarks/presets.py minatar --seeds 3 --set env.id=MinAtar/SpaceInvaders-v1
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from qfleet import presets
from qfleet.run_folder import RunFolder


class Result(NamedTuple):
    score: float
    env_steps: float
    train_seconds: float
    command_seconds: float


def qfleet(*arguments: object) -> str:
    line = [sys.executable, "-m", "qfleet", *map(str, arguments)]
    done = subprocess.run(line, capture_output=True, text=True)
    if done.returncode:
        print(done.stderr, end="", file=sys.stderr)
        sys.exit(done.returncode)
    return done.stdout


def measure(train_arguments: list[str], run: Path, episodes: int) -> Result:
    started = time.monotonic()
    qfleet("train", *train_arguments, "--out", run)
    command_seconds = time.monotonic() - started
    status = RunFolder(run).status()
    scores = json.loads(qfleet("eval", run, "--episodes", episodes, "--json"))
    return Result(scores["mean"], status.env_steps, status.train_seconds, command_seconds)


def pass_mark(preset: str) -> float | None:
    found = re.search(r"Pass mark: (-?\d+)", presets.summary(preset))
    return float(found[1]) if found else None


def row(label: object, result: Result) -> str:
    return "| {} | {:.1f} | {:,.0f} | {:.1f} | {:.1f} |".format(label, *result)


def report(preset: str, options: argparse.Namespace, runs: Path) -> None:
    """Prints each seed's row as soon as it is known."""
    arguments = [preset, *options.set, *(["--serial"] if options.serial else [])]
    print(f"`qfleet train {' '.join(arguments)} seed=SEED`\n")
    print(f"| Seed | Mean of {options.episodes} episodes | Env steps | Training, s | Command, s |")
    print("|---|--:|--:|--:|--:|", flush=True)
    results = []
    for seed in range(options.first_seed, options.first_seed + options.seeds):
        run = runs / f"{preset}-{seed}"
        results.append(measure([*arguments, f"seed={seed}"], run, options.episodes))
        print(row(seed, results[-1]), flush=True)
    print(row("Mean", Result(*map(mean, zip(*results, strict=True)))), end="\n\n")
    if (mark := pass_mark(preset)) is not None:
        passed = sum(result.score >= mark for result in results)
        print(f"{passed} of {len(results)} seeds reached the pass mark of {mark:g}.\n")


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} should be at least 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("presets", nargs="+", choices=presets.names(), metavar="PRESET")
    parser.add_argument("--seeds", type=count, default=5, help="how many seeds (5)")
    parser.add_argument("--first-seed", type=int, default=0, help="where they start (0)")
    parser.add_argument("--episodes", type=count, default=100, help="fresh episodes a run (100)")
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="an override; repeatable"
    )
    parser.add_argument("--serial", action="store_true", help="train in one process, without Ray")
    parser.add_argument("--out", type=Path, help="keep the runs in this folder")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for preset in options.presets:
            report(preset, options, options.out or Path(scratch))


if __name__ == "__main__":
    main()
