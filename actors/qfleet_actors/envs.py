"""Finding and making environments."""

import copy
import importlib
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, parse_env_id
from gymnasium.vector import VectorEnv

from qfleet_actors import atari
from qfleet_actors.players import Players
from qfleet_core.config import EnvConfig, WrapperConfig
from qfleet_core.errors import BadInputError, did_you_mean
from qfleet_core.imports import explain, import_callable, import_module
from qfleet_core.spec import Spec

Env = gym.Env[Any, Any]
Envs = VectorEnv[Any, Any, Any]


class UnknownEnvError(BadInputError):
    """No environment has this id."""


def find_env(env_id: str) -> EnvSpec:
    """The registration of an id, after importing whatever registers it.

    A class or function named as `module:name` gets one of its own, outside the registry.
    """
    module, _, name = env_id.rpartition(":")
    known = [*gym.registry]
    if module:
        imported = import_module(module, f"env.id={env_id}")
        if callable(getattr(imported, name, None)):
            return EnvSpec(name, entry_point=env_id, order_enforce=False)
        known = [*gym.registry, *vars(imported)]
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
        other = f", nor a class or function in {module}" if module else ""
        raise UnknownEnvError(
            f"env.id={env_id} is not a registered environment{other}.{did_you_mean(name, known)}"
        ) from None


def make_env(config: EnvConfig) -> Env:
    """One environment inside its wrappers, with observations as its author wrote them."""
    registration = find_env(config.id)
    env: Env
    if atari.is_atari(registration):
        env = atari.AtariGame(atari.settings(registration, config.kwargs))
    else:
        # Copied, so that environments which change their kwargs do not change each other's.
        options: dict[str, Any] = {"disable_env_checker": True, **copy.deepcopy(config.kwargs)}
        env = gym.make(registration, **options)
    for wrapper in config.wrappers:
        env = _wrapped(env, wrapper)
    return env


def make_envs(config: EnvConfig, spec: Spec, count: int, threads: int = 1) -> Envs:
    """Environments stepped together, giving frames. The step after an episode's last one resets."""
    registration = find_env(config.id)
    if atari.is_atari(registration) and not config.wrappers:
        return atari.AtariGames(atari.settings(registration, config.kwargs), count, threads)
    return Players([make_env(config) for _ in range(count)], config, spec)


def _wrapped(env: Env, wrapper: WrapperConfig) -> Env:
    try:
        outer = import_callable(wrapper.id, "env.wrappers")(env, **copy.deepcopy(wrapper.kwargs))
        if not isinstance(outer, gym.Env):
            raise TypeError(f"it returned {outer!r:.60} in place of an environment")
    except Exception as error:
        env.close()
        if isinstance(error, BadInputError):
            raise
        raise BadInputError(
            f"env.wrappers: {wrapper.id} with kwargs={wrapper.kwargs} failed. {explain(error)}"
        ) from error
    return outer
