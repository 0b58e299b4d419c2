"""Atari games on ALE's native vector environment, which skips, pools and resizes frames in C++."""

from typing import Any

import ale_py
import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space

from qfleet_core.errors import BadInputError
from qfleet_core.spec import Array

ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)

# Options of AtariVectorEnv that would break the data path, and what to set instead.
_MANAGED = {
    "stack_num": "env.frame_stack",
    "reward_clipping": "env.clip_rewards",
    "episodic_life": "env.life_loss_ends_return",
    "life_loss_info": "env.life_loss_ends_return",
    "num_threads": "actors.threads",
    "num_envs": "actors.envs_per_actor",
    "batch_size": "actors.envs_per_actor",
    "autoreset_mode": "nothing: qfleet handles resets",
}


def is_atari(registration: EnvSpec) -> bool:
    return registration.entry_point == "ale_py.env:AtariEnv"


def settings(registration: EnvSpec, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The id's settings under the user's. A step is four frames whichever id names the game."""
    for key in kwargs.keys() & _MANAGED.keys():
        raise BadInputError(f"env.kwargs.{key} cannot be set for Atari. Use {_MANAGED[key]}.")
    sticky = kwargs.get("repeat_action_probability", 0)
    if not (isinstance(sticky, int | float) and 0 <= sticky <= 1):  # ALE would take anything
        raise BadInputError(
            f"env.kwargs.repeat_action_probability={sticky}: should be a number from 0 to 1."
        )
    return {**registration.kwargs, "frameskip": 4, **kwargs}


class AtariGames(VectorEnv[Array, Array, Array]):
    """Several games that give single frames and true rewards, and end only when the game does."""

    def __init__(self, options: dict[str, Any], count: int, threads: int) -> None:
        self._games = ale_py.AtariVectorEnv(
            num_envs=count, num_threads=threads, stack_num=1, reward_clipping=False, **options
        )
        shape = self._games.single_observation_space.shape
        assert shape is not None
        self.num_envs = count
        self.single_observation_space = gym.spaces.Box(0, 255, shape[1:], np.uint8)
        self.single_action_space = self._games.single_action_space
        self.observation_space = batch_space(self.single_observation_space, count)
        self.action_space = self._games.action_space

    def reset(
        self, *, seed: int | list[int] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        seeds = np.array(seed, np.int32) if isinstance(seed, list) else seed
        stacks: Array
        stacks, info = self._games.reset(seed=seeds)
        return stacks[:, 0], info

    def step(self, actions: Array) -> tuple[Array, Array, Array, Array, dict[str, Any]]:
        stacks, rewards, terminated, truncated, info = self._games.step(actions)
        return stacks[:, 0], rewards, terminated, truncated, info

    def close_extras(self, **kwargs: Any) -> None:
        del self._games  # its threads end only with it, and it complains at exit if it is left


class AtariGame(gym.Env[Array, int]):
    """One game, preprocessed exactly as in training."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._games = AtariGames(options, count=1, threads=1)
        self.observation_space = self._games.single_observation_space
        self.action_space = self._games.single_action_space

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        frames, info = self._games.reset(seed=seed)
        return frames[0], {"lives": int(info["lives"][0])}

    def step(self, action: int) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        if not self.action_space.contains(action):  # ALE would hang
            raise BadInputError(f"Action {action} is not in {self.action_space}.")
        frames, rewards, terminated, truncated, info = self._games.step(np.array([action]))
        lives = {"lives": int(info["lives"][0])}
        return frames[0], float(rewards[0]), bool(terminated[0]), bool(truncated[0]), lives

    def close(self) -> None:
        self._games.close()
