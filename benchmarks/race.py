"""A picture of score against minutes on one Atari game, beside Stable-Baselines3's DQN and PPO.

python benchmarks/race.py --peers .peers/bin/python --out games --picture race.png

The three train one after another, each with the whole machine. qfleet's run is that of games.py,
and results are kept in --out. A score is the mean of the last 100 training games.
"""

import os
from functools import partial
from pathlib import Path
from unittest import mock

from matplotlib.figure import Figure

from atari import KEEP_MEMORY
from games import add_run_options, trained
from measuring import add_peers_option, kept, options_parser, print_table, run_peer
from qfleet.capacity import machine
from qfleet.results.reporting import charts
from qfleet.runs.folder import RunFolder
from qfleet_actors import atari
from qfleet_actors.envs import find_env

Curve = list[list[float]]
"""Rows of seconds, env steps and score."""


def peer_curve(algorithm: str, run: RunFolder, options) -> Curve:
    config = run.config()
    standard = config.env.model_copy(update={"kwargs": {}})  # the peers' network wants 84×84
    work = {
        "algorithm": algorithm,
        "ale": atari.settings(find_env(standard.id), standard),
        "envs": 8,
        "emulator_threads": machine.cores(),
        "torch_threads": machine.cores(),
        "warmup_transitions": config.warmup_transitions,
        "seconds": options.seconds,
        "seed": options.seed,
    }
    with mock.patch.dict(os.environ, KEEP_MEMORY):
        return run_peer(options.peers, "sb3_race.py", **work)


def draw(curves: dict[str, Curve], title: str, picture: Path) -> None:
    with charts.style():
        figure = Figure(figsize=(5.6, 3.5), layout="constrained")
        axes = figure.add_subplot(title=title, xlabel="minutes of training")
        for (name, curve), colour in zip(curves.items(), charts.COLOURS, strict=False):
            seconds, _, scores = zip(*curve, strict=True)
            axes.plot([s / 60 for s in seconds], scores, color=colour, linewidth=2.2, label=name)
        axes.set(xlim=(0, None), ylabel="mean of the last 100 training games")
        axes.legend(loc="upper left")
        figure.savefig(picture, dpi=150)


def main() -> None:
    parser = options_parser(__doc__)
    parser.add_argument("--game", default="Breakout", help="which (Breakout)")
    parser.add_argument("--picture", type=Path, required=True, help="the file to draw")
    add_run_options(parser)
    add_peers_option(parser)
    options = parser.parse_args()
    path = trained(options.game, options)
    run, keys = RunFolder(path), ("train_seconds", "env_steps", "train_score")
    rows = [[row[key] for key in keys] for row in run.history() if row["train_score"] is not None]
    curves = {"qfleet": [row for row in rows if row[0] <= options.seconds]}
    for algorithm in ("PPO", "DQN") if options.peers else ():
        file = path.with_name(f"{path.name}-{algorithm}.json")
        measure = partial(peer_curve, algorithm, run, options)
        curves[f"Stable-Baselines3 {algorithm}"] = kept(file, measure)
    ends = ((name, f"{curve[-1][2]:,.1f}", f"{curve[-1][1]:,}") for name, curve in curves.items())
    print_table(["Trainer", "Training score at the end", "Env steps"], ends)
    draw(curves, f"{options.game} on {machine.cores()} CPU cores", options.picture)


if __name__ == "__main__":
    main()
