"""How frames are packed. Actors compress, the learner decompresses, and the replay does neither.

A chunk is a fixed number of consecutive frames of one environment, compressed as one LZ4 block.
Row r of a chunk is the step that starts from frame `r + stack - 1`, so the chunk holds every frame
that its transitions need.
"""

import numpy as np
from cramjam import lz4

from qfleet_core.spec import Array

TRANSITION = np.dtype(
    [
        ("chunk", np.int64),  # a position in the packet; once stored, the replay's chunk number
        ("reward", np.float32),  # the discounted sum over `steps` steps
        ("discount", np.float32),  # 0 after termination, otherwise gamma ** steps
        ("action", np.int32),
        ("row", np.uint16),
        ("steps", np.uint8),  # how many frames later the next observation is
        ("depth", np.uint8),  # how many frames of the stack belong to this episode
    ]
)

BUSY_CHUNK_BYTES = 3000
"""Above this compressed size, decoding takes longer over the matches than over the bytes."""


def compress(frames: Array) -> bytes:
    """A busy picture is packed again with more effort: it shrinks, and decodes much faster.

    The effort would be wasted on a quiet picture, and on one that hardly compresses.
    """
    data = frames.data.cast("B")
    blob = lz4.compress_block(data, store_size=False)
    if BUSY_CHUNK_BYTES < len(blob) < len(data) // 8:
        blob = lz4.compress_block(data, mode="high_compression", compression=4, store_size=False)
    return bytes(blob)


def decompress(blob: bytes, chunk: memoryview) -> None:
    """Decodes straight into `chunk`, the bytes of all its frames."""
    if (size := lz4.decompress_block_into(blob, chunk, len(chunk))) != len(chunk):
        raise ValueError(f"a chunk holds {size} bytes of frames, not {len(chunk)}")


def stack_starts(transitions: Array) -> Array:
    """The frames of its chunk at which each transition's observation, and the next one, begin.

    [..., B] -> [..., 2, B]
    """
    rows = transitions["row"].astype(np.int64)
    return np.stack([rows, rows + transitions["steps"]], axis=-2)


def stack_padding(transitions: Array, stack: int) -> Array:
    """How many frames at the start of each stack came before the episode, and stand for zeros.

    [..., B] -> [..., 2, B]
    """
    before = stack - transitions["depth"].astype(np.int64)
    return np.stack([before, np.maximum(before - transitions["steps"], 0)], axis=-2)
