"""A short look at an environment, before anything is launched."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from qfleet_actors.envs import Env, make_env
from qfleet_actors.exploration import epsilon_greedy
from qfleet_actors.players import EnvFaultError, Player, begin_episode
from qfleet_core import chunks, encoding
from qfleet_core.config import EnvConfig
from qfleet_core.errors import BadInputError
from qfleet_core.imports import explain
from qfleet_core.spec import Leaf, Spec

_MAX_STATES = 2**24  # a state is stored as a float32
_OLD_GYM = re.compile(r"expected 5, got 4|reset\(\) got an unexpected keyword argument")


@dataclass(frozen=True)
class Probe:
    spec: Spec
    chunk_bytes: int
    """The size of one chunk of random play, compressed."""
    has_lives: bool


def open_env(config: EnvConfig) -> Env:
    """Like `make_env`, but any failure is put down to the input."""
    try:
        return make_env(config)
    except BadInputError:
        raise
    except Exception as error:
        given = f" with env.kwargs={config.kwargs}" if config.kwargs else ""
        raise BadInputError(
            f"env.id={config.id}{given} could not be made. {explain(error)}"
        ) from error


def describe(env: Env, config: EnvConfig, masked: bool | None = None) -> Spec:
    """How the environment's observations are stored, and how its actions are numbered.

    Unless `masked` says whether it has action masks, it is reset and stepped once to find out.
    """
    for name in ("observation_space", "action_space"):
        if not isinstance(getattr(env, name, None), spaces.Space):
            raise BadInputError(f"env.id={config.id} needs an {name} from gymnasium.spaces.")
    actions = env.action_space
    if not isinstance(actions, spaces.Discrete):
        kind = "continuous actions" if isinstance(actions, spaces.Box) else "the action space"
        raise BadInputError(
            f"env.id={config.id} has {kind} {actions}. Q-learning needs a Discrete action space: "
            "choose another environment, or wrap this one in a discrete set of actions."
        )
    leaves = list(_leaves(env.observation_space, (), config.id))
    if not leaves:
        raise BadInputError(f"env.id={config.id} has empty observations: {env.observation_space}.")
    if len({leaf.name for leaf in leaves}) < len(leaves):
        raise BadInputError(f"env.id={config.id} has Dict keys that read alike. Remove their dots.")
    if masked is None:
        with _contract(config.id):
            masked = config.use_action_mask and _gives_masks(env, config.id, int(actions.start))
    return Spec.of(leaves, config.frame_stack, int(actions.n), int(actions.start), masked)


def probe(config: EnvConfig, chunk_frames: int) -> Probe:
    """Plays one chunk at random."""
    with open_env(config) as env, _contract(config.id):
        spec, rng = describe(env, config), np.random.default_rng(0)
        frames = np.zeros((chunk_frames, *spec.frame_shape), spec.dtype)
        shown = frames[:1].copy()
        player, has_lives = Player(env, config, spec, shown, 0), False
        player.reset(seed=0)
        for index in range(chunk_frames):
            frames[index] = shown[0]
            barred = encoding.forbidden(spec, shown)
            action = int(epsilon_greedy(np.zeros((1, spec.actions)), 1.0, rng, barred)[0])
            _, terminated, truncated = player.step(action + spec.first_action)
            has_lives |= "lives" in player.info
            if terminated or truncated:
                player.reset()
    return Probe(spec, len(chunks.compress(frames)), has_lives)


def _gives_masks(env: Env, env_id: str, action: int) -> bool:
    if begin_episode(env, env_id, seed=0)[1].get("action_mask") is not None:
        return True
    _, _, _, _, info = env.step(action)
    return isinstance(info, dict) and info.get("action_mask") is not None


@contextmanager
def _contract(env_id: str) -> Iterator[None]:
    try:
        yield
    except EnvFaultError as error:
        raise BadInputError(str(error)) from None
    except (TypeError, ValueError) as error:
        if not _OLD_GYM.search(str(error)):
            raise
        raise BadInputError(
            f"env.id={env_id} follows the old Gym API ({error}). reset(self, *, seed=None, "
            "options=None) should return (observation, info), and step should return "
            "(observation, reward, terminated, truncated, info)."
        ) from error


def _leaves(space: spaces.Space[Any], path: tuple[str | int, ...], env_id: str) -> Iterator[Leaf]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        inner: Any = space.spaces
        keys: list[Any] = (
            sorted(inner, key=str) if isinstance(inner, dict) else [*range(len(inner))]
        )
        for key in keys:
            if not isinstance(key, str | int):
                raise BadInputError(f"env.id={env_id} has the Dict key {key!r}. Use text.")
            yield from _leaves(inner[key], (*path, key), env_id)
        return
    shape = tuple(int(size) for size in space.shape or ())
    if 0 in shape:
        return
    channels_last = len(shape) == 3 and (shape[2] <= shape[0] or shape[0] == shape[1])
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
        states = tuple(zip(np.ravel(space.start).tolist(), np.ravel(counts).tolist(), strict=True))
        if any(abs(first) + count > _MAX_STATES for first, count in states):
            raise BadInputError(f"env.id={env_id} numbers its states beyond {_MAX_STATES:,}.")
        yield Leaf(path, shape, "float32", states=states)
    elif isinstance(space, spaces.MultiBinary):
        yield Leaf(path, shape, "uint8", channels_last=channels_last)
    elif not isinstance(space, spaces.Box):
        raise BadInputError(
            f"env.id={env_id} has a {type(space).__name__} space for "
            f"{Leaf(path, shape, 'uint8').name}. qfleet takes Box, Discrete, MultiDiscrete and "
            "MultiBinary, and any Dict or Tuple of those. Convert or drop it in env.wrappers."
        )
    elif space.dtype in (np.uint8, np.bool_):
        yield Leaf(path, shape, "uint8", 1 / max(1, int(space.high.max())), channels_last)
    else:
        yield Leaf(path, shape, "float32", channels_last=channels_last)
