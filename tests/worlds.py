"""Small environments whose right answers are known. Name one as `worlds:Counter-v0`."""

import itertools
import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces


def world(cls):
    gym.register(f"{cls.__name__}-v0", cls)
    return cls


class World(gym.Env):
    """Two actions and one observation. An episode hits its time limit after `limit` steps."""

    observation_space = spaces.Box(0, 1, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, limit=5):
        self.limit, self.steps = limit, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        self.begin()
        return self.observe(), self.info()

    def step(self, action):
        assert self.action_space.contains(action)
        self.steps += 1
        reward, terminated = self.play(int(action))
        truncated = not terminated and self.steps == self.limit
        return self.observe(), reward, terminated, truncated, self.info()

    def begin(self):
        """Sets up an episode."""

    def play(self, action):
        """The reward, and whether the episode terminates."""
        return 1.0, False

    def observe(self):
        return np.ones(1, np.float32)

    def info(self):
        return {}


@world
class Constant(World):
    """Every step pays `reward`, up to a time limit. At γ = 0.9, Q is 10 times the reward."""

    def __init__(self, limit=5, reward=1.0):
        super().__init__(limit)
        self.reward = reward

    def play(self, action):
        return self.reward, False


@world
class Counter(World):
    """The observation is (name, episode, step), so that any stored transition can be audited.

    The name comes from the seed, and is never 0. Episodes take their lengths, and the reward of
    each of their steps, from `lengths` and `rewards` in turn.
    """

    observation_space = spaces.Box(0, 2**24, (3,), np.float32)

    def __init__(self, lengths=(1, 3, 7), rewards=(1.0,), truncate=False):
        super().__init__()
        self.lengths, self.rewards, self.truncate = lengths, rewards, truncate
        self.name, self.episode = 0, -1

    def begin(self):
        self.name = self.name or int(self.np_random.integers(1, 2**24))
        self.episode += 1
        self.limit = self.lengths[self.episode % len(self.lengths)]

    def play(self, action):
        reward = self.rewards[self.episode % len(self.rewards)]
        return reward, self.steps == self.limit and not self.truncate

    def observe(self):
        return np.array([self.name, self.episode, self.steps], np.float32)


@world
class ThreeLives(World):
    """Each life lasts two steps, and its second pays 10. The observation is the step, of 6."""

    observation_space = spaces.Discrete(7)

    def __init__(self):
        super().__init__(limit=None)

    def play(self, action):
        return (0.0 if self.steps % 2 else 10.0), self.steps == 6

    def observe(self):
        return self.steps

    def info(self):
        return {"lives": 3 - self.steps // 2}


@world
class Sleeping(World):
    """Each step sleeps. With `after`, only once this copy has made that many quick steps."""

    def __init__(self, seconds=0.01, after=0, limit=5):
        super().__init__(limit)
        self.seconds, self.after, self.calls = seconds, after, itertools.count()

    def play(self, action):
        if next(self.calls) >= self.after:
            time.sleep(self.seconds)
        return 1.0, False


@world
class Raising(World):
    """Every step raises, once this copy has made `after` steps. 100 gets past the launch check."""

    def __init__(self, after=0):
        super().__init__()
        self.after, self.calls = after, itertools.count()

    def play(self, action):
        if next(self.calls) >= self.after:
            raise ZeroDivisionError("the simulator has a bug")
        return 1.0, False


@world
class NanReward(World):
    """Pays 1, but for one NaN after this copy has made `after` steps."""

    def __init__(self, after=100):
        super().__init__()
        self.after, self.calls = after, itertools.count()

    def play(self, action):
        return (np.nan if next(self.calls) == self.after else 1.0), False


@world
class Endless(World):
    """Pays 1 a step for ever."""

    def __init__(self):
        super().__init__(limit=None)


@world
class Echo(World):
    """The reward is the action, so a score reveals what was played. Episodes terminate."""

    def __init__(self, actions=4, length=1, first_action=0):
        super().__init__(length)
        self.action_space = spaces.Discrete(actions, start=first_action)

    def play(self, action):
        return float(action), self.steps == self.limit


@world
class Chain(World):
    """Four cells. Action 1 moves right, and pays 1 on leaving the last; action 0 quits for 0.5.

    Episodes start in any cell. Q(cell, 0) = 0.5 and Q(cell, 1) = γ max Q(cell + 1).
    """

    observation_space = spaces.Discrete(4)

    def __init__(self):
        super().__init__(limit=None)

    def begin(self):
        self.cell = int(self.np_random.integers(4))

    def play(self, action):
        if action == 0 or self.cell == 3:
            return (1.0 if action else 0.5), True
        self.cell += 1
        return 0.0, False

    def observe(self):
        return self.cell


@world
class Drift(World):
    """A dot moves one column left or right. Naming the way pays 1, and the other way −1.

    The first step shows the move and pays nothing; the second is the answer. Columns wrap round,
    and the start and the way are independent and uniform. So the frame that the answer is given
    on says nothing of the way, and every policy that sees one frame has an expected score of 0.
    """

    def __init__(self, side=6):
        super().__init__(limit=None)
        self.side = side
        self.observation_space = spaces.Box(0, 255, (side, side), np.uint8)

    def begin(self):
        self.column, self.way = (int(self.np_random.integers(n)) for n in (self.side, 2))

    def play(self, action):
        if self.steps == 2:
            return (1.0 if action == self.way else -1.0), True
        self.column = (self.column + 2 * self.way - 1) % self.side
        return 0.0, False

    def observe(self):
        frame = np.zeros((self.side, self.side), np.uint8)
        frame[self.steps + 1, self.column] = 255
        return frame
