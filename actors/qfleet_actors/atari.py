"""Atari games on ALE's native vector environment, which skips, pools and resizes frames in C++.

What that cannot do, and a game that the user preprocesses, is left to Gymnasium.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import ale_py
import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.wrappers import AtariPreprocessing, TimeLimit

from qfleet_core import kwargs as stored_kwargs
from qfleet_core.config_sections import EnvConfig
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
_PICTURE_KEYS = {"img_height", "img_width", "grayscale", "noop_max"}
_ONLY_NATIVE_KEYS = _PICTURE_KEYS | {"maxpool", "use_fire_reset", "thread_affinity_offset"}
_ONLY_GYMNASIUM_KEYS = {"mode", "difficulty", "render_mode"}
_PREPROCESSORS = {
    *("AtariPreprocessing", "GrayscaleObservation", "ResizeObservation"),
    *("AtariWrapper", "WarpFrame"),  # Stable-Baselines3's, and its ancestors'
}


def is_atari(registration: EnvSpec) -> bool:
    return registration.entry_point == "ale_py.env:AtariEnv"


def is_raw(registration: EnvSpec, config: EnvConfig) -> bool:
    """Whether the user does the preprocessing, and so gets the game as `gymnasium.make` has it."""
    if config.conventions == 1:
        return False
    names = {wrapper.id.partition(":")[2] for wrapper in config.wrappers}
    if names & _PREPROCESSORS or config.kwargs.keys() & {"obs_type", "sound_obs"}:
        return True
    unskipped = (registration.kwargs | config.kwargs).get("frameskip") == 1
    return bool(names) and unskipped and not config.kwargs.keys() & _ONLY_NATIVE_KEYS


def is_native(registration: EnvSpec, config: EnvConfig) -> bool:
    return not (is_raw(registration, config) or config.kwargs.keys() & _ONLY_GYMNASIUM_KEYS)


def is_batched(registration: EnvSpec, config: EnvConfig) -> bool:
    """Whether one native vector environment can play all of an actor's games."""
    alone = config.wrappers or config.own_process or "max_episode_steps" in config.kwargs
    return is_atari(registration) and is_native(registration, config) and not alone


def settings(registration: EnvSpec, config: EnvConfig) -> dict[str, Any]:
    """The id's settings under the user's, without `max_episode_steps`, which is not ALE's.

    A step is four frames whichever id names the game, unless wrappers may be doing the skipping.
    """
    kwargs = stored_kwargs.from_json(config.kwargs)
    kwargs.pop("max_episode_steps", None)
    for key in kwargs.keys() & _MANAGED.keys():
        raise BadInputError(f"env.kwargs.{key} cannot be set for Atari. Use {_MANAGED[key]}.")
    sticky = kwargs.get("repeat_action_probability", 0)
    if not (isinstance(sticky, int | float) and 0 <= sticky <= 1):  # ALE would take anything
        raise BadInputError(
            f"env.kwargs.repeat_action_probability={sticky}: should be a number from 0 to 1."
        )
    skipped = config.wrappers and config.conventions > 1 and registration.kwargs["frameskip"] == 1
    skip = {} if skipped or is_raw(registration, config) else {"frameskip": 4}
    return {**registration.kwargs, **skip, **kwargs}


def make_game(registration: EnvSpec, config: EnvConfig) -> gym.Env[Any, Any]:
    options = settings(registration, config)
    game: gym.Env[Any, Any]
    make = partial(gym.make, registration, disable_env_checker=True)
    if is_native(registration, config):
        game = AtariGame(options)
    elif is_raw(registration, config):
        _refuse(options, _ONLY_NATIVE_KEYS, "a game that you preprocess yourself")
        game = stored_kwargs.call(make, options, {"frameskip"})
    else:
        _refuse(options, _ONLY_NATIVE_KEYS - _PICTURE_KEYS, "mode, difficulty or render_mode")
        size = (options.pop("img_width", 84), options.pop("img_height", 84))
        noops, grey = options.pop("noop_max", 30), options.pop("grayscale", True)
        skip, options["frameskip"] = options["frameskip"], 1
        game = AtariPreprocessing(make(**options), noops, skip, size, grayscale_obs=grey)
    limit: Any = config.kwargs.get("max_episode_steps")
    return game if limit in (None, -1) else TimeLimit(game, limit)


def _refuse(options: dict[str, Any], keys: set[str], situation: str) -> None:
    for key in sorted(options.keys() & keys):
        raise BadInputError(
            f"env.kwargs.{key} belongs to ALE's own preprocessing, which cannot be used with "
            f"{situation}. Leave it out, or start from a preset that does not set it."
        )


class AtariGames:
    """Several games that give single frames and true rewards, and end only when the game does."""

    def __init__(self, options: dict[str, Any], count: int, threads: int) -> None:
        self._games = ale_py.AtariVectorEnv(
            num_envs=count, num_threads=threads, stack_num=1, reward_clipping=False, **options
        )
        shape = self._games.single_observation_space.shape
        assert shape is not None
        self.observation_space = gym.spaces.Box(0, 255, shape[1:], np.uint8)
        self.action_space = self._games.single_action_space

    def reset(self, *, seed: int | list[int] | None) -> tuple[Array, dict[str, Any]]:
        seeds = np.array(seed, np.int32) if isinstance(seed, list) else seed
        stacks: Array
        stacks, info = self._games.reset(seed=seeds)
        return stacks[:, 0], info

    def step(self, actions: Array) -> tuple[Array, Array, Array, Array, dict[str, Any]]:
        stacks, rewards, terminated, truncated, info = self._games.step(actions)
        return stacks[:, 0], rewards, terminated, truncated, info

    def stepping(self, actions: Array) -> Iterator[tuple[Array, Array, Array, Array, Any]]:
        yield self.step(actions)

    def close(self) -> None:
        vars(self).pop("_games", None)  # its threads end only with it, and it complains if left


def _single(info: dict[str, Any]) -> dict[str, Any]:
    return {key: int(info[key][0]) for key in ("lives", "frame_number")}


class AtariGame(gym.Env[Array, int]):
    """One game, preprocessed exactly as in training."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._games = AtariGames(options, count=1, threads=1)
        self.observation_space = self._games.observation_space
        self.action_space = self._games.action_space

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        frames, info = self._games.reset(seed=seed)
        return frames[0], _single(info)

    def step(self, action: int) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        if not self.action_space.contains(action):  # ALE would hang
            raise BadInputError(f"Action {action} is not in {self.action_space}.")
        frames, rewards, terminated, truncated, info = self._games.step(np.array([action]))
        return frames[0], float(rewards[0]), bool(terminated[0]), bool(truncated[0]), _single(info)

    def close(self) -> None:
        self._games.close()
