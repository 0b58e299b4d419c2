"""Plots what experience replay, the target network and reward clipping are each worth.

    python examples/ablation.py --out ablation.png

The agent is plain DQN, with one of the three switched off at a time. The world is CartPole scored
like an arcade game, at 100 points a step: on CartPole's own rewards clipping would change nothing.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from matplotlib.figure import Figure

import qfleet
from qfleet.runs.folder import RunFolder

POINTS_PER_STEP = 100
FRESH_EPISODES = 100

DQN = {
    "env": {"id": "ArcadeCartPole-v0", "clip_rewards": True},
    "actors": {"envs_per_actor": 8, "chunk_steps": 8},
    "exploration": {"epsilon": {"start": 1.0, "end": 0.05, "env_steps": 10_000}},
    "network": {"hidden": [64, 64], "standardise_observations": False, "scale_values": False},
    "learner": {"batch_size": 32, "double": False, "learning_rate": 1e-3},
    "eval": {"episodes": 10, "every_env_steps": 2000},
    "metrics": {"port": None},
}

VARIANTS = {
    "DQN": {},
    "No replay": {"replay.enabled": False},
    "No target network": {"learner.target_network": False},
    "No reward clipping": {"env.clip_rewards": False},
}


def arcade_cartpole() -> gym.Env[Any, Any]:
    return gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda _: POINTS_PER_STEP)


gym.register("ArcadeCartPole-v0", arcade_cartpole)


class Trial(NamedTuple):
    """One run. Scores are in steps that the pole stayed up."""

    env_steps: list[int]
    scores: list[float]
    fresh_score: float


def run_trial(overrides: dict[str, Any]) -> Trial:
    with tempfile.TemporaryDirectory() as run:
        qfleet.train(DQN, overrides, out=run, serial=True, progress=False)
        history = [row for row in RunFolder(run).history() if row["evaluations"]]
        fresh = qfleet.evaluate(run, "latest", episodes=FRESH_EPISODES)
    return Trial(
        [row["env_steps"] for row in history],
        [row["last_eval_score"] / POINTS_PER_STEP for row in history],
        fresh.mean / POINTS_PER_STEP,
    )


def plot(results: dict[str, list[Trial]]) -> Figure:
    figure = Figure(figsize=(11, 3.2), layout="constrained")
    panels = figure.subplots(1, len(results), sharex=True, sharey=True)
    for index, (panel, (name, trials)) in enumerate(zip(panels, results.items(), strict=True)):
        colour = f"C{index}"
        for trial in trials:
            panel.plot(trial.env_steps, trial.scores, color=colour, alpha=0.3, linewidth=1)
        grid = np.linspace(max(t.env_steps[0] for t in trials), trials[0].env_steps[-1], 50)
        curves = [np.interp(grid, trial.env_steps, trial.scores) for trial in trials]
        panel.plot(grid, np.mean(curves, axis=0), color=colour, linewidth=2.5)
        panel.set(title=name, xlabel="Environment steps", xlim=(0, grid[-1]), ylim=(0, 515))
        panel.xaxis.set_major_formatter(lambda steps, _: f"{steps / 1000:g}k")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("Steps balanced in evaluation")
    figure.suptitle(f"CartPole at {POINTS_PER_STEP} points a step: each seed, and their mean")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seeds", type=int, default=5, help="runs of each variant (5)")
    parser.add_argument("--steps", type=int, default=60_000, help="env steps a run (60000)")
    parser.add_argument("--out", type=Path, default="ablation.png", help="the plot (ablation.png)")
    options = parser.parse_args()
    if min(options.seeds, options.steps) < 1:
        parser.error("--seeds and --steps should be at least 1")
    options.out.parent.mkdir(parents=True, exist_ok=True)

    print(f"Steps balanced by the final policy, over {FRESH_EPISODES} fresh episodes\n")
    print("| Variant | Mean | Each seed |\n|---|--:|---|")
    results = {}
    for name, switch in VARIANTS.items():
        overrides = {**switch, "stop.env_steps": options.steps}
        results[name] = [run_trial({**overrides, "seed": seed}) for seed in range(options.seeds)]
        scores = [trial.fresh_score for trial in results[name]]
        each = ", ".join(f"{score:.0f}" for score in scores)
        print(f"| {name} | {np.mean(scores):.0f} | {each} |", flush=True)
    plot(results).savefig(options.out, dpi=110)
    print(f"\nPlot: {options.out}")


if __name__ == "__main__":
    main()
