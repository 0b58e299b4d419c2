"""Actors that the learner has no use for wait before they play, and not after."""

import asyncio
import math
from collections import deque

_WOKEN_SHARE = 0.25


class Turns:
    """A packet that waits in line was played with weights that grow old. An actor that rests takes
    the newest when its turn comes. So the lag follows the actors that are needed, not their number.
    """

    def __init__(self) -> None:
        self._resting = deque[asyncio.Event]()

    def __len__(self) -> int:
        return len(self._resting)

    async def wait(self) -> None:
        self._resting.append(turn := asyncio.Event())
        await turn.wait()

    def admitted(self, waited: bool, others_wait: bool) -> None:
        """A packet's actor is replaced by one, by two if it found the gate open, or by none."""
        self._wake(0 if others_wait else 1 if waited else 2)

    def fell_short(self) -> None:
        """The learner has waited for experience. Actors that were woken may have died."""
        self._wake(math.ceil(_WOKEN_SHARE * len(self)))

    def _wake(self, count: int) -> None:
        for _ in range(min(count, len(self))):
            self._resting.popleft().set()
