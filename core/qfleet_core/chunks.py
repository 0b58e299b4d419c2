"""How frames are packed. Actors compress, the learner decompresses, and the replay does neither.

A chunk is a fixed number of consecutive frames of one environment, compressed as one LZ4 block.
Row r of a chunk is the step that starts from frame `r + stack - 1`, so the chunk holds every frame
that its transitions need.
"""

import lz4.block
import numpy as np

from qfleet_core.spec import Array, Spec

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

PADDING = -1


def compress(frames: Array) -> bytes:
    blob: bytes = lz4.block.compress(frames, store_size=False)
    return blob


def decompress(blob: bytes, spec: Spec, chunk_frames: int) -> Array:
    data = lz4.block.decompress(blob, uncompressed_size=chunk_frames * spec.frame_bytes)
    return np.frombuffer(data, spec.dtype).reshape(chunk_frames, *spec.frame_shape)


def stack_positions(transitions: Array, stack: int) -> Array:
    """Where the frames of each transition's two stacks lie, counted from its `row`.

    [..., B] -> [..., 2, B, stack]: the observation, then the next one. A frame from before the
    episode began is PADDING.
    """
    ahead = np.stack([np.zeros_like(transitions["steps"]), transitions["steps"]], axis=-2)
    positions = ahead[..., None] + np.arange(stack)
    episode_start = stack - transitions["depth"].astype(np.int64)[..., None, :, None]
    return np.where(positions >= episode_start, positions, PADDING)
