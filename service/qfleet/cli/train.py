"""`qfleet train`."""

import shlex
from typing import Annotated, Any

import typer

from qfleet.cli.app import FromRun, Overrides, Redis, Source, app, prints_to_stderr
from qfleet_core.errors import TrainingError
from qfleet_core.lasting import lasting


@app.command()
def train(
    config: Source,
    overrides: Overrides = None,
    out: Annotated[
        str | None,
        typer.Option(metavar="RUN", help="The run folder; a new one under runs/ if unset."),
    ] = None,
    seeds: Annotated[
        str | None,
        typer.Option(metavar="0,1,2", help="Train each of these in turn, into RUN/seed-N."),
    ] = None,
    serial: Annotated[
        bool, typer.Option("--serial", help="Run in one process, repeatably, without Ray.")
    ] = False,
    address: Annotated[
        str | None, typer.Option(metavar="RAY", help="Train on this Ray cluster, such as auto.")
    ] = None,
    redis: Redis = None,
    from_run: FromRun = None,
) -> None:
    """Train a policy. The same command with the same --out resumes."""
    with lasting():
        from qfleet.studies.seeds import parse_seeds, train_seeds
        from qfleet.training import train

    shared: dict[str, Any] = {"out": out, "serial": serial, "address": address, "redis": redis}
    shared["from_run"] = from_run
    try:
        with prints_to_stderr():
            if seeds is None:
                statuses = [train.train(config, overrides or [], **shared)]
            else:
                numbers = parse_seeds(seeds)
                statuses = train_seeds(config, overrides or [], seeds=numbers, **shared)
    except OSError as error:  # one that came before training is a BadInputError by now
        raise TrainingError(str(error)) from error
    for status in statuses:
        score = "none" if status.eval_score is None else f"{status.eval_score:g}"
        if status.fresh_score is not None:
            score += f", and {status.fresh_score:g} on fresh episodes"
        print(
            f"{status.state.capitalize()}: {status.reason}. {status.env_steps:,} env steps in "
            f"{status.train_seconds:,.1f} s, best evaluation {score}.\nRun: {status.run}"
        )
    if seeds is not None:
        print(f"Compare them: qfleet report {shlex.quote(statuses[0].run.rpartition('/')[0])}")
