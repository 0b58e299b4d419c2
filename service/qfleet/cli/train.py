"""`qfleet train`."""

from typing import Annotated

import typer

from qfleet.cli.app import Redis, app


@app.command()
def train(
    config: Annotated[str, typer.Argument(help="A preset, a YAML file or a Gymnasium id.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as seed=1.")
    ] = None,
    out: Annotated[
        str | None,
        typer.Option(metavar="RUN", help="The run folder; a new one under runs/ if unset."),
    ] = None,
    serial: Annotated[
        bool, typer.Option("--serial", help="Run in one process, repeatably, without Ray.")
    ] = False,
    address: Annotated[
        str | None, typer.Option(metavar="RAY", help="Train on this Ray cluster, such as auto.")
    ] = None,
    redis: Redis = None,
    from_run: Annotated[
        str | None, typer.Option("--from", metavar="RUN", help="Start from this run's weights.")
    ] = None,
) -> None:
    """Train a policy. The same command with the same --out resumes."""
    from qfleet import training

    status = training.train(
        config,
        overrides or [],
        out=out,
        serial=serial,
        address=address,
        redis=redis,
        from_run=from_run,
    )
    score = "none" if status.eval_score is None else f"{status.eval_score:g}"
    print(
        f"{status.state.capitalize()}: {status.reason}. {status.env_steps:,} env steps in "
        f"{status.train_seconds:,.1f} s, best evaluation {score}.\nRun: {status.run}"
    )
