"""The size of the learner's frame cache, which the launch check must know as well."""

from qfleet_core.config import Config
from qfleet_core.spec import Spec

GB = 10**9


def cache_slots(config: Config, spec: Spec, free_gpu_bytes: int | None = None) -> int:
    """How many decoded chunks the learner keeps: the whole replay, if the budget allows."""
    if config.learner.cache_gb is not None:
        budget = int(config.learner.cache_gb * GB)
    else:
        budget = GB if free_gpu_bytes is None else free_gpu_bytes // 2
    # Resets take up rows, so at worst a chunk is only half full of transitions.
    whole_replay = 2 * config.replay.capacity // config.chunk_steps + 2 * config.shards
    return min(whole_replay, budget // (config.chunk_frames * spec.frame_bytes))
