"""cpprb's side of benchmarks/replay.py: one way of storing stacks, in a process of its own.

cpprb never looks at a pixel, so its frames are noise. They form one endless episode, which spares
it the uncompressed copies that it keeps at each episode's end.
"""

import ctypes
import json
import statistics
import sys
from functools import partial

import numpy as np
from cpprb import PrioritizedReplayBuffer
from replay_meter import rates, resident_bytes

STACK, SIDE, BLOCK = 4, 84, 100
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def filled(transitions, n_step, alpha, stack_last, options):
    """A full buffer. Each transition's reward is the number of its first frame."""
    shape = (SIDE, SIDE, STACK) if stack_last else (STACK, SIDE, SIDE)
    fields = {"obs": {"shape": shape, "dtype": np.uint8}, "act": {}, "rew": {}, "discount": {}}
    if "next_of" not in options:
        fields["next_obs"] = dict(fields["obs"])
    buffer = PrioritizedReplayBuffer(transitions, fields, alpha=alpha, **options)

    rng = np.random.default_rng(0)
    frames = rng.integers(256, size=(BLOCK, SIDE, SIDE), dtype=np.uint8)

    def stacks(first):
        chosen = frames[(first[:, None] + np.arange(STACK)) % BLOCK]
        return np.moveaxis(chosen, 1, -1) if stack_last else chosen

    first = np.arange(BLOCK)
    block = {"obs": stacks(first), "next_obs": stacks(first + n_step)}
    block |= {"act": first, "rew": first, "discount": np.ones(BLOCK)}
    for _ in range(-(-transitions // BLOCK)):
        buffer.add(**block, priorities=rng.exponential(size=BLOCK))

    batch = buffer.sample(BLOCK)
    first = batch["rew"].ravel().astype(int)
    assert np.array_equal(batch["obs"], stacks(first))
    assert np.array_equal(batch["next_obs"], stacks(first + n_step))
    return buffer


def keep_freed_memory():
    """cpprb allocates each batch anew, and glibc would give its pages back to the system."""
    libc = ctypes.CDLL(None)
    assert libc.mallopt(M_TRIM_THRESHOLD, 2**30)
    assert libc.mallopt(M_MMAP_MAX, 0)


def measure(storage, beta, call_sizes, seconds, repeats):
    before, rng = resident_bytes(), np.random.default_rng(1)
    buffer = filled(**storage)

    def sample(size):
        batch = buffer.sample(size, beta)
        buffer.update_priorities(batch["indexes"], rng.exponential(size=size))
        return size

    def best_rates():
        tried = [rates(partial(sample, size), seconds, repeats) for size in call_sizes]
        return max(tried, key=statistics.median)

    result = {"rates": best_rates(), "resident_bytes": resident_bytes() - before}
    keep_freed_memory()
    return result | {"tuned_rates": best_rates()}


if __name__ == "__main__":
    print(json.dumps(measure(**json.loads(sys.argv[1]))))
