"""Scores on Atari games after ten minutes of `qfleet train ALE/GAME-v5`, and the Atari-5 estimate.

python benchmarks/games.py --out games
python benchmarks/games.py --out games --games Breakout Boxing Pong

Every run and its score are kept in --out, and the same command does the rest.
"""

import argparse
import json
import math
from functools import partial
from pathlib import Path

from measuring import count, kept, options_parser, print_table, run_qfleet
from qfleet.runs.folder import RunFolder

ATARI_5 = {
    "BattleZone": 0.3820,
    "NameThisGame": 0.3108,
    "Phoenix": 0.1241,
    "Qbert": 0.0805,
    "DoubleDunk": 0.0679,
}
"""Aitchison et al.'s weights, which estimate the median of all 57 games from five."""


def atari_5(percents: dict[str, float]) -> float:
    """From human-normalised percentages, and itself one."""
    return 10 ** sum(w * math.log10(1 + max(0, percents[game])) for game, w in ATARI_5.items()) - 1


def add_run_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seed", type=int, default=0, help="of training (0)")
    parser.add_argument("--seconds", type=count, default=600, help="training time a run (600)")
    parser.add_argument("--out", type=Path, required=True, help="the folder for runs and scores")


def trained(game: str, options) -> Path:
    """The game's run, which is trained unless it has finished."""
    run = options.out / f"{game}-{options.seconds}s-{options.seed}"
    settings = [f"stop.seconds={options.seconds}", f"seed={options.seed}"]
    run_qfleet("train", f"ALE/{game}-v5", *settings, "--out", run)
    return run


def measure(run: Path, options) -> dict:
    scores = json.loads(run_qfleet("eval", run, "--episodes", options.episodes, "--json"))
    return scores | {"env_steps": RunFolder(run).status().env_steps}


def main() -> None:
    parser = options_parser(__doc__)
    parser.add_argument("--games", nargs="+", default=list(ATARI_5), help="which (Atari-5's)")
    parser.add_argument("--episodes", type=count, default=30, help="fresh games a run (30)")
    add_run_options(parser)
    options, percents = parser.parse_args(), {}

    def rows():
        for game in options.games:
            run = trained(game, options)
            path = run.with_name(f"{run.name}-{options.episodes}.json")
            found = kept(path, partial(measure, run, options))
            normalised = found["human_normalised"]
            percents[game] = 100 * normalised["mean"] if normalised else math.nan
            interval = "{:,.1f} to {:,.1f}".format(*found["interval"] or [math.nan] * 2)
            figures = f"{found['mean']:,.1f}", interval, f"{percents[game]:.0f}%"
            yield game, *figures, found["capped"], f"{found['env_steps']:,}"

    header = ["Game", "Score", "95% interval", "Human-normalised", "Capped", "Env steps"]
    print_table(header, rows())
    if all(math.isfinite(percents.get(game, math.nan)) for game in ATARI_5):
        without = atari_5(percents | {"DoubleDunk": 0})
        print(f"Atari-5: {atari_5(percents):.1f}%, or {without:.1f}% with Double Dunk as random.")


if __name__ == "__main__":
    main()
