"""`qfleet check`'s memory forecast, beside the peak of the run itself.

    python benchmarks/memory_forecast.py [CASE ...] [--set KEY=VALUE ...]

Each case trains on a private Ray until its replay has been full for a while, with evaluations and
checkpoints on the way. The peak is the greatest sum of PSS over the trainer and every process below
it, so it needs Linux. The cases need up to 12 GB. Exit 1 means a ratio outside 1 to 1.5.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from measuring import options_parser, print_table, run_qfleet

NOISE = "env.id=memory_worlds:Noise"
CASES = {
    "floats": (
        f"vector {NOISE} env.kwargs.shape=[100000] env.kwargs.dtype=float32 replay.capacity=3072 "
        "replay.samples_per_insert=1 stop.env_steps=7000 eval.every_env_steps=2000"
    ),
    "pictures": (
        f"pixels {NOISE} env.kwargs.shape=[512,512,3] env.kwargs.dtype=uint8 replay.capacity=1024 "
        "actors.envs_per_actor=4 network.hidden=[64] learner.batch_size=32 "
        "replay.warmup_transitions=500 replay.samples_per_insert=0.5 stop.env_steps=2500 "
        "eval.every_env_steps=500"
    ),
    "atari": (
        "apex env.id=ALE/Breakout-v5 actors.count=2 replay.capacity=100000 "
        "replay.warmup_transitions=20000 replay.samples_per_insert=0.1 stop.env_steps=120000 "
        "eval.every_env_steps=40000"
    ),
}
BRISK = ["checkpoint.every_seconds=10", "eval.max_episode_steps=10", "metrics.port=null"]
SHELLS = ("Learner", "Replay", "Evaluator", "Actor")


def memory_by_role(trainer: psutil.Process) -> Counter[str]:
    used = Counter[str]()
    with suppress(psutil.Error):
        for process in (trainer, *trainer.children(recursive=True)):
            with suppress(psutil.Error):
                title = " ".join(process.cmdline()[:1])
                role = next((shell for shell in SHELLS if f"{shell}Shell" in title), "Ray")
                used["Supervisor" if process == trainer else role] += process.memory_full_info().pss
    return used


def watch(settings: list[str]) -> tuple[int, Counter[str]]:
    """The peak of a whole run, and of each role by itself."""
    peak, peaks = 0, Counter[str]()
    with tempfile.TemporaryDirectory() as run, tempfile.TemporaryFile("w+") as printed:
        command = [sys.executable, "-m", "qfleet", "train", *settings, "--out", run]
        with subprocess.Popen(command, stdout=printed, stderr=printed) as trainer:
            while trainer.poll() is None:
                used = memory_by_role(psutil.Process(trainer.pid))
                peak, peaks = max(peak, used.total()), peaks | used
                time.sleep(0.1)
        if trainer.returncode:
            printed.seek(0)
            sys.exit(printed.read())
        status = json.loads(Path(run, "status.json").read_text())
    if status["replay_size"] >= status["env_steps"] or not status["updates"]:
        sys.exit("The run must overfill its replay and train. Raise stop.env_steps.")
    return peak, peaks


def main() -> None:
    parser = options_parser(__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides")
    options = parser.parse_args()
    if unknown := set(options.cases) - CASES.keys():
        parser.error(f"{unknown.pop()} is not a case")
    os.chdir(Path(__file__).parent)
    roles, ratios = (*SHELLS, "Supervisor", "Ray"), []

    def row(name: str) -> list[str]:
        settings = [*CASES[name].split(), *BRISK, *options.set]
        checkup = json.loads(run_qfleet("check", *settings, "--seconds", 0.01, "--json"))
        forecast = checkup["replay_bytes"] + checkup["other_bytes"]
        peak, peaks = watch(settings)
        ratios.append(forecast / peak)
        figures = (forecast / 1e9, peak / 1e9, ratios[-1], *(peaks[role] / 1e9 for role in roles))
        return [name, *(f"{figure:.2f}" for figure in figures)]

    header = ["Case", "Forecast, GB", "Peak, GB", "Ratio", *roles]
    print_table(header, map(row, options.cases or CASES))
    sys.exit(not all(1 <= ratio <= 1.5 for ratio in ratios))


if __name__ == "__main__":
    main()
