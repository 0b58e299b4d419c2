"""The benchmarks reach into the source, so a move can break one that nobody runs for weeks."""

import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


@pytest.mark.slow
def test_every_benchmark_imports():
    names = [path.stem for path in BENCHMARKS.glob("*.py")]
    assert "scale" in names
    subprocess.run([sys.executable, "-c", f"import {', '.join(names)}"], cwd=BENCHMARKS, check=True)


def test_the_atari_5_estimate_is_the_one_that_dopamines_scores_are_known_by(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    from games import atari_5

    # The final scores of Dopamine's DQN of 2018, then random and human play.
    games = {
        "BattleZone": (17784.8, 2360.0, 37187.5),
        "NameThisGame": (7278.7, 2292.3, 8049.0),
        "Phoenix": (4996.6, 761.4, 7242.6),
        "Qbert": (10117.5, 163.9, 13455.0),
        "DoubleDunk": (-6.5, -18.6, -16.4),
    }
    percents = {game: 100 * (x - low) / (high - low) for game, (x, low, high) in games.items()}
    assert atari_5(percents) == pytest.approx(62, abs=0.5)
    assert atari_5(dict.fromkeys(games, -5)) == 0
