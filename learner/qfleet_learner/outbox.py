"""Results that wait for the device to compute them, while the host goes on."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator

from torch import Tensor

from qfleet_core.records import Priorities, Weights
from qfleet_core.spec import Array
from qfleet_learner.staging import Download

Result = Weights | Priorities
Unpack = Callable[[list[Array]], Iterable[Result]]


class Outbox:
    """They leave in the order in which they were put in. Each belongs to a numbered draw."""

    def __init__(self) -> None:
        self._waiting = deque[tuple[int, Download, Unpack]]()
        self._draw = 0

    def __len__(self) -> int:
        return len(self._waiting)

    def put(self, tensors: list[Tensor], unpack: Unpack) -> None:
        """Nothing may write to the tensors again."""
        self._waiting.append((self._draw, Download(tensors), unpack))

    def begin_draw(self) -> None:
        self._draw += 1

    def take(self, draws_left: float = math.inf) -> Iterator[Result]:
        """Those that have arrived. It waits for all but those of the newest `draws_left` draws."""
        while self._waiting:
            draw, download, unpack = self._waiting[0]
            if self._draw - draw < draws_left and not download.arrived:
                return
            self._waiting.popleft()
            yield from unpack(download.arrays())
