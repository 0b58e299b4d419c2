"""A run's config.yaml repeats the run."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import qfleet
from qfleet.settings import presets
from qfleet.settings.sources import load_config, preset_config
from qfleet_core import config_text
from qfleet_core.config import Config

SWITCHES = {
    "actors.count": [1, "auto"],
    "actors.device": ["cpu", "cuda"],
    "env.frame_stack": [1, 4],
    "exploration.kind": ["epsilon", "ladder", "boltzmann"],
    "network.kind": ["mlp", "cnn", "impala", "my:Net"],
    "network.hidden": [[], [8]],
    "network.quantiles": [None, 3],
    "network.pool_size": [None, 3],
    "replay.enabled": [False, True],
    "replay.prioritised": [False, True],
    "learner.device": ["cpu", "auto"],
    "learner.munchausen": [False, True],
    "learner.target_network": [False, True],
    "learner.n_step": [1, 3],
    "metrics.port": [None, 0],
}
TUNED = {
    "env": {"clip_rewards": True},
    "actors": {"min_count": 2, "max_count": 3, "gpu_fraction": 0.25},
    "exploration": {"epsilon": 0.5, "ladder_base": 0.5, "ladder_exponent": 1, "temperature": 2},
    "network": {
        "kwargs": {"a": 1},
        "convolutions": [[2, 3, 1]],
        **dict.fromkeys(("impala_width", "residual_layers", "pool_channels"), 3),
        "bins": 21,
        **dict.fromkeys(("spectral_norm", "centre_images", "frame_differences"), True),
        **dict.fromkeys(("layer_norm", "dueling", "noisy", "position_bias"), True),
    },
    "replay": {
        **dict.fromkeys(("warmup_transitions", "samples_per_insert", "shards"), 2),
        **dict.fromkeys(("priority_exponent", "importance_exponent"), 1),
    },
    "learner": {
        "precision": "float32",
        "cuda_graph": False,
        "double": False,
        "loss": "squared",
        "action_gap": 0.5,
        "publish_target": True,
        "cut_at_new_rewards": True,
        "target_period_updates": 7,
        **dict.fromkeys(("munchausen_temperature", "munchausen_scale", "target_mix"), 0.5),
    },
    "metrics": {"host": "localhost"},
}


@settings(max_examples=60)
@given(
    preset=st.sampled_from(presets.names()),
    switches=st.fixed_dictionaries({key: st.sampled_from(v) for key, v in SWITCHES.items()}),
)
def test_whatever_is_switched_off_the_saved_file_gives_the_same_config(preset, switches):
    tuned = config_text.merge(preset_config(preset).model_dump(mode="json"), TUNED)
    config = Config.model_validate(config_text.merge(tuned, switches))
    tried = {key for key, _ in config_text.leaves(TUNED)} | {"network.kwargs", *SWITCHES}
    assert config.inert_keys().keys() <= tried
    Path("my.yaml").write_text(config_text.dump(config))
    assert load_config("my.yaml") == config


class Net(torch.nn.Sequential):
    def __init__(self, shape, actions):
        super().__init__(torch.nn.Flatten(), torch.nn.Linear(int(np.prod(shape)), actions))


@pytest.mark.slow
@pytest.mark.parametrize("recorded", [True, False], ids=["today", "an earlier release"])
def test_an_own_network_over_picture_settings_is_repeated_by_its_file(recorded):
    given = {
        "env.id": "worlds:Drift-v0",
        "env.frame_stack": 2,
        "network": {"kind": "cnn", "centre_images": True, "frame_differences": True},
        "actors.envs_per_actor": 2,
        "replay.warmup_transitions": 16,
        "learner.batch_size": 16,
        "eval": {"episodes": 1, "max_episode_steps": 2},
        "stop.env_steps": 64,
    }
    quietly = {"serial": True, "progress": False}
    qfleet.train(given, [f"network.kind={__name__}:Net"], out="run", **quietly)
    if not recorded:
        saved = Path("run/config.yaml")
        saved.write_text(
            re.sub(r"  (centre_images|frame_differences): true\n", "", saved.read_text())
        )
    qfleet.train("run/config.yaml", out="again", **quietly)
    first, second = (qfleet.load_policy(run, "latest") for run in ("run", "again"))
    picture = np.arange(36, dtype=np.uint8).reshape(6, 6)
    assert first.updates > 0
    assert first.q_values(picture).tolist() == second.q_values(picture).tolist()
    resumed = qfleet.train("run/config.yaml", ["stop.env_steps=96"], out="run", **quietly)
    assert (resumed.restored_updates, resumed.env_steps) == (first.updates, 96)


@pytest.mark.parametrize("read", [yaml.safe_load, lambda text: config_text.parse(text, "")])
def test_readers_of_yaml_1_1_and_1_2_take_the_saved_file_alike(read):
    texts = ["1e-4", "1:30", "0o7", "010", "no", "oN", "=", "2001-01-01", "", "é😀", "a\x85\n b"]
    config = load_config("cartpole", {"env.kwargs": {"texts": texts, "numbers": [1e-8, 1e22, 0.1]}})
    saved = read(config_text.dump(config))
    assert saved["env"]["kwargs"] == config.env.kwargs
    assert saved["learner"]["adam_epsilon"] == 1e-8
