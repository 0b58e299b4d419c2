"""Trains presets with `qfleet train`, scores them on fresh episodes, and prints Markdown tables.

python benchmarks/presets.py acrobot mountaincar lunarlander
python benchmarks/presets.py cartpole --seeds 10
python benchmarks/presets.py minatar --seeds 3 --set env.id=MinAtar/SpaceInvaders-v1
"""

import json
import re
import tempfile
import time
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

from measuring import add_set_option, count, options_parser, print_table, run_qfleet
from qfleet.runs.folder import RunFolder
from qfleet.settings import presets


class Result(NamedTuple):
    score: float
    env_steps: float
    train_seconds: float
    command_seconds: float


def measure(train_arguments: list[str], run: Path, episodes: int) -> Result:
    started = time.monotonic()
    run_qfleet("train", *train_arguments, "--out", run)
    command_seconds = time.monotonic() - started
    status = RunFolder(run).status()
    scores = json.loads(run_qfleet("eval", run, "--episodes", episodes, "--json"))
    return Result(scores["mean"], status.env_steps, status.train_seconds, command_seconds)


def pass_mark(preset: str) -> float | None:
    found = re.search(r"Pass mark: (-?\d+)", presets.summary(preset))
    return float(found[1]) if found else None


def cells(result: Result) -> list[str]:
    return list(map(format, result, (".1f", ",.0f", ".1f", ".1f")))


def report(preset: str, settings: list[str], seeds: range, episodes: int, runs: Path) -> None:
    """Prints each seed's row as soon as it is known."""
    arguments, results = [preset, *settings], []

    def rows():
        for seed in seeds:
            results.append(
                measure([*arguments, f"seed={seed}"], runs / f"{preset}-{seed}", episodes)
            )
            yield seed, *cells(results[-1])
        for name, middle in (("Mean", mean), ("Median", median)):
            yield name, *cells(Result(*map(middle, zip(*results, strict=True))))

    print(f"`qfleet train {' '.join(arguments)} seed=SEED`\n")
    header = ["Seed", f"Mean of {episodes} episodes", "Env steps", "Training, s", "Command, s"]
    print_table(header, rows())
    if (mark := pass_mark(preset)) is not None:
        passed = sum(result.score >= mark for result in results)
        print(f"{passed} of {len(results)} seeds reached the pass mark of {mark:g}.\n")


def main() -> None:
    parser = options_parser(__doc__)
    parser.add_argument("presets", nargs="+", choices=presets.names(), metavar="PRESET")
    parser.add_argument("--seeds", type=count, default=5, help="how many seeds (5)")
    parser.add_argument("--first-seed", type=int, default=0, help="where they start (0)")
    parser.add_argument("--episodes", type=count, default=100, help="fresh episodes a run (100)")
    add_set_option(parser)
    parser.add_argument("--serial", action="store_true", help="train in one process, without Ray")
    parser.add_argument("--out", type=Path, help="keep the runs in this folder")
    options = parser.parse_args()
    settings = options.set + ["--serial"] * options.serial
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    with tempfile.TemporaryDirectory() as scratch:
        for preset in options.presets:
            report(preset, settings, seeds, options.episodes, options.out or Path(scratch))


if __name__ == "__main__":
    main()
