"""One quiz, posed in every kind of observation space, and written as untidily as people do."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import qfleet


def lit(shape, place, value, dtype):
    array = np.zeros(shape, dtype)
    array[place] = value
    return array


# name: (the space, how it shows a cue of 0, 1 or 2). Where there are several leaves, no one of
# them tells all three cues apart.
FORMS = {
    "scalar": (Box(-1, 1, (), np.float64), lambda cue: cue - 1.0),
    "list": (Box(-9, 9, (2,), np.int16), lambda cue: [cue, -cue]),
    "rank-4": (Box(0, 1, (2, 1, 3, 2)), lambda cue: lit((2, 1, 3, 2), (1, 0, cue), 1, float)),
    "channels-first": (
        Box(0, 255, (3, 7, 5), np.uint8),
        lambda cue: lit((3, 7, 5), cue, 255, int),
    ),
    "channels-last": (
        Box(0, 1, (7, 5, 3), np.float32),
        lambda cue: lit((7, 5, 3), (..., cue), 1, np.float32),
    ),
    "discrete": (Discrete(3, start=-1), lambda cue: np.int8(cue - 1)),
    "multi-discrete": (MultiDiscrete([2, 3], start=[5, -1]), lambda c: (5 + c // 2, c % 2)),
    "multi-binary": (MultiBinary(2), lambda cue: [cue == 1, cue == 2]),
    "tuple": (Tuple([Discrete(2), Box(0, 1, (1,))]), lambda cue: [cue == 1, cue // 2]),
    "dict": (
        Dict(camera=Box(0, 255, (5, 5), np.uint8), more=Dict(pair=Tuple([Discrete(2)] * 2))),
        lambda cue: {
            "more": {"pair": (1, cue % 2)},
            "extra": "not in the space",
            "camera": np.full((5, 5), 255 * (cue == 2), np.uint8),
        },
    ),
}
CNN = {"network": {"kind": "cnn", "convolutions": [[4, 3, 1]]}}


class Quiz(gym.Env):
    """Action `cue − 1` pays 1. With `delay`, the cue is replaced by cue 0 before the answer.

    With `masks`, one more action would pay 5, but is never allowed.
    """

    def __init__(self, form="discrete", delay=False, masks=False, prize=1.0):
        self.observation_space, self.show = FORMS[form]
        self.action_space = Discrete(3 + masks, start=-1)
        self.delay, self.masks, self.prize = delay, masks, prize

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.waiting = int(self.np_random.integers(3)), self.delay
        return self.show(self.cue), self.info([1, 1, 1, 0])

    def step(self, action):
        assert action != 2, "a masked action was played"
        if self.waiting:
            self.waiting = False
            return self.show(0), 0, False, False, self.info([True, True, True, False])
        reward = np.array([self.prize * (action == self.cue - 1)])
        return self.show(0), reward, np.True_, 0, self.info([0, 0, 0, 0] if self.cue else None)

    def info(self, mask):
        odd = {"odd": [None, "text", 1.5][self.cue], "ragged": np.zeros(self.cue), 3: {self}}
        return odd | ({"action_mask": mask} if self.masks and mask else {})


QUICK = {
    "env.id": "quizzes:Quiz",
    "actors.chunk_steps": 4,
    "exploration.epsilon": 1,
    "replay": {"warmup_transitions": 64, "samples_per_insert": 8},
    "learner": {"batch_size": 32, "learning_rate": 0.01, "threads": 1, "gamma": 0.5},
    "eval.episodes": 12,
    "metrics.port": None,
    "stop.env_steps": 500,
}


def train(*changes, out="run", **kwargs):
    overrides = {"env.kwargs": kwargs}
    for change in changes:
        overrides |= change
    return qfleet.train(QUICK, overrides, out=out, serial=True, progress=False)
