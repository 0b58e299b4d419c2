"""`qfleet scale` and `qfleet stop`."""

from typing import Annotated

import typer

from qfleet.cli.app import Redis, Run, app


@app.command()
def scale(
    run: Run,
    actors: Annotated[int, typer.Argument(metavar="N", help="The number of actors.")],
    redis: Redis = None,
) -> None:
    """Change the number of actors while a run trains."""
    from qfleet.runs import control

    status = control.scale(run, actors, redis=redis)
    if status.live and status.actors_wanted == actors:
        print(f"Scaling to {actors} actors; {status.actors} are running.", status.missing or "")
    else:
        print(f"The trainer has not answered yet. Its state is {status.state}.")


@app.command()
def stop(run: Run, redis: Redis = None) -> None:
    """Save a run and end it. The same `train` or `solve` command resumes it."""
    from qfleet.runs import control

    status = control.stop(run, redis=redis)
    if status.live:
        print("Asked to stop. The run is still saving or evaluating.")
    else:
        print(f"{status.state.capitalize()} at {status.env_steps:,} env steps.")
