"""`qfleet selftest`."""

import sys
import time
from typing import Annotated

import typer

from qfleet.cli.app import app


@app.command()
def selftest(
    serial: Annotated[
        bool, typer.Option("--serial", help="Test the one-process pipeline, without Ray.")
    ] = False,
    device: Annotated[str, typer.Option(help="The learner's: auto, cpu or cuda.")] = "auto",
    address: Annotated[
        str | None, typer.Option(metavar="RAY", help="Test on this running Ray cluster.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Seeds the runs.")] = 0,
) -> None:
    """Train on small problems, and compare the Q-values with exact ones."""
    from qfleet.selftest.checks import Check, run_checks

    started = time.monotonic()
    checks: list[Check] = []
    print("Training on four small problems. This takes up to a minute.", file=sys.stderr)
    for check in run_checks(serial, device, address, seed):
        if not checks:
            print(f"{'check':<22}{'learned':>8}{'exact':>8}{'error':>8}{'allowed':>9}  result")
        checks.append(check)
        print(
            f"{check.name:<22}{check.learned:z8.3f}{check.exact:z8.3f}{check.error:8.3f}"
            f"{check.tolerance:9.3f}  {'ok' if check.passed else 'FAILED'}",
            flush=True,
        )
    if failed := [check.name for check in checks if not check.passed]:
        print(f"{len(failed)} of {len(checks)} checks failed: {', '.join(failed)}.")
        raise typer.Exit(1)
    print(f"All {len(checks)} checks passed in {time.monotonic() - started:.0f} s.")
