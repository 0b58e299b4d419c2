"""`qfleet eval`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from qfleet.cli.app import Json, Redis, Run, Trust, Which, app, prints_to_stderr
from qfleet_core.lasting import lasting

if TYPE_CHECKING:
    from qfleet.results.scoring import Scores


@app.command("eval")
def evaluate(
    run: Run,
    policy: Which = "best",
    episodes: Annotated[int | None, typer.Option(help="By default, eval.episodes.")] = None,
    envs: Annotated[
        int | None,
        typer.Option(help="Episodes played at once. By default, as many as an actor, up to 32."),
    ] = None,
    seed: Annotated[int, typer.Option(help="Decides the episodes.")] = 0,
    as_json: Json = False,
    redis: Redis = None,
    trust: Trust = False,
) -> None:
    """Score a run's policy on fresh episodes."""
    with lasting():
        from qfleet.results import scoring

    with prints_to_stderr():
        result = scoring.evaluate(
            run, policy, episodes=episodes, envs=envs, seed=seed, redis=redis, trust=trust
        )
    print(result.model_dump_json() if as_json else "\n".join(_lines(result)))


def _lines(result: "Scores") -> Iterator[str]:
    scores = result.scores
    yield f"Mean      {result.mean:g}{_interval(result.interval, 'g')}"
    if human := result.human_normalised:
        yield f"Human     {human.mean:.1%}{_interval(human.interval, '.1%')}"
        scale = f"0% is {human.random_score:g} and 100% is {human.human_score:g}."
        yield from (f"{'':10}{note}" for note in (scale, human.source, human.caveat) if note)
    elif result.not_normalised:
        yield f"Human     none, because {result.not_normalised}"
    yield (
        f"Episodes  {len(scores):,}, scoring {min(scores):g} to {max(scores):g}; "
        f"{result.capped:,} capped for length or idling"
    )
    yield f"Policy    {result.policy}, from update {result.updates:,}"
    yield f"Protocol  {', '.join(f'{key}={value}' for key, value in result.protocol.items())}"


def _interval(ends: tuple[float, float] | None, style: str) -> str:
    return f" (95% confidence interval {ends[0]:{style}} to {ends[1]:{style}})" if ends else ""
