"""Environments that sleep, so that a benchmark can show more than two cores would allow."""

import time

import gymnasium as gym

from qfleet_actors.envs import make_env
from qfleet_core.config_sections import EnvConfig


class Paced(gym.Env):
    """Another environment, with a sleep in every step."""

    def __init__(self, inner: str, seconds: float):
        self._env, self._seconds = make_env(EnvConfig(id=inner)), seconds
        self.observation_space = self._env.observation_space
        self.action_space = self._env.action_space

    def reset(self, *, seed=None, options=None):
        return self._env.reset(seed=seed)

    def step(self, action):
        time.sleep(self._seconds)
        return self._env.step(action)


gym.register("Paced-v0", Paced)
