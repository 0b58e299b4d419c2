"""Exploration and seeds, measured on what actors really play."""

import itertools

import numpy as np
import pytest

from acting import linear_weights, packets, play, set_up, started_actor, unpack
from qfleet.capacity.plan import Plan
from qfleet_actors.evaluator import Evaluator
from qfleet_actors.exploration import Explorer, boltzmann, epsilon_greedy, ladder
from qfleet_core.config_sections import ExplorationConfig
from qfleet_core.seeds import Stream
from worlds import Counter, world

DRAWS = 100_000
LADDER = {
    "exploration": {"kind": "ladder", "ladder_base": 0.8},
    "actors": {"chunk_steps": 50, "envs_per_actor": 2},
}


def frequencies(actions):
    return np.bincount(actions, minlength=3) / len(actions)


def test_epsilon_greedy_spreads_epsilon_over_all_actions():
    actions = epsilon_greedy(np.tile([0, 5, 1], (DRAWS, 1)), 0.3, np.random.default_rng(0))
    np.testing.assert_allclose(frequencies(actions), [0.1, 0.8, 0.1], atol=0.005)


@pytest.mark.parametrize(("temperature", "odds"), [(1, [1, 2, 4]), (0.5, [1, 4, 16])])
def test_boltzmann_frequencies_follow_the_softmax_even_at_huge_values(temperature, odds):
    q = np.tile(np.log([1, 2, 4]) + 10_000, (DRAWS, 1))
    actions = boltzmann(q, temperature, np.random.default_rng(0))
    np.testing.assert_allclose(frequencies(actions), np.divide(odds, sum(odds)), atol=0.005)


def test_the_ladder_is_ape_xs():
    np.testing.assert_allclose(ladder(8, 0.4, 7), [0.4**power for power in range(1, 9)])
    assert ladder(1, 0.4, 7).tolist() == [0.4]


@pytest.mark.parametrize(("kind", "key"), [("epsilon", "epsilon"), ("boltzmann", "temperature")])
def test_schedules_follow_the_runs_progress(kind, key):
    config = ExplorationConfig(kind=kind, **{key: {"start": 1, "end": 0.2, "env_steps": 100}})
    explorer = Explorer(config, DRAWS, np.random.default_rng(0))
    for explorer.env_steps, level in [(0, 1), (25, 0.8), (100, 0.2), (10**9, 0.2)]:
        worse = level / 2 if kind == "epsilon" else 1 / (1 + np.exp(1 / level))
        assert explorer.level == pytest.approx(level)
        chosen = explorer.choose(np.tile([1, 0], (DRAWS, 1)))
        assert chosen.mean() == pytest.approx(worse, abs=0.005)


def assert_on_rungs(actor, index, actors, steps=1000):
    """Action 0 of 100 is the greedy one, so nearly every random action shows."""
    sent = packets(actor, steps)
    actions = np.concatenate([p.transitions["action"].reshape(2, -1) for p in sent], axis=1)
    rungs = np.array([index, index + actors])
    expected = 0.99 * 0.8 ** (1 + 7 * rungs / (2 * actors - 1))
    np.testing.assert_allclose((actions != 0).mean(1), expected, atol=0.055)
    assert actor.report().exploration == pytest.approx(expected.mean() / 0.99)


@pytest.mark.parametrize("actors", [1, 2, 8])
def test_the_measured_share_of_random_actions_matches_the_ladder(actors):
    settings = LADDER | {"actors.count": actors}
    config, spec = set_up("worlds:Echo-v0", settings, actions=100, length=10**6)
    for index in range(actors):
        with started_actor(config, spec, index) as actor:
            assert_on_rungs(actor, index, actors)


def test_a_resized_fleet_spreads_over_the_ladder_again():
    config, spec = set_up("worlds:Echo-v0", LADDER | {"actors.count": 2}, actions=100, length=10**6)
    with started_actor(config, spec, 1) as actor:
        actor.explorer.place(1, 8)
        assert_on_rungs(actor, 1, 8)


def test_noisy_layers_explore_without_epsilon_and_each_environment_has_its_own_noise():
    settings = {"network.noisy": True, "exploration.epsilon": 0}
    stored, _ = play("worlds:Echo-v0", 65, settings | {"actors.chunk_steps": 64}, length=1000)
    first, second = np.reshape([e.action for e in stored], (2, 64))
    assert set(first) == set(second) == {0, 1, 2, 3}
    assert (first != second).mean() > 0.5


@world
class SeedWitness(Counter):
    seeds = []  # noqa: RUF012

    def reset(self, *, seed=None, options=None):
        self.seeds += [seed] if seed else []  # 0 is the look for an action mask
        return super().reset(seed=seed)


def test_no_stream_repeats_across_seeds_actors_lives_and_evaluations():
    SeedWitness.seeds.clear()
    plays, senders = [], []
    for seed in (0, 1):
        settings = {"seed": seed, "actors.count": 2, "eval.episodes": 3, "actors.chunk_steps": 64}
        config, spec = set_up("SeedWitness-v0", settings, lengths=[1000])
        for index, life in itertools.product((0, 1), [(), (0,), (1,), (0, 0), (0, 1), (1, 0)]):
            with started_actor(config, spec, index, life) as actor:
                sent = packets(actor, 65)
            senders.append(sent[0].sender)
            plays += map(tuple, np.reshape([e.action for e in unpack(sent, config, spec)], (2, 64)))
        config, spec = set_up("SeedWitness-v0", settings)
        evaluator = Evaluator(Plan(config, spec, 0, 1).policy_info())
        during = Stream.TRAINING_EVALUATION
        for path in [(during, 0), (during, 1), (Stream.FRESH_EVALUATION,)]:
            evaluator.evaluate(linear_weights(config, spec), seed, *path)
    assert len(set(senders)) == 24
    assert len(set(plays)) == 48
    assert len(set(SeedWitness.seeds)) == len(SeedWitness.seeds) == 48 + 18
