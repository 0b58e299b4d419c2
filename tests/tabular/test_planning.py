import itertools
import json
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from scipy import sparse
from scipy.optimize import linprog

import qfleet
from qfleet.worlds import Outcome, SlipperyGrid, TableWorld
from qfleet_learner import planning
from qfleet_learner.mdp import MDP

GRID = "qfleet.worlds:Grid4x3-v0"
each_method = pytest.mark.parametrize("method", ["value-iteration", "policy-iteration"])
each_function = pytest.mark.parametrize("solve", [qfleet.value_iteration, qfleet.policy_iteration])
PLANNERS = [planning.iterate_values, planning.iterate_policies]


def dense(table):
    """T without the terminated transitions, and R."""
    states, actions = len(table), len(table[0])
    t, r = np.zeros((states, actions, states)), np.zeros((states, actions))
    for state, action in itertools.product(range(states), range(actions)):
        for chance, target, reward, terminated in table[state][action]:
            r[state, action] += chance * reward
            t[state, action, target] += 0 if terminated else chance
    return t, r


def linear_program(t, r, gamma, least=None):
    """The least V with V(s) ≥ R(s, a) + γ T(s, a) V for every action."""
    rows = (gamma * t - np.eye(len(t))[:, None]).reshape(-1, len(t))
    tight = {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10}
    found = linprog(
        np.ones(len(t)), sparse.csr_array(rows), -r.ravel(), bounds=(least, None), options=tight
    )
    assert found.success
    return found.x


def total_reward(t, r, policy, gamma=1.0):
    """The expected return of a policy over 2^24 steps."""
    states = np.arange(len(t))
    step, total = gamma * t[states, policy], r[states, policy]
    for _ in range(24):
        total, step = total + step @ total, step @ step
    return total


def random_arrays(states=6, actions=3):
    rng = np.random.default_rng(0)
    t = rng.dirichlet(np.ones(states), (states, actions))
    t[t < 0.1] = 0
    return t / t.sum(2, keepdims=True), rng.normal(size=(states, actions, states))


@pytest.mark.parametrize("gamma", [0.0, 0.9, 0.99, 1.0])
@pytest.mark.parametrize(
    ("env_id", "kwargs"),
    [
        ("FrozenLake-v1", {}),
        ("FrozenLake-v1", {"is_slippery": False}),
        ("FrozenLake8x8-v1", {}),
        ("Taxi-v4", {}),
        ("Taxi-v4", {"is_rainy": True}),
        ("CliffWalking-v1", {}),
        ("CliffWalkingSlippery-v1", {}),
    ],
)
def test_both_planners_agree_with_a_linear_program(env_id, kwargs, gamma):
    t, r = dense(gym.make(env_id, **kwargs).unwrapped.P)
    exact = linear_program(t, r, gamma, least=0 if r.min() >= 0 else None)
    for method in ("value-iteration", "policy-iteration"):
        found = qfleet.solve(env_id, method, gamma=gamma, env_kwargs=kwargs)
        assert abs(found.values - exact).max() < 1e-6
        assert abs(found.q - (r + gamma * t @ exact)).max() < 1e-6
        assert abs(total_reward(t, r, found.policy, gamma) - exact).max() < 1e-6


@each_method
def test_the_4x3_grid_shows_its_textbook_values_and_arrows(method):
    assert qfleet.solve(GRID, method, gamma=1).grid.splitlines()[1:] == [
        "→  0.812   →  0.868   →  0.918   +  1.000",
        "↑  0.762   #          ↑  0.660   - -1.000",
        "↑  0.705   ←  0.655   ←  0.611   ←  0.388",
    ]


def follow_arrows(picture, row, column):
    """Walks a drawn grid. Gives the mark that it stops on, where, and after how many steps."""
    marks = [[c for c in line if c in "←↑→↓HGCPD"] for line in picture.splitlines()[1:]]
    moves = {"←": (0, -1), "→": (0, 1), "↑": (-1, 0), "↓": (1, 0)}
    for steps in range(99):
        if marks[row][column] not in moves:
            return marks[row][column], (row, column), steps
        row, column = np.add((row, column), moves[marks[row][column]])
    return None


def test_the_drawn_arrows_lead_to_each_worlds_goal():
    lake = qfleet.solve("FrozenLake8x8-v1", env_kwargs={"is_slippery": False}).grid
    assert follow_arrows(lake, 0, 0) == ("G", (7, 7), 14)
    assert follow_arrows(qfleet.solve("CliffWalking-v1").grid, 3, 0) == ("G", (3, 11), 13)
    fetch, deliver = qfleet.solve("Taxi-v4").grid.split("\n\n")
    assert follow_arrows(fetch, 4, 4) == ("P", (0, 0), 8)
    assert follow_arrows(deliver, 4, 0) == ("D", (4, 3), 7)


@each_function
def test_every_form_of_t_and_r_gives_the_same_answer(solve):
    t, r = random_arrays()
    exact = linear_program(t, (t * r).sum(2), 0.9)

    def forms(array):
        by_action = [sparse.csr_matrix(array[:, action]) for action in range(3)]
        stacked = sparse.csr_array(array.reshape(18, 6))
        return [array, array.tolist(), array.astype(np.float32), stacked, by_action]

    for given in itertools.product(forms(t), [*forms(r), (t * r).sum(2)]):
        assert solve(*given, 0.9).values == pytest.approx(exact, abs=1e-6)
    by_state = linear_program(t, r[:, :1, 0].repeat(3, 1), 0.9)
    assert solve(t, r[:, 0, 0], 0.9).values == pytest.approx(by_state, abs=1e-6)


@pytest.mark.slow
def test_undiscounted_values_match_the_best_of_all_policies_or_are_refused():
    rng, solved, refused = np.random.default_rng(0), 0, 0
    for _ in range(150):
        t = np.zeros((4, 2, 4))
        for state, action in itertools.product(range(4), range(2)):
            np.add.at(t[state, action], rng.integers(4, size=rng.integers(1, 3)), 1)
        t[0] = [1, 0, 0, 0]
        t /= t.sum(2, keepdims=True)
        r = rng.choice([-2.0, -1, 0, 0, 0, 1], (4, 2)) * [[0], [1], [1], [1]]
        policies = itertools.product(range(2), repeat=4)
        best = np.max([total_reward(t, r, list(policy)) for policy in policies], 0)
        for solve in (qfleet.value_iteration, qfleet.policy_iteration):
            try:
                found = solve(t, r, 1)
            except qfleet.BadInputError as error:
                refused += 1
                assert abs(best).max() > 1e4 or "again and again" in str(error)  # noqa: PT017
                continue
            solved += 1
            assert found.values == pytest.approx(best, abs=1e-6)
            assert total_reward(t, r, found.policy) == pytest.approx(best, abs=1e-6)
    assert solved > 150
    assert refused > 20


@each_function
def test_undiscounted_idling_beats_a_prize_that_costs_more_later(solve):
    # Sweeps that start from zero would settle on V(0) = 1.
    t = np.eye(3)[[[0, 1], [2, 2], [2, 2]]]
    found = solve(t, [[0, 1], [-2, -2], [0, 0]], 1)
    assert (found.values.tolist(), found.policy[0]) == ([0, -2, 0], 0)


@each_function
@pytest.mark.parametrize(("reward", "message"), [(1, "again and again"), (-1, "costs never stop")])
def test_infinite_values_are_refused(solve, reward, message):
    with pytest.raises(qfleet.BadInputError, match=message):
        solve([[[1.0]]], [reward], 1)


@pytest.mark.slow
def test_a_hundred_thousand_randomly_joined_states_meet_bellmans_equation():
    rng, states = np.random.default_rng(0), 100_000
    rows = np.repeat(np.arange(2 * states), 4)
    t = sparse.csr_array((np.full(len(rows), 0.25), (rows, rng.integers(states, size=len(rows)))))
    r = rng.normal(size=(states, 2))
    for solve in (qfleet.value_iteration, qfleet.policy_iteration):
        values = solve(t, r, 0.999).values
        assert abs((r + 0.999 * (t @ values).reshape(states, 2)).max(1) - values).max() < 1e-9


@pytest.mark.parametrize("planner", PLANNERS)
def test_news_of_a_distant_prize_crosses_a_large_grid(planner):
    world = SlipperyGrid(["+" + "." * 59, *["." * 60] * 58, "." * 59 + "S"], step_reward=0, slip=0)
    found = planning.plan(MDP.from_table(world.P, range(3600), range(4)), 0.99, planner)
    assert found.values == pytest.approx(0.99 ** np.indices((60, 60)).sum(0).ravel(), abs=1e-9)
    assert found.iterations < 12 or planner is planning.iterate_values


def test_value_iteration_that_runs_out_of_sweeps_says_so(monkeypatch):
    monkeypatch.setattr(planning, "_MAX_SWEEPS", 100)
    with pytest.raises(qfleet.TrainingError, match="Use policy iteration"):
        qfleet.value_iteration(np.eye(2)[:, None], [0, 1], 0.9999)


@pytest.mark.parametrize(
    ("t", "r", "gamma", "message"),
    [
        ([[[0.5]]], [0], 0.9, "sum to 0.5 for state 0 and action 0"),
        ([[[1, 0]], [[2, -1]]], [0, 0], 0.9, "probability -1 for state 1"),
        ([[[np.nan]]], [0], 0.9, "probability nan"),
        ([[[1]]], [np.inf], 0.9, "should be finite"),
        ([[[1]]], [0, 0], 0.9, r"R has shape \(2,\)"),
        (np.ones((2, 3, 3)) / 3, [0], 0.9, r"T has shape \(2, 3, 3\)"),
        ([], [], 0.9, "T has shape"),
        ("text", [0], 0.9, "T is not an array"),
        ([[[1]]], [0], 1.5, "gamma=1.5"),
        ([[[1]]], [0], np.nan, "gamma=nan"),
    ],
)
def test_bad_arrays_are_refused_by_name(t, r, gamma, message):
    with pytest.raises(qfleet.BadInputError, match=message):
        qfleet.value_iteration(t, r, gamma)


@pytest.mark.parametrize(
    ("env_id", "options", "message"),
    [
        ("CartPole-v1", {}, "no transition table.*q-learning"),
        ("Taxi-v4", {"env_kwargs": {"fickle_passenger": True}}, "does not follow"),
        ("FrozenLak-v1", {}, "Did you mean FrozenLake-v1"),
        (GRID, {"method": "sarsa"}, "method=sarsa"),
        (GRID, {"episodes": 5}, "needs method=q-learning"),
        (GRID, {"env_kwargs": {"layout": ["S.", "."]}}, "rows of one length"),
        (GRID, {"gamma": 1, "env_kwargs": {"step_reward": 0.1}}, "infinite values"),
    ],
)
def test_what_cannot_be_planned_is_refused(env_id, options, message):
    with pytest.raises(qfleet.BadInputError, match=message):
        qfleet.solve(env_id, **options)


def test_a_table_that_leads_nowhere_is_refused():
    with pytest.raises(qfleet.BadInputError, match="leads to state 3"):
        MDP.from_table([[[Outcome(1, 3, 0)]]], range(1), range(1))


class NumberedFromTen(TableWorld):
    def __init__(self):
        super().__init__([[[]]], starts=[10])
        self.observation_space = gym.spaces.Discrete(2, start=10)
        self.action_space = gym.spaces.Discrete(2, start=-1)
        self.P = {
            10: {-1: [Outcome(1, 11, 0)], 0: [Outcome(1, 10, 1, True)]},
            11: {-1: [Outcome(1, 10, 0, True)], 0: [Outcome(1, 10, 4, True)]},
        }


@pytest.mark.parametrize("method", ["policy-iteration", "q-learning"])
def test_states_and_actions_keep_the_environments_numbers(method, monkeypatch):
    spec = gym.envs.registration.EnvSpec("FromTen-v0", NumberedFromTen)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    found = qfleet.solve(spec.id, method, gamma=0.5, out="run")
    assert found.values == pytest.approx([2, 4])
    assert found.policy.tolist() == [-1, 0]
    policy = qfleet.load_policy("run")
    assert [policy.act(10), policy.act(11)] == [-1, 0]
    with pytest.raises(qfleet.BadInputError, match="states are 10 to 11"):
        policy.act(9)


def test_a_saved_plan_keeps_its_choice_among_tied_actions():
    qfleet.solve("FrozenLake-v1", gamma=1, env_kwargs={"is_slippery": False}, out="run")
    assert qfleet.evaluate("run", episodes=3).scores == [1, 1, 1]


def test_the_command_prints_json_without_importing_torch():
    script = (
        "import sys, qfleet.cli\ntry: qfleet.cli.main()\nfinally: print('torch' in sys.modules)"
    )
    arguments = ["solve", "FrozenLake-v1", "env.kwargs.is_slippery=false", "--gamma=0.5", "--json"]
    output = subprocess.check_output([sys.executable, "-c", script, *arguments], text=True)
    result, imported_torch = output.splitlines()
    assert json.loads(result)["values"][0] == 0.5**5
    assert len(json.loads(result)["policy"]) == 16
    assert imported_torch == "False"
