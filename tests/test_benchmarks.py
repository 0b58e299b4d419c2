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
