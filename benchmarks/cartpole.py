"""CartPole: seconds of training until 20 greedy episodes first average 475, beside SB3.

python benchmarks/cartpole.py --peers .peers/bin/python

qfleet runs its `cartpole` preset through Ray, and Stable-Baselines3 the settings of its zoo. Both
evaluate at the preset's interval, inside the training time, and give up after 50,000 env steps.
A seed that gives up counts with the time that it had spent.
"""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from statistics import mean

from measuring import (
    add_peers_option,
    count,
    median_and_spread,
    options_parser,
    print_table,
    run_peer,
    run_qfleet,
)
from presets import Result
from qfleet.runs.folder import RunFolder
from qfleet.settings.sources import load_config

PASS_MARK, EPISODES, MOST_ENV_STEPS = 475, 20, 50_000


def train_qfleet(seed: int) -> Result:
    rules = f"eval.episodes={EPISODES} stop.score={PASS_MARK} stop.env_steps={MOST_ENV_STEPS}"
    with tempfile.TemporaryDirectory() as run:
        started = time.monotonic()
        run_qfleet("train", "cartpole", *rules.split(), f"seed={seed}", "--out", run)
        command_seconds = time.monotonic() - started
        status = RunFolder(run).status()
    return Result(status.eval_score, status.env_steps, status.train_seconds, command_seconds)


def train_sb3(python: str, torch_threads: int, seed: int) -> Result:
    rules = {
        "pass_mark": PASS_MARK,
        "episodes": EPISODES,
        "every_env_steps": load_config("cartpole", {}).eval.every_env_steps,
    }
    started = time.monotonic()
    result = run_peer(python, "sb3_cartpole.py", seed=seed, torch_threads=torch_threads, **rules)
    return Result(**result, command_seconds=time.monotonic() - started)


def seed_rows(trainers: dict[str, Callable[[int], Result]], seeds: int, results: dict):
    """Trains each seed with each trainer in turn, and adds to `results`."""
    for seed in range(seeds):
        for name, train in trainers.items():
            score, env_steps, train_seconds, command_seconds = result = train(seed)
            results[name].append(result)
            figures = f"{score:.1f} {env_steps:,} {train_seconds:.1f} {command_seconds:.1f}"
            yield name, seed, *figures.split()


def summary_rows(results: dict[str, list[Result]]):
    for name, runs in results.items():
        cells = [name, f"{sum(run.score >= PASS_MARK for run in runs)} of {len(runs)}"]
        for field in ("train_seconds", "command_seconds"):
            seconds = [getattr(run, field) for run in runs]
            ratio = mean(seconds) / mean(getattr(run, field) for run in results["qfleet"])
            cells += [f"{mean(seconds):.1f}", median_and_spread(seconds, ".1f"), f"{ratio:.2f}×"]
        yield cells


def main() -> None:
    parser = options_parser(__doc__)
    add_peers_option(parser)
    parser.add_argument("--seeds", type=count, default=10, help="how many seeds, from 0 (10)")
    parser.add_argument("--sb3-threads", type=count, default=1, help="SB3's torch threads (1)")
    options = parser.parse_args()

    trainers = {"qfleet": train_qfleet}
    if options.peers:
        trainers["Stable-Baselines3"] = partial(train_sb3, options.peers, options.sb3_threads)
    results = {name: [] for name in trainers}
    print_table(
        ["Trainer", "Seed", "Best evaluation", "Env steps", "Training, s", "Command, s"],
        seed_rows(trainers, options.seeds, results),
    )
    spread = ["Median (range)", "Mean over qfleet's"]
    print_table(
        [
            "Trainer",
            f"Reached {PASS_MARK}",
            "Training, mean s",
            *spread,
            "Command, mean s",
            *spread,
        ],
        summary_rows(results),
    )


if __name__ == "__main__":
    main()
