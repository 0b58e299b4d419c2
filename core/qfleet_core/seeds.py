"""Independent random streams, all derived from the run's seed."""

from enum import IntEnum

import numpy as np

from qfleet_core.spec import Array


class Stream(IntEnum):
    ACTOR = 0
    REPLAY = 1
    LEARNER = 2
    TRAINING_EVALUATION = 3
    FRESH_EVALUATION = 4


def generator(seed: int, stream: Stream, *path: int) -> np.random.Generator:
    """The generator for one use. `path` tells apart actors, restarts and episodes."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, *path)))


def draw_seeds(rng: np.random.Generator, count: int) -> Array:
    """Distinct seeds that ALE, Gymnasium and torch all accept."""
    return rng.choice(2**31 - 1, size=count, replace=False).astype(np.int32)
