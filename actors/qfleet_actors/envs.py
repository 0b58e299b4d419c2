"""Finding and making environments."""

import importlib
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import (
    EnvSpec,
    find_highest_version,
    get_env_id,
    load_env_creator,
    parse_env_id,
)

from qfleet_actors import atari
from qfleet_actors.isolation import IsolatedEnv
from qfleet_actors.process_setup import ProcessSetup
from qfleet_actors.wrapping import Env, wrapped
from qfleet_core import kwargs
from qfleet_core.config_sections import EnvConfig
from qfleet_core.errors import BadInputError, did_you_mean
from qfleet_core.imports import explain, import_module
from qfleet_core.seeds import seed_globals

_opened: list[EnvConfig] = []
_unfit: set[str] = set()
"""The ids that this process cannot host: they change its folder, or start only once in it."""


class UnknownEnvError(BadInputError):
    """No environment has this id."""


def find_env(env_id: str) -> EnvSpec:
    """The registration of an id, after importing whatever registers it.

    A class or function named as `module:name` gets one of its own, outside the registry.
    """
    with staying_put(env_id):
        return _find(env_id)


def _find(env_id: str) -> EnvSpec:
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


@contextmanager
def staying_put(env_id: str) -> Iterator[None]:
    """Undoes any change of the working folder, and from then on gives the id other processes."""
    folder = os.open(".", os.O_PATH)  # not by name: Ray replaces a job's folder as the job starts
    try:
        yield
    finally:
        if not os.path.samestat(os.fstat(folder), Path().stat()):
            os.chdir(folder)
            _unfit.add(env_id)
        os.close(folder)


def needs_process(config: EnvConfig) -> bool:
    return config.id in _unfit if config.own_process is None else config.own_process


def process_setup(config: EnvConfig, *also_named: str) -> ProcessSetup:
    unnamed = config.id.rpartition(":")[0] in ("", "__main__")
    named = [config.id, *(wrapper.id for wrapper in config.wrappers), *also_named]
    return ProcessSetup.here(named, find_env(config.id) if unnamed else None)


def make_env(config: EnvConfig, seed: int | None = None) -> Env:
    """One environment inside its wrappers, with observations as its author wrote them.

    `seed` is for a constructor that draws from the global generators.
    """
    find_env(config.id)
    if config.own_process is False:
        return _make_here(config, seed)
    if not needs_process(config):
        folder = Path().stat()
        with staying_put(config.id):
            env = _make_here(config, seed)
            if os.path.samestat(folder, Path().stat()):
                return env
            env.close()
    return start_isolated(config, seed).opened()


def make_several(config: EnvConfig, seeds: Sequence[int]) -> list[Env]:
    """Those with processes of their own are made all at once."""
    with ExitStack() as stack:
        make = start_isolated if needs_process(config) else make_env
        envs = [stack.enter_context(make(config, seed)) for seed in seeds]
        for env in envs if make is start_isolated else ():
            assert isinstance(env, IsolatedEnv)
            env.opened()
        stack.pop_all()
    return envs


def start_isolated(config: EnvConfig, seed: int | None) -> IsolatedEnv:
    return IsolatedEnv(partial(_make_here, config, seed), process_setup(config))


def open_env(config: EnvConfig, seed: int | None = 0) -> Env:
    """Like `make_env`, but any failure is put down to the input."""
    try:
        env = make_env(config, seed)
    except BadInputError:
        raise
    except Exception as error:
        if config in _opened and config.own_process is None and not needs_process(config):
            _unfit.add(config.id)
            return open_env(config, seed)
        given = f" with env.kwargs={config.kwargs}" if config.kwargs else ""
        raise BadInputError(
            f"env.id={config.id}{given} could not be made. {explain(error)}"
        ) from error
    _opened[:] = [config]
    return env


def _make_here(config: EnvConfig, seed: int | None) -> Env:
    registration = _find(config.id)
    maker: Any = registration.entry_point
    maker = load_env_creator(maker) if isinstance(maker, str) else maker
    if seed is not None:  # after the imports, which may have seeded them alike in every process
        seed_globals(seed)
    if atari.is_atari(registration):
        return wrapped(atari.make_game(registration, config), config)
    tuples = kwargs.tuple_parameters(maker) if config.conventions > 1 else set()
    make = partial(gym.make, registration, disable_env_checker=True)
    return wrapped(kwargs.call(make, config.kwargs, tuples), config)
