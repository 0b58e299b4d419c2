"""A shard's clocks: how long it has worked, and how old its oldest transition is."""

import time
from collections import deque
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

Method = TypeVar("Method", bound=Callable[..., Any])


class Meter:
    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock = clock
        self.busy_seconds = 0.0
        self._arrivals: deque[tuple[int, float]] = deque()
        """(key, time): every earlier key was stored by about that time. At most one a second."""

    def take_busy_seconds(self) -> float:
        busy, self.busy_seconds = self.busy_seconds, 0.0
        return busy

    def age_seconds(self, keys: range) -> float:
        """How long ago a call first saw the oldest of `keys`, to within a second."""
        now, arrivals = self._clock(), self._arrivals
        if not arrivals or arrivals[-1][0] < keys.stop:
            recent = arrivals and now - arrivals[-1][1] < 1
            arrivals.append((keys.stop, arrivals.pop()[1] if recent else now))
        while arrivals and arrivals[0][0] <= keys.start:
            arrivals.popleft()
        return now - arrivals[0][1] if arrivals else 0.0


def timed(method: Method) -> Method:
    """Counts a method's time as work on its object's `meter`."""

    @wraps(method)
    def call(self: Any, *arguments: Any, **options: Any) -> Any:
        started = time.perf_counter()
        result = method(self, *arguments, **options)
        self.meter.busy_seconds += time.perf_counter() - started
        return result

    return cast(Method, call)
