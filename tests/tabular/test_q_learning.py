from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

import qfleet
from qfleet.runs.folder import RunFolder
from qfleet.tabular import q_learning
from qfleet_core.spec import Spec
from qfleet_core.table import QTable
from qfleet_learner.tabular import TableLearner, bin_edges

ENDINGS = "qfleet.selftest.problems:SelftestEndings-v0"


def learn(env_id, out="run", **options):
    return qfleet.solve(env_id, "q-learning", out=out, **options)


def test_an_entry_moves_by_one_over_the_root_of_its_visits():
    learner = TableLearner(cells=3, actions=2, start=7.0)
    learner.q[1] = [-50, 10]
    twice = np.zeros(2, int)
    learner.update(twice, twice + 1, np.array([1.0, 2.0]), np.array([0.5, 0.0]), twice + 1)
    assert learner.q[0] == pytest.approx([7, 6 + (2 - 6) / 2**0.5])
    assert learner.learned()[1:].tolist() == [[0, 0], [0, 0]]


def test_bins_span_declared_bounds_and_otherwise_what_was_seen():
    low, high = np.array([-4, -np.inf, 0, -3e38]), np.array([4, np.inf, np.inf, 3e38])
    seen = np.array([[0.1, -1, 3, 10], [0.2, 2, 8, 14]])
    assert bin_edges(low, high, seen, 4).tolist() == [
        [-2, 0, 2],
        [-1, 0, 1],
        [2, 4, 6],
        [11, 12, 13],
    ]


def test_observations_beyond_the_edges_fall_in_the_outer_bins():
    table = QTable(Spec((2,), "float32", stack=1, actions=1), bins=3)
    table.edges[:] = torch.tensor([[-1, 1], [10, 20]])
    table.q[:, 0] = torch.arange(9)
    stacks = torch.tensor([[-1e9, 15], [0, 1e9], [1, 9]]).unsqueeze(1)
    assert table(stacks)[:, 0].tolist() == [1, 5, 6]


@pytest.mark.parametrize("temperature", [None, (5, 1)])
def test_the_table_reaches_exact_values_through_time_limits_and_termination(temperature):
    exact = qfleet.solve(ENDINGS, gamma=0.8)
    found = learn(ENDINGS, gamma=0.8, episodes=2000, temperature=temperature)
    assert found.values == pytest.approx(exact.values, abs=0.01)
    assert found.policy.tolist() == exact.policy.tolist()
    assert len(found.episode_scores) == found.run.episodes == 2000


def test_each_episode_explores_with_one_over_the_root_of_its_number(monkeypatch):
    used, real = set(), q_learning.epsilon_greedy

    def spy(q, epsilon, rng):
        used.update(epsilon.tolist())
        return real(q, epsilon, rng)

    monkeypatch.setattr(q_learning, "epsilon_greedy", spy)
    learn(ENDINGS, episodes=50)
    assert sorted(used, reverse=True)[:50] == pytest.approx([n**-0.5 for n in range(1, 51)])


def test_the_temperature_falls_from_its_first_value_to_its_last(monkeypatch):
    used, real = [], q_learning.boltzmann
    monkeypatch.setattr(
        q_learning, "boltzmann", lambda q, t, rng: used.append(t) or real(q, t, rng)
    )
    learn(ENDINGS, episodes=200, temperature=(3, 1))
    assert used == sorted(used, reverse=True)
    assert (used[0], used[-1]) == (3, pytest.approx(1, abs=0.2))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*out of date")
def test_binned_cartpole_reaches_its_maximum_and_keeps_it_on_fresh_episodes():
    found = learn("CartPole-v0")
    assert 200 in found.episode_scores[:2000]
    assert qfleet.evaluate("run", episodes=100).mean >= 195
    status = RunFolder("run").status()
    assert (status.state, status.episodes) == ("finished", 2000)

    policy, env = qfleet.load_policy("run"), qfleet.make_env("run")
    observation, score, over = env.reset(seed=0)[0], 0, False
    while not over:
        observation, reward, *ends, _ = env.step(policy.act(observation))
        score, over = score + reward, any(ends)
    assert score >= 150


def test_a_seed_decides_the_table_and_the_saved_policy_is_that_table():
    first, again, other = (
        learn("qfleet.worlds:Grid4x3-v0", out, episodes=2, seed=seed)
        for out, seed in (("a", 1), ("b", 1), ("c", 2))
    )
    assert first.q.tolist() == again.q.tolist() != other.q.tolist()
    policy = qfleet.load_policy("a")
    assert np.array([policy.q_values(state) for state in range(12)]) == pytest.approx(first.q)


@pytest.mark.slow
def test_an_endless_world_is_given_a_time_limit(monkeypatch):
    from qfleet.worlds import Outcome, TableWorld

    spec = gym.envs.registration.EnvSpec(
        "Endless-v0", lambda: TableWorld([[[Outcome(1, 0, 1)]]], [0])
    )
    monkeypatch.setitem(gym.registry, spec.id, spec)
    found = learn(spec.id, episodes=1)
    assert (found.episode_scores, found.run.last_eval_capped) == ([1000], 100)


@pytest.mark.parametrize(
    ("env_id", "options", "message"),
    [
        ("CartPole-v1", {"bins": 1}, "bins=1"),
        ("CartPole-v1", {"bins": 100}, "Use bins=53 or fewer"),
        ("CartPole-v1", {"episodes": 0}, "episodes=0"),
        ("CartPole-v1", {"seed": -1}, "seed=-1"),
        ("CartPole-v1", {"temperature": (1, 0)}, "temperature="),
        ("Taxi-v4", {"bins": 4}, "discrete states"),
        ("Pendulum-v1", {}, "continuous actions"),
        ("ALE/Pong-v5", {}, "train a network"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(env_id, options, message):
    with pytest.raises(qfleet.BadInputError, match=message):
        learn(env_id, **options)
    assert not Path("run").exists()


def test_a_tuple_of_categories_has_a_row_for_each_combination():
    found = learn("Blackjack-v1", episodes=3000, gamma=1)
    q, policy = found.q.reshape(32, 11, 2, 2), qfleet.load_policy("run")
    assert policy.q_values((20, 10, 0)) == pytest.approx(q[20, 10, 0])
    stick, hit = q[20, 10, 0]
    assert stick > 0 > hit  # on a hard 20, only an ace does not bust
