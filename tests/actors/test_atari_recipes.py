"""The usual ways of setting up an Atari game give what Gymnasium gives."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers

import qfleet
from qfleet.results import atari_scores
from qfleet.settings.sources import load_config
from qfleet_actors.envs import make_env
from qfleet_actors.probe import probe
from qfleet_core.config_sections import EnvConfig

pytest.importorskip("cv2")

SKIP = "gymnasium.wrappers:MaxAndSkipObservation"
PREPROCESS = "gymnasium.wrappers:AtariPreprocessing"
GREY = "gymnasium.wrappers:GrayscaleObservation"
RECORD = "gymnasium.wrappers:RecordEpisodeStatistics"


def played(env, steps=30):
    with env:
        outcomes = [env.reset(seed=3)[:1]]
        outcomes += [env.step(step % 3)[:4] for step in range(steps)]
    return outcomes


@pytest.mark.parametrize(
    ("env_id", "kwargs", "listed", "frames"),
    [
        ("PongNoFrameskip-v4", {}, [SKIP], 4),
        ("PongNoFrameskip-v4", {}, [RECORD], 1),
        ("ALE/Breakout-v5", {"frameskip": 1}, [PREPROCESS], 4),
        ("ALE/Breakout-v5", {}, [GREY], 4),
        ("ALE/Pong-v5", {"obs_type": "ram", "max_episode_steps": 30}, [], 4),
    ],
)
def test_a_game_that_the_user_preprocesses_is_gymnasiums(env_id, kwargs, listed, frames):
    config = EnvConfig(id=env_id, kwargs=kwargs, wrappers=listed)
    theirs = gym.make(env_id, **kwargs)
    for path in listed:
        theirs = getattr(wrappers, path.partition(":")[2])(theirs)
    np.testing.assert_equal(played(make_env(config)), played(theirs))
    assert probe(config, 4).spec.habits.frames_per_step == frames


def test_a_mode_gets_the_standard_preprocessing_and_no_human_score():
    config = EnvConfig(id="ALE/Freeway-v5", kwargs={"mode": 1})
    theirs = wrappers.AtariPreprocessing(gym.make(config.id, mode=1, frameskip=1))
    np.testing.assert_equal(played(make_env(config)), played(theirs))
    assert atari_scores.reference(config) is None


def test_episodes_of_one_life_have_no_human_score():
    def reference(**kwargs):
        listed = [{"id": PREPROCESS, "kwargs": kwargs}]
        return atari_scores.reference(EnvConfig(id="BreakoutNoFrameskip-v4", wrappers=listed))

    assert (reference().human, reference(terminal_on_life_loss=True)) == (30.5, None)


def test_a_step_limit_or_a_plain_wrapper_leaves_the_preprocessing_as_it_was():
    plain = played(make_env(EnvConfig(id="ALE/Pong-v5")))
    config = EnvConfig(id="ALE/Pong-v5", kwargs={"max_episode_steps": 30}, wrappers=[RECORD])
    limited = played(make_env(config))
    np.testing.assert_equal(limited[:-1], plain[:-1])
    assert (limited[-1][3], plain[-1][3]) == (True, False)


def test_options_of_the_two_kinds_of_preprocessing_do_not_mix():
    with pytest.raises(qfleet.BadInputError, match=r"env\.kwargs\.img_height belongs to ALE's own"):
        make_env(load_config("pong", ["env.kwargs.obs_type=ram"]).env)


@pytest.mark.slow
def test_the_status_counts_the_emulators_frames_and_ram_picks_the_vector_preset():
    tiny = {"actors.envs_per_actor": 1, "replay.capacity": 2000, "stop.env_steps": 20}
    tiny |= {"eval": {"episodes": 1, "max_episode_steps": 2}, "env.kwargs.obs_type": "ram"}
    skip = {"id": SKIP, "kwargs": {"skip": 3}}
    status = qfleet.train("PongNoFrameskip-v4", tiny | {"env.wrappers": [skip]}, serial=True)
    assert (status.env_steps, status.frames) == (20, 60)
    assert qfleet.load_policy(status.run).info.network.kind == "mlp"
