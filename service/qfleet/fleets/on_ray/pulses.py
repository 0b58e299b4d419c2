"""Telling a process that is frozen or cut off from one that is busy.

Each of Ray's processes has a gRPC server, on threads that need no GIL. It greets whoever connects,
however long the process's own work takes. Ray needs over a minute to give up on a frozen node, and
never gives up on a frozen worker.
"""

import math
import socket
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import psutil

from qfleet_core import clock

Address = tuple[str, int]

FROZEN_SECONDS = 15.0
"""A process that greets nobody for this long is given up."""
_KNOCK_SECONDS = 2.0
_HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"


def own_port() -> int:
    """That of this worker's server, until the user's code has opened ports of its own."""
    sockets = psutil.Process().net_connections("tcp")
    return next(each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN)


def knock_at(address: Address) -> float:
    """Seconds of silence: 0 for any answer, and infinity if nothing listens there any more."""
    started = clock.now()
    try:
        with socket.create_connection(address, _KNOCK_SECONDS) as connection:
            connection.sendall(_HTTP2_PREFACE)
            connection.recv(1)
    except ConnectionRefusedError:
        return math.inf
    except ConnectionResetError:  # how a server that wants TLS may answer
        return 0.0
    except OSError:
        return clock.now() - started
    return 0.0


class Pulses:
    """Knocks from threads of its own, so that asking never waits."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(32, "qfleet-pulse")
        self._knocks: dict[Address, Future[float]] = {}
        self._silent_since: dict[Address, float] = {}

    def silences(self, addresses: Iterable[Address]) -> dict[Address, float]:
        """How long each has been silent, for those with news. Ask about twice a second.

        An address that is left out is forgotten.
        """
        news, knocks, now = dict[Address, float](), dict[Address, Future[float]](), clock.now()
        for address in dict.fromkeys(addresses):
            knock = self._knocks.pop(address, None)
            if knock and knock.done():
                if seconds := knock.result():
                    since = min(self._silent_since.get(address, now), now - seconds)
                    self._silent_since[address] = since
                else:
                    self._silent_since.pop(address, None)
                news[address], knock = now - self._silent_since.get(address, now), None
            knocks[address] = knock or self._threads.submit(knock_at, address)
        for address, knock in self._knocks.items():
            knock.cancel()
            self._silent_since.pop(address, None)
        self._knocks = knocks
        return news

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
