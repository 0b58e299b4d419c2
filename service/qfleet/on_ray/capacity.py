"""Room for the roles: asking the autoscaler for it, saying what is missing, and sharing cores."""

import time
from collections.abc import Callable
from contextlib import suppress

from ray.exceptions import RayError

from qfleet import budget, machine
from qfleet.on_ray import autoscaler
from qfleet.on_ray.placement import Placement, live_nodes
from qfleet.on_ray.roster import Member, Roster
from qfleet.preflight import Plan
from qfleet_core.errors import BadInputError

_SLOW_START_SECONDS = 20.0


class Capacity:
    def __init__(self, plan: Plan, placement: Placement, say: Callable[[str], None]) -> None:
        self._plan, self.placement, self._say = plan, placement, say
        self.wanted = 0
        self.missing: str | None = None
        self._watched_at = 0.0

    def check(self, actors: int) -> None:
        """Refuses a count that no amount of waiting would make possible."""
        config = self._plan.config
        if actors > config.most_actors:
            raise BadInputError(
                f"replay.capacity={config.replay.capacity} allows at most "
                f"{config.most_actors} actors."
            )
        if not self.placement.private:
            return
        needed, free = (
            (actors - self.wanted) * budget.TORCH_PROCESS_BYTES,
            machine.free_memory_bytes(),
        )
        if needed > free * 0.8:
            raise BadInputError(
                f"{actors} actors need about {budget.size(needed)} more memory, and "
                f"{budget.size(free)} is free."
            )
        if shortfall := self.placement.shortfall(actors, live_nodes()):
            raise BadInputError(shortfall)

    def ask(self, actors: int) -> None:
        self.wanted, self._watched_at = actors, 0.0
        if not self.placement.private:
            autoscaler.request(self.placement.bundles(actors))

    def release(self) -> None:
        # A request stays in force until it is replaced, and would keep paid machines running.
        if not self.placement.private:
            with suppress(RayError):
                autoscaler.request([])

    def watch(self, roster: Roster) -> None:
        now = time.monotonic()
        if self.placement.private or now - self._watched_at < 1:
            return
        self._watched_at, missing = now, None
        if waiting := [member for member in roster.members.values() if member.where is None]:
            missing = self.placement.shortfall(self.wanted, live_nodes())
            late = sum(now - member.born_at > _SLOW_START_SECONDS for member in waiting)
            if late and not missing:
                missing = f"{late} processes wait for CPUs or GPUs that no node has free."
            if missing and self.placement.autoscaled and autoscaler.refuses():
                missing += " That is beyond the autoscaler's limits."
        if missing and missing != self.missing:
            self._say(f"{missing} Training uses what there is, and takes more when it comes.")
        self.missing = missing

    def learner_threads(self, learner: Member, roster: Roster) -> int:
        """The cores of its node that the other roles leave idle. An MLP is fastest on one."""
        config = self._plan.config
        if config.learner.threads or config.network.kind == "mlp" or not learner.where:
            return config.learner.threads or 1
        taken = sum(
            member.busy_share * (config.actors.threads if member.role == "actor" else 1)
            for member in roster.members.values()
            if member.where and member.where.node_id == learner.where.node_id
        )
        return max(1, round(learner.where.cores - taken + 0.1))
