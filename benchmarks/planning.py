"""Times both planners on 100,000 states: python benchmarks/planning.py"""

import time

import numpy as np
from scipy import sparse

from qfleet.worlds import SlipperyGrid
from qfleet_learner import planning
from qfleet_learner.mdp import MDP

SIDE, STATES, ACTIONS, SUCCESSORS = 317, 100_000, 4, 5


def grid(slip: float) -> MDP:
    """An open square, with the only prize in one corner."""
    layout = ["." * (SIDE - 1) + "+", *["." * SIDE] * (SIDE - 2), "S" + "." * (SIDE - 1)]
    return MDP.from_table(SlipperyGrid(layout, slip=slip).P, range(SIDE**2), range(4))


def random_mdp() -> MDP:
    """Successors drawn at random, which makes the LU factors of a policy's matrix dense."""
    rng = np.random.default_rng(0)
    rows = np.repeat(np.arange(STATES * ACTIONS), SUCCESSORS)
    chances = rng.dirichlet(np.ones(SUCCESSORS), STATES * ACTIONS).ravel()
    transitions = sparse.coo_array((chances, (rows, rng.integers(STATES, size=len(rows)))))
    return MDP.from_arrays(transitions, rng.normal(size=(STATES, ACTIONS)))


def main() -> None:
    for name, mdp, gammas in (
        ("slippery grid", grid(0.2), (0.99, 1)),
        ("firm grid", grid(0), (0.99,)),
        ("random", random_mdp(), (0.99, 0.9999)),
    ):
        for gamma in gammas:
            line, values = f"{name:<14} γ = {gamma:<7}", []
            for planner in (planning.iterate_values, planning.iterate_policies):
                started = time.perf_counter()
                found = planning.plan(mdp, gamma, planner)
                seconds = time.perf_counter() - started
                line += f"{planner.__name__} {seconds:4.1f} s ({found.iterations:>4})   "
                values.append(found.values)
            print(f"{line}apart by {abs(values[0] - values[1]).max():.0e}", flush=True)


if __name__ == "__main__":
    main()
