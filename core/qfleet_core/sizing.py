"""The sizes of the learner's network and frame cache, which the launch check must know as well."""

from typing import NamedTuple

from qfleet_core.config import Config
from qfleet_core.spec import Spec

GB = 10**9


class NetworkSize(NamedTuple):
    weight_bytes: int = 0
    """One copy of the weights."""
    sample_bytes: int = 0
    """What a forward pass in float32 keeps of each sample, for the backward pass."""


def cache_slots(config: Config, spec: Spec, free_gpu_bytes: int | None = None) -> int:
    """How many decoded chunks the learner keeps: the whole replay, if the budget allows."""
    if config.learner.cache_gb is not None:
        budget = int(config.learner.cache_gb * GB)
    else:
        budget = GB if free_gpu_bytes is None else free_gpu_bytes // 2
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
