"""`qfleet.solve`: an environment's values and policy, by planning or by tabular Q-learning."""

import os
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np

from qfleet.runs.folder import RunFolder
from qfleet.runs.status import Status
from qfleet.settings.validation import validate
from qfleet.tabular import grids
from qfleet.user_code.import_path import allow_imports_from
from qfleet.user_code.trust import current_folder
from qfleet_actors.envs import open_env
from qfleet_actors.spaces import describe
from qfleet_actors.wrapping import Env
from qfleet_core.config import Config
from qfleet_core.config_values import Schedule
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
_DEFAULT_EPISODES = {"discrete": 10_000, "binned": 2_000}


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
    out: str | os.PathLike[str] | None = None,
    progress: bool = False,
) -> EnvSolution:
    """Solves a Gymnasium id by value-iteration, policy-iteration or q-learning.

    `episodes`, `bins` and `temperature` (a constant, or its first and last value) are Q-learning's.
    Q-learning always saves a run, by default under runs/. A planner saves one only to `out`.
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
    settings = {
        "env": {"id": env, "kwargs": env_kwargs or {}, "use_action_mask": False},
        "learner": {"gamma": gamma},
    }
    config = validate(settings | {"seed": seed}, {})
    allow_imports_from(current_folder())

    folder = RunFolder.for_output(out)  # first, since an environment may change the working folder
    with keeping_globals(), open_env(config.env) as world:
        spec = describe(world, config.env)
        if method in _PLANNERS:
            found = planning.plan(read_mdp(world, spec, env), gamma, _PLANNERS[method])
    if method in _PLANNERS:
        run = None if out is None else _save(found, config, spec, folder, method)
        solution = EnvSolution(**vars(found), run=run)
    else:
        episodes = episodes or _DEFAULT_EPISODES["discrete" if spec.categories else "binned"]
        schedule = None if temperature is None else _cooling(temperature, episodes)
        from qfleet.tabular.q_learning import learn

        learned = learn(config, world.observation_space, episodes, bins, schedule, folder, progress)
        q, scores = learned.q, learned.scores
        solution = EnvSolution(
            q.max(1), q.argmax(1), q, learned.updates, run=learned.status, episode_scores=scores
        )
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


def _cooling(temperature: float | tuple[float, float], episodes: int) -> Schedule:
    ends = np.ravel(temperature)
    if ends.dtype.kind not in "if" or ends.size not in (1, 2) or not all(ends > 0):
        raise BadInputError(
            f"temperature={temperature} should be a number above 0, or a first and a last one."
        )
    if not np.isfinite(ends).all():
        raise BadInputError(f"temperature={temperature} should be finite.")
    return Schedule(start=float(ends[0]), end=float(ends[-1]), env_steps=episodes)


def _save(found: Solution, config: Config, spec: Spec, folder: RunFolder, method: str) -> Status:
    from qfleet.tabular.table_run import TableRun

    run = TableRun(folder, config.env, spec, None, config.seed)
    # A saved policy takes its largest Q-value, so the planner's choice among ties must be that.
    q = found.q.astype(np.float32)
    q[np.arange(len(q)), found.policy] = np.nextafter(q.max(1), np.float32(np.inf))
    with closing(run):
        run.offer(q, found.iterations)
    run.report(state="finished", reason=f"solved by {method}", updates=found.iterations)
    return run.status
