"""`qfleet eval`."""

from typing import Annotated

import typer

from qfleet.cli.app import Json, Redis, Run, WhichPolicy, app, prints_to_stderr


@app.command("eval")
def evaluate(
    run: Run,
    policy: Annotated[WhichPolicy, typer.Option(help="Which policy.")] = WhichPolicy.best,
    episodes: Annotated[int | None, typer.Option(help="By default, eval.episodes.")] = None,
    envs: Annotated[int, typer.Option(help="Episodes played at once.")] = 32,
    seed: Annotated[int, typer.Option(help="Decides the episodes.")] = 0,
    as_json: Json = False,
    redis: Redis = None,
) -> None:
    """Score a run's policy on fresh episodes."""
    from qfleet import scoring

    with prints_to_stderr():
        result = scoring.evaluate(
            run, policy.value, episodes=episodes, envs=envs, seed=seed, redis=redis
        )
    if as_json:
        print(result.model_dump_json())
        return
    capped = f", {result.capped} capped" if result.capped else ""
    print(
        f"Mean {result.mean:g} over {len(result.scores)} episodes (from {min(result.scores):g} to "
        f"{max(result.scores):g}{capped}), by the {result.policy} policy "
        f"at update {result.updates:,}"
    )
    print("Protocol:", ", ".join(f"{key}={value}" for key, value in result.protocol.items()))
