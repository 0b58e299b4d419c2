"""`qfleet play`."""

import os
from typing import Annotated

import typer

from qfleet.cli.app import Redis, Run, Trust, Which, app, prints_to_stderr
from qfleet_core.lasting import lasting


@app.command()
def play(
    run: Run,
    video: Annotated[
        str | None, typer.Option(metavar="FILE", help="Record to this .mp4 or .gif.")
    ] = None,
    policy: Which = "best",
    episodes: Annotated[int, typer.Option(help="Played one after another.")] = 1,
    seed: Annotated[int, typer.Option(help="Decides the episodes, as in eval.")] = 0,
    max_seconds: Annotated[float, typer.Option(help="The longest that the video may be.")] = 300,
    redis: Redis = None,
    trust: Trust = False,
) -> None:
    """Play a run's policy, and record it as a video."""
    with lasting():
        from qfleet.results import playing

    for driver in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):  # or pygame looks for a screen
        os.environ.setdefault(driver, "dummy")
    with prints_to_stderr():
        result = playing.play(
            run,
            video,
            policy=policy,
            episodes=episodes,
            seed=seed,
            max_seconds=max_seconds,
            redis=redis,
            trust=trust,
        )
    for number, score in enumerate(result.scores, 1):
        print(f"Episode {number}: score {score:g}")
    if video is not None:
        print(f"Video: {video}")
