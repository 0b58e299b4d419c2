"""`qfleet report`."""

from typing import Annotated

import typer

from qfleet.cli.app import app


@app.command()
def report(
    runs: Annotated[
        list[str], typer.Argument(metavar="RUN...", help="Run folders, or folders of runs.")
    ],
    out: Annotated[str, typer.Option(metavar="FILE.html", help="The page.")] = "report.html",
    pngs: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="Also save each chart here.")
    ] = None,
) -> None:
    """Compare runs on one HTML page: curves, scores, speed and configs."""
    from qfleet.results import reporting

    print(f"Report: {reporting.report(runs, out, pngs=pngs)}")
