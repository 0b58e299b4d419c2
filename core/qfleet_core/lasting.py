"""Sparing Python's cycle collector the objects that last as long as the process."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def lasting() -> Iterator[None]:
    """For imports: nothing that exists when the block ends is ever searched for cycles.

    Searching torch's objects takes a fifth of its import, and longer again at exit. Only for
    qfleet's own processes, since cycles among a caller's objects would never be freed.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def leave_the_rest() -> None:
    """For the exit: frees the garbage, so that Python need not take its modules apart too."""
    gc.collect()
    gc.freeze()
