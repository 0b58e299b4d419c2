"""Independent random streams, all derived from the run's seed."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

import numpy as np

from qfleet_core.spec import Array


class Stream(IntEnum):
    ACTOR = 0
    REPLAY = 1
    LEARNER = 2
    TRAINING_EVALUATION = 3
    FRESH_EVALUATION = 4
    FINAL_EVALUATION = 5


def generator(seed: int, stream: Stream, *path: int) -> np.random.Generator:
    """The generator for one use. `path` tells apart actors, restarts and episodes."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, *path)))


def draw_seeds(rng: np.random.Generator, count: int) -> Array:
    """Distinct seeds that ALE, Gymnasium and torch all accept."""
    return rng.choice(2**31 - 1, size=count, replace=False).astype(np.int32)


def seed_globals(seed: int) -> None:
    """Seeds the generators that a whole process shares, from which older environments draw."""
    random.seed(seed)
    np.random.seed(seed % 2**32)  # noqa: NPY002
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


def global_states() -> list[Any]:
    """Equal to an earlier result only if nothing has been drawn from those generators since."""
    name, words, *rest = np.random.get_state()  # noqa: NPY002
    torch = sys.modules.get("torch")
    return [random.getstate(), (name, list(words), *rest), torch and torch.get_rng_state().tolist()]


@contextmanager
def keeping_globals() -> Iterator[None]:
    """Puts those generators, and torch's threads, back as they were: they are the caller's."""
    (of_python, of_numpy, of_torch), torch = global_states(), sys.modules.get("torch")
    threads = torch and torch.get_num_threads()
    try:
        yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)  # noqa: NPY002
        if torch:
            torch.set_num_threads(threads)
            torch.set_rng_state(torch.tensor(of_torch, dtype=torch.uint8))
