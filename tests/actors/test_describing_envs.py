"""How an environment's spaces become a spec."""

from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from qfleet_actors.spaces import describe
from qfleet_core.config_sections import EnvConfig


def spec_of(space):
    env = SimpleNamespace(observation_space=space, action_space=Discrete(3))
    return describe(env, EnvConfig(id="Any-v0", frame_stack=2), masked=False)


@pytest.mark.parametrize(
    ("shape", "channels_last", "image"),
    [
        ((84, 64), False, (2, 84, 64)),
        ((210, 160, 3), True, (6, 210, 160)),
        ((3, 64, 48), False, (6, 64, 48)),
        ((4, 4, 16), True, (32, 4, 4)),
        ((10, 10, 10), True, (20, 10, 10)),  # MinAtar's Seaquest
        ((128,), False, None),
    ],
)
def test_the_channel_axis_is_found(shape, channels_last, image):
    spec = spec_of(Box(0, 255, shape, np.uint8))
    assert (spec.channels_last, spec.images.get(spec.leaves[0])) == (channels_last, image)


@pytest.mark.parametrize(
    ("space", "dtype", "scale"),
    [
        (Box(0, 255, (4,), np.uint8), "uint8", 1 / 255),
        (Box(0, 1, (4,), bool), "uint8", 1),
        (Box(-1000, 1000, (4,), np.int64), "float32", 1),
        (Box(0, 255, (4,), np.float64), "float32", 1),
    ],
)
def test_bytes_stay_bytes_and_are_scaled_to_one(space, dtype, scale):
    assert (spec_of(space).dtype, spec_of(space).scale) == (dtype, scale)
