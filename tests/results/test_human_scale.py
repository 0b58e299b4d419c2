"""Which ways of playing an Atari game can be put on the human scale."""

import pytest

from qfleet.results import atari_scores
from qfleet_core.config_sections import EnvConfig

RAW = "PongNoFrameskip-v4"
PREPROCESS, CLIP = "gymnasium.wrappers:AtariPreprocessing", "gymnasium.wrappers:ClipReward"


def limit(steps):
    return {"id": "gymnasium.wrappers:TimeLimit", "kwargs": {"max_episode_steps": steps}}


def pong(**settings):
    return EnvConfig(**{"id": "ALE/Pong-v5"} | settings)


@pytest.mark.parametrize(
    ("env", "steps", "reason"),
    [
        (pong(), 26_999, "after 107,996 frames"),
        (pong(kwargs={"max_episode_steps": 100}), 27_000, "after 400 frames"),
        (pong(kwargs={"max_num_frames_per_episode": 18_000}), 27_000, "after 18,000 frames"),
        (pong(kwargs={"frameskip": 2}), 27_000, "after 54,000 frames"),
        (pong(id=RAW, kwargs={"obs_type": "ram"}), 27_000, "after 27,000 frames"),
        (pong(id=RAW, wrappers=[limit(27_000), PREPROCESS]), 27_000, "after 27,000 frames"),
        (pong(kwargs={"difficulty": 1}), 27_000, "another mode or difficulty"),
        (pong(wrappers=["copied:EpisodicLifeEnv"]), 27_000, "at a lost life"),
        (pong(wrappers=["mine:FirstPoint"]), 27_000, "mine:FirstPoint may end games early"),
        (pong(wrappers=[CLIP], scores="wrapped"), 27_000, "those that leave"),
    ],
)
def test_a_protocol_that_changes_what_a_score_is_has_no_reference(env, steps, reason):
    assert atari_scores.reference(env, steps) is None
    assert reason in atari_scores.objection(env, steps)


@pytest.mark.parametrize(
    ("env", "steps", "caveat"),
    [
        (pong(id=RAW), 27_000, None),
        (pong(id=RAW, kwargs={"max_num_frames_per_episode": 0}), 27_000, None),
        (pong(id=RAW, kwargs={"max_num_frames_per_episode": 0}), 10**6, "a cap of 108,000"),
        (pong(id=RAW, kwargs={"frameskip": 5}), 27_000, "four frames a step"),
        (pong(id=RAW, kwargs={"full_action_space": True}), 27_000, "own actions only"),
        (pong(id=RAW, wrappers=[PREPROCESS, limit(27_000), CLIP]), 27_000, "no-ops"),
    ],
)
def test_whole_games_have_a_reference_that_names_any_lesser_difference(env, steps, caveat):
    found = atari_scores.reference(env, steps).caveat
    assert caveat in found if caveat else found is None
