import numpy as np
import pytest
from scipy import stats

from qfleet.results import atari_scores
from qfleet.results.statistics import bootstrap_interval, interquartile_mean, mean, mean_interval
from qfleet_core.config_sections import EnvConfig


def test_the_interval_of_a_mean_is_students():
    # s = 2, and t(0.975, 2) = 4.303 from tables. The normal 1.96 would give 2.26.
    assert mean_interval([8, 10, 12]) == pytest.approx((10 - 4.968, 10 + 4.968), abs=1e-3)
    assert mean_interval([3, 3]) == (3, 3)
    assert mean_interval([3]) is None


@pytest.mark.parametrize("runs", range(1, 14))
def test_the_interquartile_mean_is_scipys_trimmed_mean(runs):
    scores = np.random.default_rng(runs).lognormal(size=(runs, 3))
    assert interquartile_mean(scores) == pytest.approx(stats.trim_mean(scores, 0.25))


def test_the_bootstrap_agrees_with_scipys():
    games = list(np.random.default_rng(1).normal([[0], [5]], 1, size=(2, 30)))
    theirs = stats.bootstrap(
        games,
        lambda *drawn, axis: stats.trim_mean(np.concatenate(drawn, axis), 0.25, axis),
        method="percentile",
        random_state=0,
    )
    ours = bootstrap_interval(games, interquartile_mean)
    assert ours == pytest.approx(tuple(theirs.confidence_interval), abs=0.03)


def test_the_bootstrap_resamples_seeds_and_never_games():
    assert list(bootstrap_interval([np.zeros(3), np.full(3, 10.0)], mean)) == [5, 5]
    assert bootstrap_interval([np.zeros(1), np.ones(1)], mean) is None


@pytest.mark.parametrize("env_id", ["ALE/MsPacman-v5", "ale_py:MsPacmanNoFrameskip-v4"])
def test_every_id_of_a_game_finds_its_reference_scores(env_id):
    reference = atari_scores.reference(EnvConfig(id=env_id))
    assert (reference.random, reference.human) == (307.3, 6951.6)
    assert [reference.normalise(score) for score in (307.3, 6951.6)] == [0, 1]


def test_the_reference_says_when_its_protocol_differs():
    assert "no sticky actions" in atari_scores.reference(EnvConfig(id="ALE/Pong-v5")).caveat
    unsticky = EnvConfig(id="ALE/Pong-v5", kwargs={"repeat_action_probability": 0})
    assert atari_scores.reference(unsticky).caveat is None


@pytest.mark.parametrize("env_id", ["ALE/Tetris-v5", "CartPole-v1", "Nowhere-v0", "mine:Pong-v0"])
def test_only_the_57_games_have_a_reference(env_id):
    assert atari_scores.reference(EnvConfig(id=env_id)) is None
