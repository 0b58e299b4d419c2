"""Handing object references to other processes without leaking them."""

from collections import deque
from typing import Any

import ray


class Lender:
    """Ray 2.61 keeps an object's entry, and a small object's data, in its owner for ever when a
    borrower is the last to let go of it. Making one more reference later, and dropping it, frees
    the entry. If the object is still borrowed then, that does nothing.
    """

    def __init__(self, returned_within: int) -> None:
        self._ids: deque[bytes] = deque()
        self._returned_within = returned_within

    def lend(self, reference: Any) -> Any:
        self._ids.append(reference.binary())
        if len(self._ids) > self._returned_within:
            ray.ObjectRef(self._ids.popleft())
        return reference
