"""`qfleet.solve`: an environment's values and policy, by planning or by tabular Q-learning."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np

from qfleet.runs.folder import RunFolder
from qfleet.runs.status import Status
from qfleet.runs.storage import Location
from qfleet.runs.table_settings import TableSettings
from qfleet.settings.validation import validate
from qfleet.tabular import grids
from qfleet.user_code.import_path import allow_imports_from
from qfleet.user_code.trust import current_folder
from qfleet_actors.envs import open_env
from qfleet_actors.spaces import describe
from qfleet_actors.wrapping import Env
from qfleet_core.errors import BadInputError
from qfleet_core.seeds import keeping_globals
from qfleet_core.spec import Spec
from qfleet_learner import planning
from qfleet_learner.mdp import MDP
from qfleet_learner.planning import Solution, policy_iteration, value_iteration

__all__ = ["EnvSolution", "policy_iteration", "solve", "value_iteration"]

_PLANNERS = {
    "value-iteration": planning.iterate_values,
    "policy-iteration": planning.iterate_policies,
}


@dataclass(frozen=True)
class EnvSolution(Solution):
    """`policy` holds the environment's own action numbers."""

    grid: str | None = None
    """The values and arrows on the world's map, if it has one."""
    run: Status | None = None
    """The saved run, if there is one."""
    episode_scores: list[float] | None = None
    """Q-learning's training episodes, in the order in which they ended."""


def solve(
    env: str,
    method: str = "value-iteration",
    *,
    gamma: float = 0.99,
    env_kwargs: Mapping[str, Any] | None = None,
    episodes: int | None = None,
    bins: int | None = None,
    temperature: float | tuple[float, float] | None = None,
    seed: int = 0,
    out: Location | None = None,
    progress: bool = False,
) -> EnvSolution:
    """Solves a Gymnasium id by value-iteration, policy-iteration or q-learning.

    `episodes`, `bins` and `temperature` (a constant, or its first and last value) are Q-learning's.
    Q-learning always saves a run, by default under runs/. A planner saves one only to `out`.
    If `out` holds Q-learning with the same settings, it goes on until it has played `episodes`.
    """
    if method not in (methods := [*_PLANNERS, "q-learning"]):
        raise BadInputError(f"method={method} should be one of {', '.join(methods)}.")
    planning.check_gamma(gamma)
    for name, value in (("episodes", episodes), ("bins", bins), ("temperature", temperature)):
        if value is not None and method in _PLANNERS:
            raise BadInputError(f"{name}={value} would have no effect: it needs method=q-learning.")
    for name, value, least in (("episodes", episodes, 1), ("bins", bins, 2)):
        if value is not None and not (isinstance(value, Integral) and value >= least):
            raise BadInputError(f"{name}={value} should be a whole number, at least {least}.")
    named = {"id": env, "kwargs": env_kwargs or {}, "use_action_mask": False}
    config = validate({"env": named, "learner": {"gamma": gamma}, "seed": seed}, {})
    asked = TableSettings(
        method=method,
        env=config.env,
        gamma=gamma,
        seed=config.seed,
        episodes=episodes or 0,
        bins=bins,
        temperature=None if temperature is None else _first_and_last(temperature),
    )
    allow_imports_from(current_folder())

    folder = RunFolder.for_output(out)  # first, since an environment may change the working folder
    with keeping_globals(), open_env(config.env) as world:
        spec = describe(world, config.env)
        if method in _PLANNERS:
            found = planning.plan(read_mdp(world, spec, env), gamma, _PLANNERS[method])
    if method not in _PLANNERS:
        from qfleet.tabular.table_run import learn

        run, q, scores = learn(folder, asked, progress)
        solution = EnvSolution(q.max(1), q.argmax(1), q, run.updates, None, run, scores)
    elif out is None:
        solution = EnvSolution(**vars(found))
    else:
        from qfleet.tabular.table_run import save

        solution = EnvSolution(**vars(found), run=save(folder, asked, spec, found))
    grid = grids.draw(world, solution.values, solution.policy) if spec.states else None
    return replace(solution, grid=grid, policy=np.array(list(map(spec.action, solution.policy))))


def read_mdp(world: Env, spec: Spec, env_id: str) -> MDP:
    table = getattr(world.unwrapped, "P", None)
    if table is None or spec.states is None:
        raise BadInputError(
            f"{env_id} has no transition table (Discrete states, and `unwrapped.P`) to plan with. "
            "Learn from play instead, with --method q-learning."
        )
    if getattr(world.unwrapped, "fickle_passenger", False):
        raise BadInputError(
            f"With fickle_passenger=true, {env_id} does not follow its own transition table. "
            "Learn from play instead, with --method q-learning."
        )
    states = range(spec.first_state, spec.first_state + spec.states)
    return MDP.from_table(table, states, range(spec.first_action, spec.first_action + spec.actions))


def _first_and_last(temperature: float | tuple[float, float]) -> tuple[float, float]:
    ends = np.ravel(temperature)
    if ends.dtype.kind not in "if" or ends.size not in (1, 2) or not all(ends > 0):
        raise BadInputError(
            f"temperature={temperature} should be a number above 0, or a first and a last one."
        )
    if not np.isfinite(ends).all():
        raise BadInputError(f"temperature={temperature} should be finite.")
    return float(ends[0]), float(ends[-1])
