"""The forms that CONFIG and overrides take."""

import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import qfleet
from qfleet.capacity.plan import check_env
from qfleet.settings import presets
from qfleet.settings.sources import load_config, preset_config
from qfleet_core import config_text
from qfleet_core.config_values import Schedule
from qfleet_core.errors import BadInputError
from worlds import World


@pytest.fixture(autouse=True)
def _keep_the_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def load_text(text, *overrides, encoding="utf-8"):
    Path("my.yaml").write_bytes(text.encode(encoding))
    return load_config("my.yaml", overrides)


def test_overrides_beat_the_file_which_beats_its_preset_which_beats_the_defaults():
    text = "preset: dqn\nlearner:\n  gamma: 0.5\n  n_step: 7\nreplay.capacity: 50_000\n"
    config = load_text(text, "learner.gamma=0.1", "learner.gamma=0.25", "stop.env_steps=null")
    assert (config.learner.gamma, config.learner.n_step) == (0.25, 7)
    assert (config.replay.capacity, config.stop.env_steps) == (50_000, None)
    assert config.env == load_config("dqn").env
    assert config.learner.loss == "huber"


def test_numbers_and_booleans_mean_what_people_mean():
    config = load_text(
        "env: {id: FrozenLake-v1, kwargs: {is_slippery: no, a: On, b: 'no', c: 1e-4}}\n"
        "learner: {learning_rate: 1e-4}\nreplay: {capacity: 1e6}\nseed: 010\n"
    )
    assert config.env.kwargs == {"is_slippery": False, "a": True, "b": "no", "c": 0.0001}
    assert config.learner.learning_rate.at(0) == 0.0001
    assert (config.replay.capacity, config.seed) == (10**6, 10)
    assert load_text(config_text.dump(config)) == config


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(encoding):
    text = "# γ\r\npreset: cartpole\r\nseed: 3\r\n"
    assert load_text(text, encoding=encoding) == load_config("cartpole", ["seed=3"])


def test_a_heading_whose_keys_are_commented_out_changes_nothing():
    text = "preset: cartpole\nlearner:\n#  gamma: 0.5\nenv:\n  kwargs:\n#    a: 1\n"
    assert load_text(text) == load_config("cartpole")


def test_an_override_may_switch_off_what_the_file_tunes():
    saved = config_text.dump(load_config("apex"))
    config = load_text(saved, "replay.enabled=false", "exploration.kind=boltzmann")
    assert (config.prioritised, config.exploration.kind) == (False, "boltzmann")


def test_a_dotted_null_in_a_file_lifts_a_stop_condition():
    assert load_text("preset: cartpole\nstop.score: null\n").stop.score is None


def test_a_schedule_is_linear_then_flat_and_one_end_can_be_overridden():
    schedule = Schedule(start=4, end=1, env_steps=6)
    assert [schedule.at(steps) for steps in (0, 2, 6, 99)] == [4, 3, 1, 1]
    given = [
        "exploration.epsilon={start: 0.8, end: 0, env_steps: 8}",
        "exploration.epsilon.end=0.4",
    ]
    assert load_config("cartpole", given).exploration.epsilon.at(4) == pytest.approx(0.6)


@pytest.mark.parametrize("name", presets.names())
def test_a_printed_preset_reads_back_as_itself(name):
    assert load_text(config_text.dump(preset_config(name))) == preset_config(name)


@pytest.mark.parametrize(
    ("env_id", "kind", "stack", "score"),
    [
        ("CartPole-v1", "mlp", 1, 475),
        ("Acrobot", "mlp", 1, -100),
        ("FrozenLake-v1", "mlp", 1, 0.7),
        ("worlds:Counter-v0", "mlp", 1, None),
        ("worlds:Drift-v0", "cnn", 4, None),
    ],
)
def test_an_id_gets_the_preset_that_suits_it_and_its_own_pass_mark(env_id, kind, stack, score):
    config = load_config(env_id)
    assert (config.network.kind, config.env.frame_stack, config.stop.score) == (kind, stack, score)


class Tiles(World):
    observation_space = spaces.Box(0, 255, (7, 7, 3), np.uint8)

    def __init__(self, most):
        super().__init__()
        self.most = most

    def observe(self):
        return np.full((7, 7, 3), self.most, np.uint8)


@pytest.mark.parametrize(("most", "kind"), [(10, "mlp"), (200, "cnn"), (0, "cnn")])
def test_a_small_grid_of_codes_is_not_taken_for_a_picture(most, kind):
    assert load_config(f"{__name__}:Tiles", {"env.kwargs.most": most}).network.kind == kind


def test_an_atari_id_gets_the_atari_preset():
    assert load_config("ALE/Pong-v5") == load_config("atari", ["env.id=ALE/Pong-v5"])


def test_a_game_that_the_user_preprocesses_keeps_its_own_picture():
    config = load_config("ALE/Pong-v5", ["env.kwargs.obs_type=grayscale"])
    assert (config.env.kwargs, config.learner.optimiser) == ({"obs_type": "grayscale"}, "muon")


@pytest.mark.parametrize("side", [5, 16, 17, 35, 36, 84])
def test_images_of_any_size_get_convolutions_that_fit(side):
    config = load_config("worlds:Drift-v0", [f"env.kwargs.side={side}"])
    assert config.network.kind == "cnn"
    assert list(check_env(config).spec.images.values()) == [(4, side, side)]


def test_a_module_beside_the_config_file_is_found():
    Path("project").mkdir()
    Path("project/beside.py").write_text(
        "import gymnasium, worlds\ngymnasium.register('Beside-v0', worlds.Echo)\n"
    )
    Path("project/my.yaml").write_text("preset: auto\nenv: {id: 'beside:Beside-v0'}\n")
    assert check_env(load_config("project/my.yaml")).spec.actions == 4


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("learner.gamma: 0.5\nlearner: {gamma: 0.9}", "sets learner.gamma twice"),
        ("exploration: {epsilon: 0.1, epsilon.end: 0}", "sets exploration.epsilon twice"),
        ("env.kwargs: {pay: {0: 1.5}}", "env.kwargs.pay has the key 0, which is not text"),
    ],
)
def test_a_key_that_would_be_misread_is_refused(text, message):
    with pytest.raises(BadInputError, match=message):
        load_text(f"preset: cartpole\n{text}")


def test_dots_inside_a_kwarg_are_the_users_own():
    text = "preset: cartpole\nenv.kwargs: {maps: {a.txt: 1}}"
    config = load_text(text, "env.kwargs.maps.b.c=2")
    assert config.env.kwargs == {"maps": {"a.txt": 1, "b": {"c": 2}}}
    assert load_text(config_text.dump(config)) == config


def test_an_environment_object_is_not_a_config():
    with pytest.raises(BadInputError, match="name a class or function"):
        load_config(gym.make("CartPole-v1"))


def test_dir_lists_the_functions_and_each_can_be_had():
    assert {"check", "train", "BadInputError"} <= set(dir(qfleet))
    assert all(callable(getattr(qfleet, name)) for name in qfleet.__all__)
