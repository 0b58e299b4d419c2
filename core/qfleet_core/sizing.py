"""The sizes of the learner's network and frame cache, which the launch check must know as well."""

from typing import NamedTuple

from qfleet_core.config import Config
from qfleet_core.spec import Spec

GB = 10**9
_GPU_RESERVE_BYTES = 2 * GB
"""For CUDA's kernels, and the workspaces of cuDNN and cuBLAS."""


class NetworkSize(NamedTuple):
    weight_bytes: int = 0
    """One copy of the weights."""
    sample_bytes: int = 0
    """What a forward pass in float32 keeps of each sample, for the backward pass."""


def update_bytes(config: Config, spec: Spec, network: NetworkSize) -> int:
    """What training takes on the learner's device, beside the cache."""
    # Online, target, gradient and Adam's moments, and as many that a speed trial saves.
    copies = 10 if config.network.has_torso else 5
    # Weight decay keeps its rates, and multiplies by them.
    weights = (copies + 2 * bool(config.learner.weight_decay)) * network.weight_bytes
    # Two stacks, and two passes. The statistics of observations are taken in float64.
    stacks = 2 * spec.stack * spec.frame_bytes
    statistics = 16 * sum(leaf.features for leaf in spec.leaves if leaf.has_units)
    work = max(2 * network.sample_bytes, statistics * config.network.standardise_observations)
    return weights + config.learner.batch_size * (stacks + work)


def gpu_cache_bytes(config: Config, free_bytes: int, working_bytes: int) -> int:
    """The default: all but a reserve for updates, or half where actors may share the card."""
    if config.actors.device == "cuda":
        return free_bytes // 2
    # A graph keeps memory of its own, and the speed trials run the plain step beside it.
    return max(0, free_bytes - _GPU_RESERVE_BYTES - 3 * working_bytes)


def cache_slots(config: Config, spec: Spec, default_bytes: int = GB) -> int:
    """How many decoded chunks the learner keeps: the whole replay, if the budget allows."""
    asked = config.learner.cache_gb
    budget = default_bytes if asked is None else int(asked * GB)
    # Resets take up rows, so at worst a chunk is only half full of transitions.
    whole_replay = 2 * config.replay.capacity // config.chunk_steps + 2 * config.shards
    return min(whole_replay, budget // (config.chunk_frames * spec.frame_bytes))


def cache_misfit(config: Config, spec: Spec, room_bytes: int) -> str | None:
    """Says so, if the cache that was asked for needs more than this much of a GPU's memory."""
    needed = cache_slots(config, spec) * config.chunk_frames * spec.frame_bytes
    if not config.learner.cache_gb or needed <= room_bytes:
        return None
    return (
        f"learner.cache_gb={config.learner.cache_gb:g} takes {needed / GB:.1f} GB of the GPU's "
        f"memory, which has room for {max(0, room_bytes) / GB:.1f} GB. Lower it, or set it to null."
    )
