"""From an environment's spaces to a spec: how observations are stored, and actions numbered."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces

from qfleet_actors.wrapping import Env
from qfleet_core.config_sections import EnvConfig
from qfleet_core.errors import BadInputError, did_you_mean
from qfleet_core.spec import Combinations, Leaf, Spec

MAX_COMBINATIONS = 4096
_MAX_STATES = 2**24  # a state is stored as a float32

Space = spaces.Space[Any]
Path = tuple[str | int, ...]


def describe(env: Env, config: EnvConfig, masked: bool = False) -> Spec:
    """`masked` says whether `info` holds action masks. One in the observation shows by itself."""
    for name in ("observation_space", "action_space"):
        if not isinstance(getattr(env, name, None), spaces.Space):
            raise BadInputError(f"env.id={config.id} needs an {name} from gymnasium.spaces.")
    actions, first_action, combinations = _actions(env.action_space, config.id)
    parts = dict(_parts(env.observation_space, (), config.id))
    leaves = [
        _leaf(space, path, config)
        for path, space in _kept(parts, config).items()
        if 0 not in (space.shape or ())
    ]
    if not leaves:
        raise BadInputError(f"env.id={config.id} has empty observations: {env.observation_space}.")
    if len({leaf.name for leaf in leaves}) < len(leaves):
        raise BadInputError(f"env.id={config.id} has Dict keys that read alike. Remove their dots.")
    inside = any(path[:1] == ("action_mask",) for path in parts)
    inside = inside and config.use_action_mask and config.conventions > 1
    spec = Spec.of(leaves, config.frame_stack, actions, first_action, masked or inside)
    return replace(spec, mask_in_observation=inside, combinations=combinations)


def _actions(space: Space, env_id: str) -> tuple[int, int, Combinations | None]:
    """How many there are, the number of the first, and what each stands for."""
    if isinstance(space, spaces.Discrete):
        return int(space.n), int(space.start), None
    if not isinstance(space, spaces.MultiDiscrete | spaces.MultiBinary):
        kind = "continuous actions" if isinstance(space, spaces.Box) else "the action space"
        raise BadInputError(
            f"env.id={env_id} has {kind} {space}. Q-learning needs a Discrete action space, or a "
            "MultiDiscrete or MultiBinary one: choose another environment, or wrap this one in a "
            "discrete set of actions."
        )
    shape = tuple(map(int, space.shape))
    parts = (
        ((0, 2),) * math.prod(shape) if isinstance(space, spaces.MultiBinary) else _states(space)
    )
    if (count := math.prod(count for _, count in parts)) > MAX_COMBINATIONS:
        raise BadInputError(
            f"env.id={env_id} has the action space {space}, whose parts combine in more than "
            f"{MAX_COMBINATIONS:,} ways. Each needs a Q-value: wrap it in fewer actions."
        )
    return count, 0, Combinations(shape, str(space.dtype), parts)


def _parts(space: Space, path: Path, env_id: str) -> Iterator[tuple[Path, Space]]:
    """Each space that is no Dict or Tuple, with the keys that lead to it."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        yield path, space
        return
    inner: Any = space.spaces
    keys: list[Any] = sorted(inner, key=str) if isinstance(inner, dict) else [*range(len(inner))]
    for key in keys:
        if not isinstance(key, str | int):
            raise BadInputError(f"env.id={env_id} has the Dict key {key!r}. Use text.")
        yield from _parts(inner[key], (*path, key), env_id)


def _key(path: Path) -> str:
    return ".".join(map(str, path))


def _kept(parts: dict[Path, Space], config: EnvConfig) -> dict[Path, Space]:
    keys = {path: {_key(path[: end + 1]) for end in range(len(path))} for path in parts}
    known = set[str]().union(*keys.values())
    for key in sorted(set(config.omit) - known):
        advice = did_you_mean(key, known) or f" It has {', '.join(sorted(known)) or 'no keys'}."
        raise BadInputError(f"env.omit: the observation of {config.id} has no key {key}.{advice}")
    return {path: space for path, space in parts.items() if keys[path].isdisjoint(config.omit)}


def _states(space: spaces.Discrete | spaces.MultiDiscrete) -> tuple[tuple[int, int], ...]:
    counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return tuple(zip(np.ravel(space.start).tolist(), np.ravel(counts).tolist(), strict=True))


def _leaf(space: Space, path: Path, config: EnvConfig) -> Leaf:
    shape = tuple(map(int, space.shape or ()))
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        if any(abs(first) + count > _MAX_STATES for first, count in _states(space)):
            raise BadInputError(f"env.id={config.id} numbers its states beyond {_MAX_STATES:,}.")
        return Leaf(path, shape, "float32", states=_states(space))
    stacked = len(shape) == 4 and config.conventions > 1
    picture = shape[stacked:]
    last = len(picture) == 3 and (picture[2] <= picture[0] or picture[0] == picture[1])
    leaf = Leaf(path, shape, "uint8", channels_last=last, stacked=stacked)
    if isinstance(space, spaces.MultiBinary):
        return leaf
    if not isinstance(space, spaces.Box):
        leave_out = f", or if it never matters, set 'env.omit=[{_key(path)}]'" * bool(path)
        raise BadInputError(
            f"env.id={config.id} has a {type(space).__name__} space for {leaf.name}. qfleet takes "
            "Box, Discrete, MultiDiscrete and MultiBinary, and any Dict or Tuple of those. "
            f"Convert it in env.wrappers{leave_out}."
        )
    if space.dtype in (np.uint8, np.bool_):
        return replace(leaf, scale=1 / max(1, int(space.high.max())))
    return replace(leaf, dtype="float32")
