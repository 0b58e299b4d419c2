"""Environments with large observations that cost little to step."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Noise(gym.Env[Any, int]):
    """Shows random floats or bytes, which do not compress."""

    action_space = spaces.Discrete(4)

    def __init__(self, shape: tuple[int, ...], dtype: str) -> None:
        self.observation_space = spaces.Box(0, 255, shape, np.dtype(dtype).type)
        size = int(np.prod(shape))
        self._pool = np.random.default_rng(0).uniform(0, 255, 2 * size).astype(dtype)
        self._shape, self._size, self._steps = shape, size, 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._steps = 0
        return self._observe(), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._steps += 1
        return self._observe(), float(action == 0), False, self._steps == 100, {}

    def _observe(self) -> Any:
        start = self.np_random.integers(self._size)
        return self._pool[start : start + self._size].reshape(self._shape)
