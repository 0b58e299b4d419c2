"""Whole serial runs, judged against exact values."""

from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from scipy.special import logsumexp

import qfleet

SMALL = {
    "actors": {"envs_per_actor": 8, "chunk_steps": 8},
    "network.hidden": [16],
    "learner": {"gamma": 0.9, "batch_size": 32, "learning_rate": 0.02, "threads": 1},
    "eval": {"episodes": 2, "every_env_steps": 10**6},
    "metrics.port": None,
    "stop.env_steps": 2000,
}
REPLAY = {"replay": {"warmup_transitions": 100, "samples_per_insert": 6}}
TARGET = {"learner.target_period_updates": 5}
SETTLING = {"learner.learning_rate": {"start": 0.03, "end": 0, "env_steps": 2000}}
RANDOM = {"exploration.epsilon": 1}
USUAL = REPLAY | TARGET | SETTLING | RANDOM

# worlds.Chain at γ = 0.9.
CHAIN_Q = np.array([[0.5, 0.729], [0.5, 0.81], [0.5, 0.9], [0.5, 1]])


def train(world, settings, out="run"):
    config = SMALL | {"env.id": f"worlds:{world}-v0"}
    qfleet.train(config, settings, out=out, serial=True, progress=False)
    return qfleet.load_policy(out, "latest")


def chain_q(policy):
    return np.array([policy.q_values(cell) for cell in range(4)])


@pytest.mark.parametrize("n", [1, 3])
def test_a_time_limit_still_bootstraps(n):
    policy = train("Constant", USUAL | {"learner": {"n_step": n, "target_period_updates": 1}})
    np.testing.assert_allclose(policy.q_values([1]), 10, atol=0.1)


def test_n_step_values_are_exact_where_rewards_ignore_the_action():
    policy = train("ThreeLives", USUAL | {"learner.n_step": 3, "env.clip_rewards": True})
    exact = [sum(0.9 ** (t - step) for t in (1, 3, 5) if t >= step) for step in range(6)]
    np.testing.assert_allclose(
        [policy.q_values(s) for s in range(6)], np.c_[exact, exact], atol=0.02
    )


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        pytest.param(USUAL | {"learner.double": False}, 0.01, id="plain"),
        pytest.param(
            USUAL | {"replay.prioritised": True, "network.dueling": True, "actors.count": 2},
            0.01,
            id="prioritised dueling double",
        ),
        pytest.param(
            USUAL
            | {
                "network": {"quantiles": 8, "hidden": [64, 64]},
                "learner.learning_rate.start": 0.005,
            },
            0.03,
            id="iqn",
        ),
        pytest.param(
            USUAL | {"network.noisy": True},
            0.03,
            id="noisy",
        ),
        pytest.param(
            REPLAY | TARGET | SETTLING | {"exploration": {"kind": "boltzmann", "temperature": 0.3}},
            0.01,
            id="boltzmann",
        ),
        pytest.param(
            REPLAY | SETTLING | RANDOM | {"learner.target_network": False}, 0.01, id="no target"
        ),
        pytest.param(
            TARGET | SETTLING | RANDOM | {"replay.enabled": False, "learner.batch_size": 4},
            0.01,
            id="no replay",
        ),
    ],
)
def test_learned_q_equals_exact_q(settings, tolerance):
    np.testing.assert_allclose(chain_q(train("Chain", settings)), CHAIN_Q, atol=tolerance)


def test_noise_alone_explores_enough_to_find_the_best_policy_and_its_values():
    # As the noise fades the worse action is no longer tried, so only its rank is pinned down.
    learned = chain_q(train("Chain", USUAL | {"network.noisy": True, "exploration.epsilon": 0}))
    assert learned.argmax(1).tolist() == [1] * 4
    np.testing.assert_allclose(learned[:, 1], CHAIN_Q[:, 1], atol=0.02)


def test_munchausen_learns_its_own_fixed_point_with_wider_action_gaps():
    tau, alpha, exact = 0.1, 0.5, np.zeros((4, 2))
    for _ in range(200):
        values = tau * logsumexp(exact / tau, axis=1)
        backup = np.c_[np.full(4, 0.5), [*0.9 * values[1:], 1]]
        exact = backup + alpha * np.clip(exact - values[:, None], -1, 0)
    munchausen = {"munchausen": True, "munchausen_temperature": tau, "munchausen_scale": alpha}
    settings = USUAL | {"learner": munchausen, "replay.samples_per_insert": 16}
    learned = chain_q(train("Chain", settings))
    np.testing.assert_allclose(learned, exact, atol=0.01)
    assert (np.diff(learned) > 1.5 * np.diff(CHAIN_Q)).all()


PIXELS = USUAL | {
    "network": {"kind": "cnn", "convolutions": [[16, 3, 1]]},
    "learner.learning_rate": 0.005,
}


@pytest.mark.slow
def test_the_pixel_game_cannot_be_won_from_one_frame():
    train("Drift", PIXELS)
    assert abs(qfleet.evaluate("run", "latest", episodes=400).mean) < 0.2


def test_the_pixel_game_is_won_with_a_stack_and_the_policy_stacks_single_frames_itself():
    policy = train("Drift", PIXELS | {"env.frame_stack": 3})
    assert qfleet.evaluate("run", "latest", episodes=200).mean == 1

    env = qfleet.make_env("run")
    for seed in range(20):
        policy.reset()
        first, _ = env.reset(seed=seed)
        blank = np.zeros_like(first)
        assert np.array_equal(policy.q_values(first), policy.q_values([blank, blank, first]))
        second, *_ = env.step(policy.act(first))
        assert np.array_equal(policy.q_values(second), policy.q_values([blank, first, second]))
        assert env.step(policy.act(second))[1] == 1
    with pytest.raises(
        qfleet.BadInputError, match=r"shape \(6, 6\), or a stack of shape \(3, 6, 6"
    ):
        policy.act(np.zeros((2, 6, 6)))
    with pytest.raises(qfleet.BadInputError, match="NaN"):
        policy.q_values(np.full((6, 6), np.nan))


def test_a_policy_acts_in_the_environments_own_numbers():
    policy = train("Echo", USUAL | {"env.kwargs.first_action": -5, "stop.env_steps": 500})
    assert policy.act([1]) == -2
    assert qfleet.evaluate("run", "latest").scores == [-2, -2]


def saved_weights(run):
    files = sorted(Path(run).glob("policies/*.safetensors"))
    return [np.concatenate([*safetensors.numpy.load_file(f).values()], axis=None) for f in files]


def test_one_seed_gives_identical_weights_and_another_does_not():
    settings = REPLAY | {
        "env.id": "CartPole-v1",
        "actors.count": 2,
        "network": {"noisy": True, "quantiles": 2},
        "replay.prioritised": True,
        "eval.every_env_steps": 200,
        "stop.env_steps": 500,
    }
    for run, seed in {"a": 3, "b": 3, "c": 4}.items():
        train("", settings | {"seed": seed}, run)
    a, b, c = (np.array(saved_weights(run)) for run in "abc")
    assert a.size
    assert np.array_equal(a, b)
    assert not np.array_equal(a, c)


@pytest.mark.parametrize(
    ("world", "settings", "source"),
    [
        ("NanReward", {}, "NanReward-v0 returned a NaN or infinite reward"),
        ("Constant", {"learner.learning_rate": 1e30}, "diverged.* Lower learner.learning_rate"),
    ],
)
def test_a_nan_names_its_source_and_leaves_the_saved_policies_finite(world, settings, source):
    early = {"eval.every_env_steps": 50, "replay.warmup_transitions": 200}
    with pytest.raises(qfleet.TrainingError, match=source):
        train(world, USUAL | early | settings)
    assert all(np.isfinite(weights).all() for weights in saved_weights("run"))
    assert np.isfinite(qfleet.load_policy("run").q_values([1])).all()


def test_evaluation_scores_whole_unclipped_games_and_says_so():
    env = {"clip_rewards": True, "life_loss_ends_return": True}
    policy = train("ThreeLives", USUAL | {"env": env, "stop.env_steps": 1000})
    np.testing.assert_allclose([policy.q_values(s)[0] for s in range(6)], [0.9, 1] * 3, atol=0.05)
    scores = qfleet.evaluate("run")
    assert scores.scores == [30, 30]
    assert (scores.protocol["rewards"], scores.protocol["episode"]) == ("unclipped", "whole game")


def test_an_endless_episode_is_capped_and_counted():
    train("Endless", USUAL | {"eval.max_episode_steps": 40, "stop.env_steps": 64})
    scores = qfleet.evaluate("run")
    assert (scores.scores, scores.capped) == ([40, 40], 2)
