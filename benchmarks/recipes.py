"""Whether the published recipes learn: `dqn` beside Dopamine's curve, and `apex` sized for a CPU.

python benchmarks/recipes.py dqn --out recipes --picture dqn.png
python benchmarks/recipes.py apex --out recipes

Runs are serial, on one thread, and kept in --out. The same command resumes them.
"""

import json
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from measuring import options_parser, print_table, run_qfleet
from qfleet.results.reporting import charts
from qfleet.runs.folder import RunFolder

SETTINGS = {
    "dqn": {
        "env.id": "ALE/Breakout-v5",
        "exploration.epsilon.env_steps": 250_000,
        "learner.learning_rate": 6.25e-5,
        "stop.env_steps": 500_000,
    },
    "apex": {
        "env.id": "ALE/MsPacman-v5",
        "learner.batch_size": 32,
        "learner.target_period_updates": 250,
        "replay.warmup_transitions": 5000,
        "stop.env_steps": 400_000,
    },
}
DOPAMINE = {(0, 0): 1.7, (250_000, 500_000): 7.1, (750_000, 1_000_000): 18.5}
"""Random play, then its DQN's mean training score on Breakout between these steps, over five seeds.
From google/dopamine's baselines (Apache-2.0)."""


def dqn(run: Path, options) -> None:
    rows = [row for row in RunFolder(run).history() if row["train_score"] is not None]
    keys = "env_steps", "episodes", "train_score"
    steps, episodes, scores = np.array([[row[key] for key in keys] for row in rows]).T
    # Each row's score is that of the last 100 games, so a rising curve reads a little low.
    ours = np.average(scores, weights=np.diff(episodes, prepend=0) * (steps > 250_000))
    published = DOPAMINE[250_000, 500_000]
    header = ["Breakout", "Mean training score, steps 250,000 to 500,000"]
    print_table(header, [("`dqn`", f"{ours:.1f}"), ("Dopamine's DQN", published)])
    if not options.picture:
        return
    with charts.style():
        figure = Figure(figsize=(5.6, 3.5), layout="constrained")
        axes = figure.add_subplot(title="DQN on Breakout: training score", xlabel="env steps")
        axes.plot(steps, scores, color=charts.COLOURS[0], label="dqn, over the last 100 games")
        middles, spans = [sum(ends) / 2 for ends in DOPAMINE], [(b - a) / 2 for a, b in DOPAMINE]
        label, colour = "Dopamine, over each bar's steps", charts.COLOURS[1]
        axes.errorbar(middles, DOPAMINE.values(), xerr=spans, fmt="o:", color=colour, label=label)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.set_ylim(bottom=0)
        axes.legend(loc="upper left")
        figure.savefig(options.picture, dpi=130)


def apex(run: Path, _) -> None:
    found = json.loads(run_qfleet("eval", run, "--policy", "latest", "--episodes", 30, "--json"))
    ours = "{:,.0f} ({:,.0f} to {:,.0f})".format(found["mean"], *found["interval"])
    random = f"{found['human_normalised']['random_score']:,.0f}"
    header = ["Ms. Pac-Man", "Score on 30 fresh games (95% interval)"]
    print_table(header, [("`apex`", ours), ("Random play", random)])


def main() -> None:
    parser = options_parser(__doc__)
    parser.add_argument("recipe", choices=SETTINGS)
    parser.add_argument("--seed", type=int, default=0, help="of training (0)")
    parser.add_argument("--out", type=Path, required=True, help="the folder for runs")
    parser.add_argument("--picture", type=Path, help="where to draw dqn's curve")
    options = parser.parse_args()
    run = options.out / f"{options.recipe}{options.seed}"
    settings = SETTINGS[options.recipe] | {"learner.threads": 1, "seed": options.seed}
    overrides = [f"{key}={value}" for key, value in settings.items()]
    run_qfleet("train", options.recipe, *overrides, "--serial", "--out", run)
    {"dqn": dqn, "apex": apex}[options.recipe](run, options)


if __name__ == "__main__":
    main()
