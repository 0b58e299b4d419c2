"""`qfleet solve`."""

import json
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from qfleet.cli.app import Json, app, prints_to_stderr
from qfleet_core.errors import BadInputError
from qfleet_core.lasting import lasting

if TYPE_CHECKING:
    from qfleet.tabular.solving import EnvSolution

_LISTED_STATES = 32

Method = Literal["value-iteration", "policy-iteration", "q-learning"]


@app.command()
def solve(
    env: Annotated[str, typer.Argument(help="A Gymnasium id.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[env.kwargs.KEY=VALUE]...", help="Such as env.kwargs.is_slippery=false."
        ),
    ] = None,
    method: Annotated[Method, typer.Option(help="How.")] = "value-iteration",
    gamma: Annotated[float, typer.Option(help="The discount, from 0 to 1.")] = 0.99,
    episodes: Annotated[
        int | None, typer.Option(help="Q-learning: by default 10,000, or 2,000 with bins.")
    ] = None,
    bins: Annotated[
        int | None, typer.Option(help="Q-learning: bins in each continuous dimension (8).")
    ] = None,
    temperature: Annotated[
        str | None,
        typer.Option(
            metavar="FIRST[:LAST]", help="Q-learning: explore by Boltzmann, cooling linearly."
        ),
    ] = None,
    seed: Annotated[int, typer.Option(help="Decides the episodes.")] = 0,
    out: Annotated[
        str | None, typer.Option(metavar="RUN", help="Save the table here, or resume Q-learning.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Solve a small environment exactly, or with a Q-table."""
    with lasting():
        from qfleet.tabular import solving
        from qfleet_core import config_text

    given = config_text.override_tree(overrides or [])
    for key, _ in config_text.leaves(given):
        if not key.startswith("env.kwargs."):
            raise BadInputError(
                f"{key} is not a setting of solve, which takes only env.kwargs.KEY=VALUE. "
                "`qfleet solve --help` shows its options."
            )
    with prints_to_stderr():
        found = solving.solve(
            env,
            method,
            gamma=gamma,
            env_kwargs=given.get("env", {}).get("kwargs"),
            episodes=episodes,
            bins=bins,
            temperature=None if temperature is None else _first_and_last(temperature),
            seed=seed,
            out=out,
            progress=True,
        )
    if not as_json:
        print(f"{env} by {method}, γ = {gamma:g}: {_describe(found)}")
        return
    result = {
        "env_id": env,
        "method": method,
        "gamma": gamma,
        "iterations": found.iterations,
        "values": found.values.tolist(),
        "policy": found.policy.tolist(),
    }
    if found.run:
        result |= found.run.model_dump(include={"run", "state", "eval_score"})
    if found.episode_scores:
        result["episode_scores"] = found.episode_scores
    print(json.dumps(result))


def _first_and_last(text: str) -> tuple[float, float]:
    first, _, last = text.partition(":")
    try:
        return float(first), float(last or first)
    except ValueError:
        raise BadInputError(
            f"--temperature {text} should be one number, or two such as 1:0.01."
        ) from None


def _describe(found: "EnvSolution") -> str:
    states, actions = found.q.shape
    parts = [f"{states:,} states, {actions:,} actions, {found.iterations:,} iterations"]
    if found.grid:
        parts.append(found.grid)
    elif states <= _LISTED_STATES:
        rows = enumerate(zip(found.policy, found.values, strict=True))
        lines = (f"{state:>5}  {action:>6}  {value:.6g}" for state, (action, value) in rows)
        parts.append("\n".join(["state  action  value", *lines]))
    else:
        low, high = found.values.min(), found.values.max()
        parts.append(f"Values run from {low:.6g} to {high:.6g}. --json lists them all.")
    if scores := found.episode_scores:
        parts.append(
            f"The best training score, {max(scores):g}, first came in episode "
            f"{scores.index(max(scores)) + 1:,} of {len(scores):,}."
        )
    if found.run:
        stopped = "Stopped; the same command resumes it. " * (found.run.state == "stopped")
        parts.append(f"{stopped}Best evaluation {found.run.eval_score:g}.\nRun: {found.run.run}")
    return "\n\n".join(parts)
