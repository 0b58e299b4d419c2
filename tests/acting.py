"""Running one actor by hand, and reading back what it sent."""

from contextlib import closing
from typing import NamedTuple

import numpy as np

from qfleet.settings.sources import load_config
from qfleet_actors.actor import Actor
from qfleet_actors.envs import open_env
from qfleet_actors.probe import find_spec
from qfleet_core import chunks
from qfleet_core.networks import QNetwork
from qfleet_core.records import Weights
from qfleet_core.weights import get_weights


class Experience(NamedTuple):
    stack: np.ndarray
    action: int
    reward: float
    discount: float
    next_stack: np.ndarray
    priority: float


def set_up(env_id, settings=None, **kwargs):
    """The config and spec for an environment, with a linear network."""
    base = {"env": {"id": env_id, "kwargs": kwargs}, "network.hidden": []}
    config = load_config(base | {"actors.envs_per_actor": 2}, settings or {})
    with open_env(config.env) as env:
        return config, find_spec(env, config.env)


def linear_weights(config, spec, bias=0.0, matrix=0.0, version=0):
    """Weights for which Q = matrix @ observation + bias."""
    tensors = get_weights(QNetwork(config.network, spec), 0).tensors()
    tensors["actions.0.weight"][:], tensors["actions.0.bias"][:] = matrix, bias
    return Weights.from_tensors(version, tensors)


def started_actor(config, spec, index=0, life=(), **weights):
    actor = Actor(config, spec, index, life)
    actor.load(linear_weights(config, spec, **weights))
    return closing(actor)


def packets(actor, steps):
    return [packet for _ in range(steps) if (packet := actor.step())]


def unpack(sent, config, spec):
    """Every transition in some packets, with its two stacks rebuilt from the chunks."""
    found = []
    for packet in sent:
        decoded = np.empty((len(packet.chunks), config.chunk_frames, *spec.frame_shape), spec.dtype)
        for blob, frames in zip(packet.chunks, decoded, strict=True):
            chunks.decompress(blob, frames.data.cast("B"))
        padding = chunks.stack_padding(packet.transitions, spec.stack)
        starts, places = chunks.stack_starts(packet.transitions), np.arange(spec.stack)
        for index, record in enumerate(packet.transitions):
            stacks = decoded[record["chunk"]][starts[:, index, None] + places]
            stacks[places < padding[:, index, None]] = 0
            numbers = (record[name].item() for name in ("action", "reward", "discount"))
            found.append(Experience(stacks[0], *numbers, stacks[1], packet.priorities[index]))
    return found


def play(env_id, steps, settings=None, weights=None, **kwargs):
    """What a fresh actor stores in so many steps, and the scores that it reports."""
    config, spec = set_up(env_id, settings, **kwargs)
    with started_actor(config, spec, **weights or {}) as actor:
        return unpack(packets(actor, steps), config, spec), actor.report().scores
