"""A courier on a small map, with Dict observations and action masks."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

MOVES = np.array([(-1, 0), (0, 1), (1, 0), (0, -1)])
PICK_UP, DELIVER = 4, 5


class Courier(gym.Env):
    """Fetch the parcel and bring it to the top left corner. That pays 1, and a step costs 0.02."""

    def __init__(self, side=3, far_start=False):
        self.side, self.far_start = side, far_start
        self.action_space = spaces.Discrete(6)
        self.observation_space = spaces.Dict(
            courier=spaces.MultiDiscrete([side, side]),
            parcel=spaces.MultiDiscrete([side, side]),
            carrying=spaces.Discrete(2),
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.courier, self.parcel = self.np_random.integers(self.side, size=(2, 2))
        if self.far_start:
            self.courier[:] = self.side - 1
        self.carrying = False
        return self.observe()

    def step(self, action):
        if not self.mask()[action]:
            raise ValueError(f"Action {action} is not allowed here")
        if action == PICK_UP:
            self.carrying, self.parcel = True, np.zeros(2, int)
        elif action != DELIVER:
            self.courier = self.courier + MOVES[action]
        observation, info = self.observe()
        delivered = action == DELIVER
        return observation, 1.0 if delivered else -0.02, delivered, False, info

    def mask(self):
        ahead = self.courier + MOVES
        on_map = ((ahead >= 0) & (ahead < self.side)).all(1)
        there = (self.courier == self.parcel).all()
        return np.array([*on_map, there and not self.carrying, there and self.carrying])

    def observe(self):
        observation = {"courier": self.courier, "parcel": self.parcel, "carrying": self.carrying}
        return observation, {"action_mask": self.mask()}
