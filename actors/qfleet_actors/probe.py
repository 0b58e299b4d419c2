"""A short look at an environment, before anything is launched."""

from dataclasses import dataclass

import numpy as np
from gymnasium import spaces

from qfleet_actors.envs import Env, make_env
from qfleet_core import chunks
from qfleet_core.config import EnvConfig
from qfleet_core.errors import BadInputError
from qfleet_core.spec import Spec

_MAX_STATES = 2**24  # a state is stored as a float32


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
            f"env.id={config.id}{given} could not be made. {type(error).__name__}: {error}"
        ) from error


def describe(env: Env, config: EnvConfig) -> Spec:
    """How the environment's observations are stored, and how its actions are numbered."""
    observations, actions = env.observation_space, env.action_space
    if not isinstance(actions, spaces.Discrete):
        kind = "continuous actions" if isinstance(actions, spaces.Box) else "the action space"
        raise BadInputError(
            f"env.id={config.id} has {kind} {actions}. Q-learning needs a Discrete action space: "
            "choose another environment, or wrap this one in a discrete set of actions."
        )
    common = (config.frame_stack, int(actions.n), int(actions.start))
    if isinstance(observations, spaces.Discrete):
        first, states = int(observations.start), int(observations.n)
        if abs(first) + states > _MAX_STATES:
            raise BadInputError(f"env.id={config.id} numbers its states beyond {_MAX_STATES:,}.")
        return Spec((), "float32", *common, states=states, first_state=first)
    if not isinstance(observations, spaces.Box):
        raise BadInputError(
            f"env.id={config.id} has {type(observations).__name__} observations, and qfleet takes "
            "Box or Discrete. Wrap it in gymnasium.wrappers.FlattenObservation."
        )
    shape = tuple(int(size) for size in observations.shape)
    if 0 in shape:
        raise BadInputError(f"env.id={config.id} has empty observations, of shape {shape}.")
    channels_last = len(shape) == 3 and (shape[2] <= shape[0] or shape[0] == shape[1])
    if observations.dtype in (np.uint8, np.bool_):
        scale = 1 / max(1, int(observations.high.max()))
        return Spec(shape, "uint8", *common, scale=scale, channels_last=channels_last)
    return Spec(shape, "float32", *common, channels_last=channels_last)


def probe(config: EnvConfig, chunk_frames: int) -> Probe:
    """Plays one chunk at random."""
    with open_env(config) as env:
        spec = describe(env, config)
        frames = np.empty((chunk_frames, *spec.frame_shape), spec.dtype)
        env.action_space.seed(0)
        observation, info = env.reset(seed=0)
        for index in range(chunk_frames):
            if np.shape(observation) != spec.frame_shape:
                raise BadInputError(
                    f"env.id={config.id} returned an observation of shape {np.shape(observation)}, "
                    f"but its observation_space has shape {spec.frame_shape}. Make them agree."
                )
            frames[index] = observation
            observation, _, terminated, truncated, info = env.step(env.action_space.sample())
            if terminated or truncated:
                observation, _ = env.reset()
    return Probe(spec, len(chunks.compress(frames)), "lives" in info)
