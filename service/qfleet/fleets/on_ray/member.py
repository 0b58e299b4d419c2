"""One Ray actor of a run, as the supervisor knows it."""

import os
import socket
from concurrent import futures
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ray

from qfleet.capacity import machine
from qfleet.fleets.on_ray import pulses
from qfleet.runs.roles import ROLES, Role
from qfleet.runs.status import Process
from qfleet_core import clock


class Whereabouts(NamedTuple):
    node_id: str
    host: str
    pid: int
    cores: int
    port: int


def whereabouts(_shell: object) -> Whereabouts:
    node_id = ray.get_runtime_context().get_node_id()
    host, port = socket.gethostname(), pulses.own_port()
    return Whereabouts(node_id, host, os.getpid(), machine.cores(), port)


@dataclass(eq=False)
class Member:
    """One process. It has at most one call from the roster at a time."""

    role: Role
    index: int
    handle: Any
    start_arguments: tuple[object, ...]
    born_at: float = field(default_factory=clock.now)
    where: Whereabouts | None = None
    """None while it waits for room in the cluster."""
    process: Process | None = None
    """None until it has started. Every status shares this one object."""
    proven: bool = False
    """Some of its work is safe, so a later death is not held against its code."""
    call: futures.Future[Any] | None = None
    method: str = ""
    called_at: float = 0.0
    due_at: float = 0.0
    """When the call should end. Only silence after that is held against it."""
    busy_share: float = 0.0

    @property
    def started(self) -> bool:
        return self.process is not None

    def __str__(self) -> str:
        return f"{self.role} {self.index}" if ROLES[self.role].several else self.role
