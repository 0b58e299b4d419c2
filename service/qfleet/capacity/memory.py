"""Fitting the replay into the memory that the processes leave, before a run starts."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

from pydantic import ValidationError

from qfleet.capacity.footprint import Footprint
from qfleet_core.config import Config
from qfleet_core.errors import BadInputError
from qfleet_core.sizing import GB, NetworkSize
from qfleet_core.spec import Spec
from qfleet_replay.memory import full_bytes


def size(count: float) -> str:
    return f"{count / GB:,.1f} GB" if count >= GB else f"{count / 1e6:,.1f} MB"


def replay_budget(run: Footprint, free_bytes: int, overhead: Callable[[Footprint], int]) -> int:
    """The bytes that the replay may take beside the `overhead`. Refuses what would not fit."""
    config, asked = run.config, run.config.replay.memory_gb
    room = free_bytes - overhead(run)
    if _needed(run) <= (budget := _budget(run, room)):
        return budget
    if room > 0 and asked and asked * GB > room:
        raise BadInputError(
            f"replay.memory_gb={asked:g} is more than the {size(room)} of memory that is free "
            "beside the other roles. Lower it."
        )
    fitting = (
        each.config
        for each in _with_smaller_replays(run)
        if _needed(each) <= 0.95 * _budget(each, free_bytes - overhead(each))
    )
    advice = None
    if smaller := next(fitting, None):
        advice = f"Set replay.capacity={smaller.replay.capacity}"
        if smaller.warmup_transitions != config.warmup_transitions:
            advice += f" replay.warmup_transitions={smaller.warmup_transitions}"
    needs = f"replay.capacity={config.replay.capacity} needs about {size(_needed(run))} of memory"
    if room > 0:
        limit = (
            f"replay.memory_gb={asked:g}" if asked else f"{size(budget)}, half of the free memory"
        )
        raise BadInputError(
            f"{needs}, and the budget is {limit}. {f'{advice}, or' if advice else 'You must'} "
            f"{'raise' if asked else 'set'} replay.memory_gb."
        )
    if advice:
        raise BadInputError(
            f"{needs}, the processes and their messages need {size(overhead(run))}, and "
            f"{size(free_bytes)} is free. {advice}, or lower learner.prefetch_batches."
        )
    network, weights = config.network, run.sizes.network.weight_bytes
    unweighted = replace(run, sizes=replace(run.sizes, network=NetworkSize()))
    if overhead(run) > 2 * overhead(unweighted):
        setting = f"kind={network.kind}" if network.is_own else f"hidden={list(network.hidden)}"
        raise BadInputError(
            f"With network.{setting}, the network takes about {size(weights)} for "
            f"{config.env.id}. Training it needs {size(overhead(run))}, and {size(free_bytes)} is "
            "free. Make the network, the observations or learner.batch_size smaller."
        )
    raise BadInputError(
        f"With actors.count={config.actors.count}, the processes and the learner's cache need "
        f"about {size(overhead(run))}, and {size(free_bytes)} is free. Lower actors.count, "
        "actors.envs_per_actor, learner.batch_size or learner.cache_gb."
    )


def at_its_fullest(run: Footprint) -> int:
    """A local run, with its first actors."""
    return run.local_bytes() + _needed(run)


def _needed(run: Footprint) -> int:
    return full_bytes(run.config, run.config.replay.capacity, run.sizes.chunk_bytes)


def _budget(run: Footprint, room: int) -> int:
    """Nothing, if more is asked for than there is room for."""
    config = run.config
    if asked := config.replay.memory_gb:
        return int(asked * GB) if asked * GB <= room else 0
    # Resets can leave chunks half empty.
    most = full_bytes(config, config.replay.capacity, _incompressible_bytes(config, run.spec))
    return min(room // 2, 2 * most)


def _incompressible_bytes(config: Config, spec: Spec) -> int:
    """The most that a chunk can take. LZ4 can grow data a little."""
    return config.chunk_frames * spec.frame_bytes * 256 // 255 + 16


def _with_smaller_replays(run: Footprint) -> Iterator[Footprint]:
    """The valid runs with a smaller capacity of two significant digits, largest first."""
    config = run.config
    for power in reversed(range(len(str(config.replay.capacity)) - 1)):
        for capacity in range(99 * 10**power, 9 * 10**power, -(10**power)):
            if capacity < config.replay.capacity:
                tree = config.model_dump()
                warmup = min(config.replay.warmup_transitions, capacity)
                tree["replay"] |= {"capacity": capacity, "warmup_transitions": warmup}
                with suppress(ValidationError):
                    smaller = Config.model_validate(tree)
                    # A tiny replay has shorter chunks, which take no more than the measured one.
                    chunk = min(run.sizes.chunk_bytes, _incompressible_bytes(smaller, run.spec))
                    yield replace(run, config=smaller, sizes=replace(run.sizes, chunk_bytes=chunk))
