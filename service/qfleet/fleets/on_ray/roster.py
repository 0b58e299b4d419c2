"""The Ray actors of a run: starting them, calling them, and noticing when they fail."""

import itertools
from bisect import bisect_left, insort
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Collection, Iterator
from concurrent import futures
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError, RayTaskError

from qfleet.fleets.on_ray.member import Member, Whereabouts, whereabouts
from qfleet.fleets.on_ray.nodes import live_nodes
from qfleet.fleets.on_ray.placement import Placement
from qfleet.fleets.on_ray.roll_call import LATE_SECONDS, RollCall
from qfleet.fleets.on_ray.shells import Spoken
from qfleet.fleets.on_ray.transfers import plain
from qfleet.ray_internals import PING, RUN_THERE
from qfleet.runs.env_output import OutputLog
from qfleet.runs.roles import KEEPERS, PLAYERS, Role
from qfleet.runs.status import Process
from qfleet_core import clock
from qfleet_core.config_sections import SupervisionConfig
from qfleet_core.errors import TrainingError

_PROBATION_SECONDS = 300.0
PATIENCE = 5
"""Start-up, the learner, the replay and a stall get this many times `stuck_seconds`."""
_CLOSING_SECONDS = 10.0
_ROLL_CALL_SECONDS = 0.5


class Failure(NamedTuple):
    description: str


class Roster:
    """Members that fail are killed and dropped. Too many failures in one place end the run.

    An answer costs the same whatever the number of members. Only the roll call, twice a second,
    goes through them all.
    """

    def __init__(self, config: SupervisionConfig, output: OutputLog, private: bool) -> None:
        self._config, self._output, self._private = config, output, private
        self._roll = RollCall()
        self.lost_nodes = self._roll.lost_nodes
        self.silent: set[Member] = set()
        """Those that have started, and whose answers are late."""
        self.members: dict[tuple[Role, int], Member] = {}
        self.excused: set[Role] = set()
        """Roles whose failures no longer end the run."""
        self.idle_actors: OrderedDict[int, Member] = OrderedDict()
        """Those that have started and have no call, by index, the longest idle first."""
        self._by_role: dict[Role, dict[int, Member]] = defaultdict(dict)
        self._started_actors: list[int] = []
        self._calls: dict[futures.Future[Any], Member] = {}
        self._answered: SimpleQueue[futures.Future[Any]] = SimpleQueue()
        self._roll_called_at = 0.0
        self.leaving: set[Member] = set()
        """Those that are still closing their environments."""
        self._dead_nodes: set[str] = set()
        self._strikes: Counter[tuple[Role, int]] = Counter()
        self._classes: dict[Role, Any] = {}

    def __contains__(self, member: Member) -> bool:
        return self.members.get((member.role, member.index)) is member

    def of(self, role: Role) -> list[Member]:
        return list(self._by_role[role].values())

    def keepers(self) -> list[Member]:
        return [member for role in KEEPERS for member in self.of(role)]

    def count(self, role: Role) -> int:
        return len(self._by_role[role])

    def placed(self, role: Role) -> Iterator[Member]:
        return (member for member in self._by_role[role].values() if member.where)

    def unplaced(self) -> list[Member]:
        return [member for member in self.members.values() if not member.where]

    def free_indices(self, role: Role) -> Iterator[int]:
        return itertools.filterfalse(self._by_role[role].__contains__, itertools.count())

    @property
    def started_actors(self) -> int:
        return len(self._started_actors)

    def rank(self, actor: Member) -> int:
        """Its place among the actors that have started, in the order of their indices."""
        return bisect_left(self._started_actors, actor.index)

    def launch(
        self, role: Role, index: int, shell: type, where: Placement, *start_arguments: object
    ) -> Member:
        if role not in self._classes:
            self._classes[role] = ray.remote(shell)
        # Ray would keep a record of each of the many small calls.
        options = where.options(role) | {"enable_task_events": False}
        handle = self._classes[role].options(**options).remote()
        member = Member(role, index, handle, start_arguments)
        self.members[role, index] = self._by_role[role][index] = member
        self.call(member, RUN_THERE, whereabouts)
        return member

    def call(self, member: Member, method: str, *arguments: object, seconds: float = 0.0) -> None:
        """`seconds` is how long the call is meant to take."""
        member.call = getattr(member.handle, method).remote(*arguments).future()
        member.method, member.called_at = method, clock.now()
        member.due_at = member.called_at + seconds
        self._calls[member.call] = member
        member.call.add_done_callback(self._answered.put)
        if member.role == "actor":
            self.idle_actors.pop(member.index, None)

    def dismiss(self, member: Member) -> None:
        """Ends a member, once it has finished its shift and closed any environments."""
        self._drop(member)
        if member.where and member.role in PLAYERS:
            rest_of_shift = max(0.0, member.due_at - clock.now()) if member.call else 0.0
            self.call(member, "close", seconds=rest_of_shift)
            self.leaving.add(member)
        else:
            ray.kill(member.handle)

    def collect(self, timeout: float) -> Iterator[tuple[Member, object]]:
        """Each answer that arrives in time, or a `Failure`. Start-up calls are handled here."""
        for call in self._answers(timeout):
            member = self._calls.pop(call)
            if call is member.call and member in self:
                yield from self._hear(member, call)
                continue
            if not call.exception():  # the last shift, or the closing, of one that is leaving
                self._unwrapped(member, call.result())
            if call is member.call and member in self.leaving:
                self._see_off([member])
        if clock.now() - self._roll_called_at > _ROLL_CALL_SECONDS:
            yield from self._roll_call()

    def close(self) -> None:
        for member in list(self.members.values()):
            self.dismiss(member)
        shifts = max((member.due_at - clock.now() for member in self.leaving), default=0.0)
        last = {call: member for call, member in self._calls.items() if member in self.leaving}
        futures.wait(last, timeout=max(0.0, shifts) + _CLOSING_SECONDS / 2)
        for call, member in last.items():
            if call.done() and not call.exception():
                self._unwrapped(member, call.result())
        self._see_off(list(self.leaving))
        # Ray unpacks answers on a thread of its own, which must not find it shut down.
        futures.wait(self._calls, timeout=1)
        self._roll.close()

    def _answers(self, timeout: float) -> Iterator[futures.Future[Any]]:
        with suppress(Empty):
            yield self._answered.get(timeout=timeout)
        for _ in range(self._answered.qsize()):
            yield self._answered.get()

    def _hear(self, member: Member, call: futures.Future[Any]) -> Iterator[tuple[Member, object]]:
        member.call = None
        self.silent.discard(member)
        if member.role == "actor" and member.started:
            self.idle_actors[member.index] = member
        result = self._result(member, call)
        if isinstance(result, Whereabouts):
            member.where = result
            self._roll.meet(result.node_id)
            self.call(member, "start", *member.start_arguments)
        elif member.where and member.method == "start" and not isinstance(result, Failure):
            member.process = Process(role=member.role, node=member.where.host, pid=member.where.pid)
            if member.role == "actor":
                insort(self._started_actors, member.index)
                self.idle_actors[member.index] = member
        else:
            yield member, result

    def _roll_call(self) -> Iterator[tuple[Member, Failure]]:
        now = self._roll_called_at = clock.now()
        self._see_off([each for each in self.leaving if now - each.due_at > _CLOSING_SECONDS])
        late_before = now - min(LATE_SECONDS, self._config.stuck_seconds)
        overdue = (each for each in self.members.values() if each.due_at < late_before)
        late = {member for member in overdue if member.call and not member.call.done()}
        self.silent = {member for member in late if member.started}
        frozen, lost = set(self._roll.frozen(late)), self._roll.lost_nodes
        for member in list(self.members.values()) if lost else late:
            if member not in self:
                continue
            if member.where and member.where.node_id in lost:
                yield member, self.fail(member, "lost its node", blame=False)
            elif member in frozen:
                yield member, self.fail(member, "was frozen or cut off", not member.proven)
            elif member in late and now - member.due_at > self._patience(member):
                yield member, self.fail(member, f"was stuck for {now - member.called_at:.0f} s")

    def _drop(self, member: Member) -> None:
        del self.members[member.role, member.index], self._by_role[member.role][member.index]
        self.silent.discard(member)
        if member.role == "actor" and member.started:
            del self._started_actors[self.rank(member)]
            self.idle_actors.pop(member.index, None)

    def _see_off(self, members: Collection[Member]) -> None:
        self.leaving.difference_update(members)
        for member in members:
            ray.kill(member.handle)

    def _unwrapped(self, member: Member, result: object) -> object:
        if not isinstance(result, Spoken):
            return result
        self._output.add(str(member), result.printed)
        return result.result

    def _has_lost_node(self, member: Member) -> bool:
        """Asks Ray once for a lost node, however many members it held."""
        if member.where is None:
            return False
        node = member.where.node_id
        if node not in self._dead_nodes and all(live.id != node for live in live_nodes()):
            self._dead_nodes.add(node)
        self._roll.suspect(node)  # Ray learns of a dead raylet long after its workers have gone
        return node in self._dead_nodes

    def _patience(self, member: Member) -> float:
        if member.where is None and not self._private:  # the status says what it waits for
            return float("inf")
        runs_user_code = member.started and member.role in PLAYERS
        return self._config.stuck_seconds * (1 if runs_user_code else PATIENCE)

    def _result(self, member: Member, call: futures.Future[Any]) -> object:
        try:
            return self._unwrapped(member, call.result())
        except RayTaskError as error:
            if isinstance(error.cause, TrainingError) and member.role not in self.excused:
                raise error.cause from None
            cause = f"raised {type(error.cause).__name__}: {error.cause}"
            return self.fail(member, cause, detail=plain(error))
        except RayError as error:
            node_lost = self._has_lost_node(member)
            idle = member.started and member.method == PING
            blame = not (member.proven or node_lost or idle)
            return self.fail(member, "lost its node" if node_lost else "died", blame, plain(error))

    def fail(self, member: Member, what: str, blame: bool = True, detail: str = "") -> Failure:
        place = (member.role, member.index)
        if detail and member.method == "work":  # it may still be able to close its environments
            self.dismiss(member)
        else:
            self._drop(member)
            ray.kill(member.handle)
        if member.proven and (not blame or member.called_at - member.born_at > _PROBATION_SECONDS):
            self._strikes[place] = 0
        self._strikes[place] += blame
        if self._strikes[place] >= self._config.max_tries and member.role not in self.excused:
            raise TrainingError(
                f"The {member.role} failed {self._strikes[place]} times. The last time, it {what}"
                f"\n{detail}".rstrip()
            )
        return Failure(f"{str(member).capitalize()} {what}")
