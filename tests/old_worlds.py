"""Environments that the runs in fixtures/format-1 were trained on. Never change them."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Holes(gym.Env):
    """Its mask lies in the observation, beside stacked pictures. Format 1 read both as numbers."""

    action_space = spaces.Discrete(3)
    observation_space = spaces.Dict(
        action_mask=spaces.MultiBinary(3), film=spaces.Box(0, 255, (2, 5, 5, 1), np.uint8)
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        film = self.np_random.integers(256, size=(2, 5, 5, 1), dtype=np.uint8)
        observation = {"action_mask": np.array([1, 0, 0], np.int8), "film": film}
        return observation, action + self.np_random.random(), False, False, {}
