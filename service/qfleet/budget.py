"""Fitting the replay, the learner's cache and the processes into memory before a run starts."""

from bisect import bisect_right

from qfleet_actors.probe import Probe
from qfleet_core.config import Config
from qfleet_core.errors import BadInputError
from qfleet_core.sizing import GB, cache_slots
from qfleet_core.spec import Spec
from qfleet_replay.memory import full_bytes

_TORCH_PROCESS_BYTES = 250_000_000
_RAY_BYTES = 500_000_000


def size(count: float) -> str:
    return f"{count / GB:,.1f} GB" if count >= GB else f"{count / 1e6:,.1f} MB"


def learner_bytes(config: Config, spec: Spec) -> int:
    """The frame cache, and a batch: its misses, its two stacks, and those again as floats."""
    cached = 0 if config.learner.device == "cuda" else cache_slots(config, spec)
    per_sample = config.learner.n_step + 11 * spec.stack
    frames = cached * config.chunk_frames + config.learner.batch_size * per_sample
    return _TORCH_PROCESS_BYTES + frames * spec.frame_bytes


def local_overhead_bytes(config: Config, spec: Spec, serial: bool) -> int:
    """All but the replay, when every role is on one machine."""
    envs = config.actors.count * config.actors.envs_per_actor
    unsent = envs * (2 * config.chunk_frames + 5 * spec.stack) * spec.frame_bytes
    processes = 0 if serial else _RAY_BYTES + (config.actors.count + 1) * _TORCH_PROCESS_BYTES
    return learner_bytes(config, spec) + unsent + processes


def replay_budget(config: Config, probe: Probe, free_bytes: int, overhead_bytes: int) -> int:
    """The bytes that the replay may take. Refuses a replay that would not fit in them."""
    room = free_bytes - overhead_bytes
    if room <= 0:
        raise BadInputError(
            f"With actors.count={config.actors.count}, the processes and the learner's cache need "
            f"about {size(overhead_bytes)}, and {size(free_bytes)} is free. Lower actors.count, "
            "actors.envs_per_actor, learner.batch_size or learner.cache_gb."
        )
    capacity, asked = config.replay.capacity, config.replay.memory_gb
    if asked is None:
        # LZ4 can grow data a little, and resets can leave chunks half empty.
        incompressible = config.chunk_frames * probe.spec.frame_bytes * 256 // 255 + 16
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

    def needed(transitions: int) -> int:
        return full_bytes(config, transitions, probe.chunk_bytes)

    if needed(capacity) > budget:
        fits = bisect_right(range(1, capacity), budget * 0.95, key=needed)
        fits = round(fits - 5 * 10 ** (len(str(fits)) - 3), 2 - len(str(fits)))
        lower = f"Set replay.capacity={int(fits)}, or" if fits >= 1 else "You must"
        raise BadInputError(
            f"replay.capacity={capacity} needs about {size(needed(capacity))} of memory, and the "
            f"budget is {limit}. {lower} {other_fix}."
        )
    return budget
