"""A shard as files: segments of chunks, each written once, and a small state that changes."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from qfleet_core import archive
from qfleet_core.chunks import TRANSITION
from qfleet_core.records import ReplayFile
from qfleet_core.spec import Array
from qfleet_replay.replay import Replay
from qfleet_replay.samplers import InOrderSampler

SEGMENT_BYTES = 16_000_000


def snapshot(replay: Replay, saved_keys: int) -> Iterator[ReplayFile]:
    """The segments from key `saved_keys` on, then the state.

    The moment is captured at once, without copying a chunk. Files are packed as they are asked
    for, while the replay goes on changing.
    """
    store, live = replay.store, replay.store.keys
    first_key = max(saved_keys, live.start)
    transitions = store.get(np.arange(first_key, live.stop))
    first_chunk = int(transitions["chunk"][0]) if len(transitions) else store.chunk_numbers.stop
    chunks = [store.chunks[number] for number in range(first_chunk, store.chunk_numbers.stop)]
    state = {
        "kind": "state",
        "keys": [live.start, live.stop],
        "evicted_for_memory": store.evicted_for_memory,
        "stale_priorities": replay.stale_priorities,
    }
    tensors = {"priorities": replay.priorities.get_run(live)} if replay.priorities else {}

    def files() -> Iterator[ReplayFile]:
        yield from _segments(first_key, transitions, chunks)
        yield ReplayFile(live, False, archive.pack(state, tensors))

    return files()


def load(replay: Replay, data: bytes) -> int:
    """Takes one file into a new shard, and gives its size. Segments come in order, then state."""
    description, tensors = archive.unpack(data, "A replay file")
    store, keys = replay.store, range(*description["keys"])
    if description["kind"] == "segment":
        transitions = np.empty(len(keys), TRANSITION)
        for name in transitions.dtype.names or ():
            transitions[name] = tensors[name]
        first_chunk = int(transitions["chunk"][0])
        if not store.keys:
            store.start_at(keys.start, first_chunk)
        assert (store.keys.stop, store.chunk_numbers.stop) == (keys.start, first_chunk)
        transitions["chunk"] -= first_chunk
        ends, frames = tensors["chunk_ends"].tolist(), tensors["chunks"].tobytes()
        store.append(transitions, [frames[a:b] for a, b in zip([0, *ends], ends, strict=False)])
        return len(store.keys)
    if keys:
        store.evict_before(keys.start)
    # A smaller budget than the saved replay had may have evicted more.
    dropped = store.keys.start - keys.start
    store.evicted_for_memory = description["evicted_for_memory"] + dropped
    replay.stale_priorities = description["stale_priorities"]
    if replay.priorities:
        replay.priorities.set_run(store.keys, tensors["priorities"][dropped:])
    if isinstance(replay.sampler, InOrderSampler):
        replay.sampler.next = keys.stop
    return len(store.keys)


def _segments(first_key: int, transitions: Array, chunks: list[bytes]) -> Iterator[ReplayFile]:
    if not chunks:
        return
    sizes = np.fromiter(map(len, chunks), np.int64, len(chunks))
    numbers = transitions["chunk"] - transitions["chunk"][0]
    first_rows = np.searchsorted(numbers, np.arange(len(chunks) + 1))
    segment = (sizes.cumsum() + first_rows[1:] * transitions.itemsize) // SEGMENT_BYTES
    cuts = [0, *(np.flatnonzero(np.diff(segment)) + 1).tolist(), len(chunks)]
    for start, stop in pairwise(cuts):
        rows = transitions[first_rows[start] : first_rows[stop]]
        keys = range(first_key + int(first_rows[start]), first_key + int(first_rows[stop]))
        tensors = {name: rows[name] for name in rows.dtype.names or ()}
        tensors["chunks"] = np.frombuffer(b"".join(chunks[start:stop]), np.uint8)
        tensors["chunk_ends"] = sizes[start:stop].cumsum()
        description = {"kind": "segment", "keys": [keys.start, keys.stop]}
        yield ReplayFile(keys, True, archive.pack(description, tensors))
