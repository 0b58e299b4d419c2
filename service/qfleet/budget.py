"""Fitting the replay, the learner's cache and the processes into memory before a run starts."""

import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise

from pydantic import ValidationError

from qfleet_actors.probe import Probe
from qfleet_core.config import Config, NetworkConfig
from qfleet_core.errors import BadInputError
from qfleet_core.sizing import GB, cache_slots
from qfleet_core.spec import Spec
from qfleet_replay.memory import full_bytes

TORCH_PROCESS_BYTES = 250_000_000
_RAY_BYTES = 500_000_000
_ENV_PROCESS_BYTES = 60_000_000


def size(count: float) -> str:
    return f"{count / GB:,.1f} GB" if count >= GB else f"{count / 1e6:,.1f} MB"


def network_bytes(network: NetworkConfig, spec: Spec) -> int:
    """About one copy of the weights. A built-in network's are counted without torch."""
    if network.is_own:
        from qfleet_core.own_network import OwnNetwork

        return 4 * sum(t.numel() for t in OwnNetwork(network, spec).state_dict().values())
    images = spec.images if network.has_torso else {}
    count, features = 0, spec.stack * sum(x.features for x in spec.leaves if x not in images)
    for channels, *sides in images.values():
        for width, kernel, stride in network.convolutions if network.kind == "cnn" else ():
            count += channels * width * kernel**2
            channels, sides = width, [(side - kernel) // stride + 1 for side in sides]
        for base in (16, 32, 32) if network.kind == "impala" else ():
            width = base * network.impala_width
            count += 9 * width * (channels + 4 * width)
            channels, sides = width, [(side + 1) // 2 for side in sides]
        features += channels * (network.pool_size**2 if network.pool_size else math.prod(sides))
    count += (
        2 * network.standardise_observations * sum(x.features * x.has_units for x in spec.leaves)
    )
    layers = [a * b for a, b in pairwise([features, *network.hidden, spec.actions])]
    copies = (1 + network.dueling) * (1 + network.noisy)
    return 4 * (count + sum(layers[:-2]) + copies * sum(layers[-2:]))


def learner_bytes(config: Config, spec: Spec) -> int:
    """The frame cache; a batch's two stacks, and those again as floats; and weights.

    The weights are there six times: online, target, gradient, Adam's two moments and a broadcast.
    """
    cached = 0 if config.learner.device == "cuda" else cache_slots(config, spec)
    per_sample = 10 * spec.stack
    frames = cached * config.chunk_frames + config.learner.batch_size * per_sample
    return TORCH_PROCESS_BYTES + frames * spec.frame_bytes + 6 * network_bytes(config.network, spec)


def local_overhead_bytes(config: Config, spec: Spec, serial: bool) -> int:
    """All but the replay, when every role is on one machine."""
    envs = config.actors.first_count * config.actors.envs_per_actor
    unsent = envs * (2 * config.chunk_frames + 5 * spec.stack) * spec.frame_bytes
    processes = 0 if serial else _RAY_BYTES + (config.actors.first_count + 1) * TORCH_PROCESS_BYTES
    acting = 2 * (config.actors.first_count + 1) * network_bytes(config.network, spec)
    instances = envs + min(config.actors.envs_per_actor, config.eval.episodes)
    processes += spec.habits.own_process * instances * _ENV_PROCESS_BYTES
    return learner_bytes(config, spec) + unsent + processes + acting


def replay_budget(config: Config, probe: Probe, free_bytes: int, overhead_bytes: int) -> int:
    """The bytes that the replay may take. Refuses a replay that would not fit in them."""
    room = free_bytes - overhead_bytes
    weights = network_bytes(config.network, probe.spec)
    if room <= 0 and 10 * weights > free_bytes:
        network = config.network
        setting = f"kind={network.kind}" if network.is_own else f"hidden={list(network.hidden)}"
        raise BadInputError(
            f"With network.{setting}, the network takes about "
            f"{size(weights)} for {config.env.id}. Training keeps ten copies, and "
            f"{size(free_bytes)} is free. Make the network, or the observations, smaller."
        )
    if room <= 0:
        raise BadInputError(
            f"With actors.count={config.actors.count}, the processes and the learner's cache need "
            f"about {size(overhead_bytes)}, and {size(free_bytes)} is free. Lower actors.count, "
            "actors.envs_per_actor, learner.batch_size or learner.cache_gb."
        )
    capacity, asked = config.replay.capacity, config.replay.memory_gb
    if asked is None:
        # Resets can leave chunks half empty.
        incompressible = _incompressible_bytes(config, probe.spec)
        budget = min(room // 2, 2 * full_bytes(config, capacity, incompressible))
        limit, other_fix = f"{size(room // 2)}, half of the free memory", "set replay.memory_gb"
    elif asked * GB > room:
        raise BadInputError(
            f"replay.memory_gb={asked:g} is more than the {size(room)} of memory that is free "
            "beside the other roles. Lower it."
        )
    else:
        budget = int(asked * GB)
        limit, other_fix = f"replay.memory_gb={asked:g}", "raise replay.memory_gb"

    needed = full_bytes(config, capacity, probe.chunk_bytes)
    if needed > budget:
        advice = "You must"
        for smaller in _smaller_replays(config):
            # A tiny replay has shorter chunks, which take no more than the one that was measured.
            chunk_bytes = min(probe.chunk_bytes, _incompressible_bytes(smaller, probe.spec))
            if full_bytes(smaller, smaller.replay.capacity, chunk_bytes) <= 0.95 * budget:
                advice = f"Set replay.capacity={smaller.replay.capacity}"
                if smaller.warmup_transitions != config.warmup_transitions:
                    advice += f" replay.warmup_transitions={smaller.warmup_transitions}"
                advice += ", or"
                break
        raise BadInputError(
            f"replay.capacity={capacity} needs about {size(needed)} of memory, and the "
            f"budget is {limit}. {advice} {other_fix}."
        )
    return budget


def _incompressible_bytes(config: Config, spec: Spec) -> int:
    """The most that a chunk can take. LZ4 can grow data a little."""
    return config.chunk_frames * spec.frame_bytes * 256 // 255 + 16


def _smaller_replays(config: Config) -> Iterator[Config]:
    """The valid configs with a smaller capacity of two significant digits, largest first."""
    for power in reversed(range(len(str(config.replay.capacity)) - 1)):
        for capacity in range(99 * 10**power, 9 * 10**power, -(10**power)):
            if capacity < config.replay.capacity:
                tree = config.model_dump()
                warmup = min(config.replay.warmup_transitions, capacity)
                tree["replay"] |= {"capacity": capacity, "warmup_transitions": warmup}
                with suppress(ValidationError):
                    yield Config.model_validate(tree)
