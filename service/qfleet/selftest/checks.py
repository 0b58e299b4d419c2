"""Training on each problem, and comparing what was learned with value iteration."""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from qfleet.capacity import machine
from qfleet.fleets.on_ray.session import joined_ray, private_ray
from qfleet.results.policies import load_policy
from qfleet.selftest.problems import GAMMA, PROBLEMS, SETTINGS, Problem
from qfleet.settings.sources import load_config
from qfleet.training.train import train
from qfleet_core.config_text import Tree, merge
from qfleet_core.errors import BadInputError
from qfleet_core.policy import Policy
from qfleet_core.spec import Array
from qfleet_learner.mdp import MDP
from qfleet_learner.planning import iterate_values, plan

_OBJECT_STORE_BYTES = 100_000_000
_SCORE_TOLERANCE = 0.2


@dataclass(frozen=True)
class Check:
    """Of all the values that a check compares, the pair that is furthest apart."""

    name: str
    learned: float
    exact: float
    tolerance: float

    @property
    def error(self) -> float:
        return abs(self.learned - self.exact)

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


def run_checks(
    serial: bool = False, device: str = "auto", address: str | None = None, seed: int = 0
) -> Iterator[Check]:
    """Yields each problem's checks as soon as it is trained. One Ray session serves them all."""
    if serial and address:
        raise BadInputError(
            f"--serial runs without Ray. Leave out either it or --address {address}."
        )
    overrides = {"learner.device": device, "seed": seed}
    load_config(_config(PROBLEMS[0], overrides))  # bad input is refused before Ray starts
    ray = joined_ray(address) if address else private_ray(machine.cores(), _OBJECT_STORE_BYTES)
    with nullcontext() if serial else ray:
        for problem in PROBLEMS:
            yield from check_problem(problem, overrides, serial)


def check_problem(problem: Problem, overrides: Tree, serial: bool) -> list[Check]:
    with TemporaryDirectory(prefix="qfleet-selftest-") as scratch:
        run = Path(scratch, "run")
        status = train(_config(problem, overrides), out=run, serial=serial, progress=False)
        policy = load_policy(run, "latest")
    world = problem.world()
    states, actions = range(len(world.P)), range(len(world.P[0]))
    exact = plan(MDP.from_table(world.P, states, actions), GAMMA, iterate_values).q
    learned = np.array([_q_after(world.history(state), policy) for state in states])

    checks = []
    for name, (part, tolerance) in problem.parts.items():
        found, wanted = learned[part].ravel() / problem.unit, exact[part].ravel() / problem.unit
        worst = abs(found - wanted).argmax()
        checks.append(Check(name, float(found[worst]), float(wanted[worst]), tolerance))
    if problem.greedy_score is not None:
        # Q-learning is off-policy: the learner's Q is right even if actors never hear from it.
        score = math.nan if status.train_score is None else status.train_score
        checks.append(Check("weights reach actors", score, problem.greedy_score, _SCORE_TOLERANCE))
    return checks


def _config(problem: Problem, overrides: Tree) -> Tree:
    return merge(merge({}, SETTINGS), {"env.id": problem.env_id, **problem.settings, **overrides})


def _q_after(observations: list[Array], policy: Policy) -> Array:
    policy.reset()
    for earlier in observations[:-1]:
        policy.act(earlier)
    return policy.q_values(observations[-1])
