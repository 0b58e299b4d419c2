"""What the benchmarks share: options, running qfleet and its peers, and printing figures."""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

PEERS = Path(__file__).resolve().parent / "peers"


def options_parser(usage: str | None) -> argparse.ArgumentParser:
    """A parser whose help begins with `usage`, a script's docstring, as it is written."""
    return argparse.ArgumentParser(
        description=usage, formatter_class=argparse.RawDescriptionHelpFormatter
    )


def count(text: str) -> int:
    """The type of an option that counts something."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} should be at least 1")
    return int(text)


def add_peers_option(parser: argparse.ArgumentParser) -> None:
    """Adds `--peers`, which is None when only qfleet is to be measured."""
    parser.add_argument(
        "--peers",
        metavar="PYTHON",
        help="the Python of an environment with benchmarks/peers/requirements.txt installed; "
        "without it, only qfleet is measured",
    )


def add_set_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="an override; repeatable"
    )


def importable_by_workers() -> None:
    """Lets the workers of a Ray that is started later import stand-ins from this folder."""
    folders = [str(PEERS.parent), os.getenv("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))


def output_of(*command: object) -> str:
    """What a command prints. If it fails, the benchmark ends with its message and exit code."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        print(done.stderr, end="", file=sys.stderr)
        sys.exit(done.returncode)
    return done.stdout


def run_qfleet(*arguments: object) -> str:
    return output_of(sys.executable, "-m", "qfleet", *arguments)


def run_peer(python: str, script: str, **settings: Any) -> Any:
    """Runs a script of benchmarks/peers/, whose one argument and last printed line are JSON."""
    return json.loads(output_of(python, PEERS / script, json.dumps(settings)).splitlines()[-1])


def kept(path: Path, measure: Callable[[], Any]) -> Any:
    """A result from its JSON file, measured and written first if there is none."""
    if not path.exists():
        path.write_text(json.dumps(measure()))
    return json.loads(path.read_text())


def median_and_spread(values: Sequence[float], style: str = ",.0f") -> str:
    """For example "1,200 (1,150 to 1,310)": the median, then the least and the greatest."""
    median = format(statistics.median(values), style)
    if len(values) == 1:
        return median
    return f"{median} ({min(values):{style}} to {max(values):{style}})"


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A Markdown table of a label and figures. A generator's rows appear as it yields them."""
    print_row(*header)
    print("|---|" + "--:|" * (len(header) - 1), flush=True)
    for row in rows:
        print_row(*row)
    print(flush=True)
