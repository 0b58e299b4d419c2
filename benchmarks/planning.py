"""Both planners on 100,000 states.

python benchmarks/planning.py [--repeats 3]
"""

import time

import numpy as np
from scipy import sparse

from measuring import count, median_and_spread, options_parser, print_table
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


def row(name: str, mdp: MDP, gamma: float, repeats: int) -> list[object]:
    cells, values = [], []
    for planner in (planning.iterate_values, planning.iterate_policies):
        seconds = []
        for _ in range(repeats):
            started = time.perf_counter()
            found = planning.plan(mdp, gamma, planner)
            seconds.append(time.perf_counter() - started)
        cells += [median_and_spread(seconds, ".1f"), f"{found.iterations:,}"]
        values.append(found.values)
    return [name, gamma, *cells, f"{abs(values[0] - values[1]).max():.0e}"]


def main() -> None:
    parser = options_parser(__doc__)
    parser.add_argument("--repeats", type=count, default=3)
    repeats = parser.parse_args().repeats
    problems = (
        ("Slippery grid", grid(0.2), (0.99, 1)),
        ("Firm grid", grid(0), (0.99,)),
        ("Random", random_mdp(), (0.99, 0.9999)),
    )
    planners = ["Value iteration (s)", "Iterations", "Policy iteration (s)", "Iterations"]
    print_table(
        ["MDP", "γ", *planners, "Values apart by"],
        (row(name, mdp, gamma, repeats) for name, mdp, gammas in problems for gamma in gammas),
    )


if __name__ == "__main__":
    main()
