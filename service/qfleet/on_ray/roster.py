"""The Ray actors of a run: starting them, calling them, and noticing when they fail."""

import os
import socket
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError, RayTaskError

from qfleet import machine
from qfleet.on_ray.placement import Placement, live_nodes
from qfleet.on_ray.transfers import plain
from qfleet.status import Role
from qfleet_core.config import SupervisionConfig
from qfleet_core.errors import TrainingError

_PROBATION_SECONDS = 300.0
_PATIENCE = 5
"""Start-up, the learner and the replay get this many times `stuck_seconds`."""


class Whereabouts(NamedTuple):
    node_id: str
    host: str
    pid: int
    cores: int


def _whereabouts(_shell: object) -> Whereabouts:
    node_id = ray.get_runtime_context().get_node_id()
    return Whereabouts(node_id, socket.gethostname(), os.getpid(), machine.cores())


@dataclass(eq=False)
class Member:
    """One process. It has at most one call from the roster at a time."""

    role: Role
    index: int
    handle: Any
    start_arguments: tuple[object, ...]
    born_at: float = field(default_factory=time.monotonic)
    where: Whereabouts | None = None
    """None while it waits for room in the cluster."""
    started: bool = False
    proven: bool = False
    """Some of its work is safe, so a later death is not held against its code."""
    call: Any = None
    method: str = ""
    called_at: float = 0.0
    busy_share: float = 0.0

    def __str__(self) -> str:
        return f"{self.role} {self.index}" if self.role in ("actor", "replay") else self.role


class Failure(NamedTuple):
    description: str


class Roster:
    """Members that fail are killed and dropped. Too many failures in one place end the run."""

    def __init__(self, placement: Placement, config: SupervisionConfig) -> None:
        self._placement, self._config = placement, config
        self.members: dict[tuple[Role, int], Member] = {}
        self.excused: set[Role] = set()
        """Roles whose failures no longer end the run."""
        self._leaving: dict[Any, Member] = {}
        self._strikes: Counter[tuple[Role, int]] = Counter()
        self._classes: dict[Role, Any] = {}

    def __contains__(self, member: Member) -> bool:
        return self.members.get((member.role, member.index)) is member

    def of(self, role: Role) -> list[Member]:
        return [member for member in self.members.values() if member.role == role]

    def launch(self, role: Role, index: int, shell: type, *start_arguments: object) -> Member:
        if role not in self._classes:
            # Ray would keep a record of each of the many small calls.
            options = self._placement.options(role)
            options["enable_task_events"] = False
            self._classes[role] = ray.remote(**options)(shell)
        member = Member(role, index, self._classes[role].remote(), start_arguments)
        self.members[role, index] = member
        self.call(member, "__ray_call__", _whereabouts)
        return member

    def call(self, member: Member, method: str, *arguments: object) -> None:
        member.call = getattr(member.handle, method).remote(*arguments)
        member.method, member.called_at = method, time.monotonic()

    def dismiss(self, member: Member) -> None:
        """Ends a member, once it has closed its environments if it has any."""
        del self.members[member.role, member.index]
        if member.where and member.role in ("actor", "evaluator"):
            self.call(member, "close")
            self._leaving[member.call] = member
        else:
            ray.kill(member.handle)

    def collect(self, timeout: float) -> Iterator[tuple[Member, object]]:
        """Each answer that arrives in time, or a `Failure`. Start-up calls are handled here."""
        calls = {member.call: member for member in self.members.values() if member.call}
        if not calls:
            time.sleep(timeout)
            return
        ray.wait(list(calls), timeout=timeout)
        done = set(ray.wait(list(calls), num_returns=len(calls), timeout=0)[0])
        for call, member in calls.items():
            if member not in self:
                continue
            if call in done:
                member.call = None
                result = self._result(member, call)
                if isinstance(result, Whereabouts):
                    member.where = result
                    self.call(member, "start", *member.start_arguments)
                elif member.method == "start" and not isinstance(result, Failure):
                    member.started = True
                else:
                    yield member, result
            elif (silence := time.monotonic() - member.called_at) > self._patience(member):
                yield member, self.fail(member, f"was stuck for {silence:.0f} s")
        self._see_off(timeout=0)

    def close(self) -> None:
        for member in list(self.members.values()):
            self.dismiss(member)
        self._see_off(timeout=5)
        for member in self._leaving.values():
            ray.kill(member.handle)

    def _see_off(self, timeout: float) -> None:
        if not self._leaving:
            return
        done = ray.wait(list(self._leaving), num_returns=len(self._leaving), timeout=timeout)[0]
        for call, member in list(self._leaving.items()):
            if call in done or time.monotonic() - member.called_at > 10:
                ray.kill(self._leaving.pop(call).handle)

    def _patience(self, member: Member) -> float:
        if member.where is None:
            return float("inf")
        runs_user_code = member.started and member.role in ("actor", "evaluator")
        return self._config.stuck_seconds * (1 if runs_user_code else _PATIENCE)

    def _result(self, member: Member, call: Any) -> object:
        try:
            return ray.get(call)
        except RayTaskError as error:
            if isinstance(error.cause, TrainingError) and member.role not in self.excused:
                raise error.cause from None
            cause = f"raised {type(error.cause).__name__}: {error.cause}"
            return self.fail(member, cause, detail=plain(error))
        except RayError as error:
            node_lost = member.where and member.where.node_id not in {n.id for n in live_nodes()}
            idle = member.started and member.method == "__ray_ready__"
            blame = not (member.proven or node_lost or idle)
            return self.fail(member, "lost its node" if node_lost else "died", blame, plain(error))

    def fail(self, member: Member, what: str, blame: bool = True, detail: str = "") -> Failure:
        place = (member.role, member.index)
        if detail and member.method == "work":  # it may still be able to close its environments
            self.dismiss(member)
        else:
            ray.kill(self.members.pop(place).handle)
        if (member.proven and not blame) or member.called_at - member.born_at > _PROBATION_SECONDS:
            self._strikes[place] = 0
        self._strikes[place] += blame
        if self._strikes[place] >= self._config.max_tries and member.role not in self.excused:
            raise TrainingError(
                f"The {member.role} failed {self._strikes[place]} times. The last time, it {what}"
                f"\n{detail}".rstrip()
            )
        return Failure(f"{str(member).capitalize()} {what}")
