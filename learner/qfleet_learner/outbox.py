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
    """They leave in the order in which they were put in."""

    def __init__(self) -> None:
        self._waiting = deque[tuple[Download, Unpack]]()

    def __len__(self) -> int:
        return len(self._waiting)

    def put(self, tensors: list[Tensor], unpack: Unpack) -> None:
        """Nothing may write to the tensors again."""
        self._waiting.append((Download(tensors), unpack))

    def take(self, most_left: float = math.inf) -> Iterator[Result]:
        """Those that have arrived. It waits for more, until no more than `most_left` remain."""
        while self._waiting and (len(self) > most_left or self._waiting[0][0].arrived):
            download, unpack = self._waiting.popleft()
            yield from unpack(download.arrays())
