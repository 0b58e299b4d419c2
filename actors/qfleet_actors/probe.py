"""A short look at an environment, before anything is launched."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from statistics import median

import numpy as np

from qfleet_actors import atari, sharing
from qfleet_actors.envs import find_env, needs_process, open_env, staying_put
from qfleet_actors.players import EnvFaultError, begin_episode
from qfleet_actors.sharing import RandomPlay
from qfleet_actors.spaces import describe
from qfleet_actors.wrapping import Env, idle_normalisers
from qfleet_core import chunks
from qfleet_core.config_sections import EnvConfig
from qfleet_core.encoding import MisfitError, pick
from qfleet_core.errors import BadInputError
from qfleet_core.seeds import global_states, keeping_globals, seed_globals
from qfleet_core.spec import Habits, Leaf, Spec

_SLOW_SECONDS = 0.1
"""A step or a reset that takes this long is worth a process, so that others need not wait."""
_GRID_SIDE, _MOST_CODES = 8, 16
_OLD_GYM = re.compile(r"expected 5, got 4|reset\(\) got an unexpected keyword argument")


@dataclass(frozen=True)
class Probe:
    spec: Spec
    chunk_bytes: int
    """The size of one chunk of random play, compressed."""
    has_lives: bool
    left_to_network: list[str]
    """The names of Gymnasium's normalisers that it has, and that have been set to do nothing."""


def find_spec(env: Env, config: EnvConfig) -> Spec:
    """Like `describe`, but it may reset and step the environment once, to look for masks."""
    spec = describe(env, config)
    with _contract(config.id):
        masked = config.use_action_mask and not spec.masked and _gives_masks(env, config.id, spec)
    return describe(env, config, masked=True) if masked else spec


def is_grid_of_codes(env: Env, env_id: str, leaf: Leaf) -> bool:
    """Whether a small picture's bytes only number kinds of things, as MiniGrid's do."""
    image = leaf.image_shape(1)
    if not (image and leaf.dtype == "uint8" and leaf.has_units and max(image[1:]) <= _GRID_SIDE):
        return False
    with _contract(env_id), suppress(MisfitError):  # the probe will say what is wrong
        return bool(0 < pick(begin_episode(env, env_id, seed=0)[0], leaf).max() < _MOST_CODES)
    return False


@keeping_globals()
def probe(config: EnvConfig, chunk_frames: int, serial: bool = False) -> Probe:
    """Plays one chunk at random, and then tries whether instances can share a process."""
    ports = sharing.listening_ports(config)
    with staying_put(config.id), open_env(config) as env, _contract(config.id):
        spec = find_spec(env, config)
        frames = np.zeros((chunk_frames, *spec.frame_shape), spec.dtype)
        seed_globals(0)
        untouched, play = global_states(), RandomPlay(env, config, spec)
        started = time.monotonic()
        play.reset(0)
        reset_seconds, step_seconds = time.monotonic() - started, []
        has_lives, skips = False, []
        for index in range(chunk_frames):
            frames[index], started = play.frame, time.monotonic()
            earlier, ended = play.player.info.get("frame_number"), any(play.step()[1:])
            step_seconds.append(time.monotonic() - started)
            has_lives |= "lives" in play.player.info
            if earlier is not None and not ended and atari.is_atari(find_env(config.id)):
                skips.append(int(play.player.info.get("frame_number", earlier + 1) - earlier))
            if ended:
                play.player.reset()
        slow = max(reset_seconds, median(step_seconds)) > _SLOW_SECONDS
        habits = Habits(
            global_generators=global_states() != untouched,
            frames_per_step=round(float(np.mean(skips))) if skips else 1,
        )
        holds_port = bool(sharing.listening_ports(config) - ports)
        normalised = idle_normalisers(env)
    own_process, alone = sharing.needs(config, spec, slow, holds_port, serial)
    habits = replace(habits, own_process=own_process or needs_process(config), alone=alone)
    return Probe(replace(spec, habits=habits), len(chunks.compress(frames)), has_lives, normalised)


def _gives_masks(env: Env, env_id: str, spec: Spec) -> bool:
    if begin_episode(env, env_id, seed=0)[1].get("action_mask") is not None:
        return True
    _, _, _, _, info = env.step(spec.action(0))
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
