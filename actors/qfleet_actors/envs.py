"""Finding and making environments."""

import importlib
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, parse_env_id
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from qfleet_actors import atari
from qfleet_core.config import EnvConfig
from qfleet_core.errors import BadInputError, did_you_mean

Env = gym.Env[Any, Any]
Envs = VectorEnv[Any, Any, Any]


class UnknownEnvError(BadInputError):
    """No environment has this id."""


def find_env(env_id: str) -> EnvSpec:
    """The registration of an id, after importing whatever registers it."""
    module, _, name = env_id.rpartition(":")
    if module:
        try:
            importlib.import_module(module)
        except Exception as error:
            raise BadInputError(
                f"env.id={env_id}: importing {module} failed with {type(error).__name__}: {error}. "
                "The module must be installed, in the current folder or beside the config file."
            ) from error
    if name.startswith("MinAtar/") and "MinAtar/Breakout-v1" not in gym.registry:
        try:
            importlib.import_module("minatar.gym").register_envs()
        except ImportError as error:
            raise BadInputError(f"env.id={env_id} needs MinAtar: pip install minatar") from error
    try:
        namespace, base, version = parse_env_id(name)
        version = find_highest_version(namespace, base) if version is None else version
        return gym.registry[get_env_id(namespace, base, version)]
    except (gym.error.Error, KeyError):
        raise UnknownEnvError(
            f"env.id={env_id} is not a registered environment.{did_you_mean(name, gym.registry)}"
        ) from None


def make_env(config: EnvConfig) -> Env:
    registration = find_env(config.id)
    if atari.is_atari(registration):
        return atari.AtariGame(atari.settings(registration, config.kwargs))
    options: dict[str, Any] = {"disable_env_checker": True, **config.kwargs}
    return gym.make(registration.id, **options)


def make_envs(config: EnvConfig, count: int, threads: int = 1) -> Envs:
    """Environments stepped together. The step after an episode's last one only resets."""
    registration = find_env(config.id)
    if atari.is_atari(registration):
        return atari.AtariGames(atari.settings(registration, config.kwargs), count, threads)
    makers = [partial(make_env, config)] * count
    return SyncVectorEnv(makers, copy=False, autoreset_mode=AutoresetMode.NEXT_STEP)
