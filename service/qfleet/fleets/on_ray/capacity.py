"""Room for the roles: waiting for it, taking it, saying what is missing, and sharing cores."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from qfleet.capacity import machine, memory
from qfleet.capacity.footprint import Footprint
from qfleet.capacity.plan import Plan
from qfleet.fleets.on_ray import autoscaler
from qfleet.fleets.on_ray.ledger import EXPIRY_SECONDS, Account, Claim, Stage, View
from qfleet.fleets.on_ray.member import Member
from qfleet.fleets.on_ray.nodes import Node, in_words, live_nodes
from qfleet.fleets.on_ray.placement import Placement
from qfleet.fleets.on_ray.roster import Roster
from qfleet.runs.roles import KEEPERS, PLAYERS, Role
from qfleet_core import clock
from qfleet_core.errors import BadInputError

_START_SECONDS = 5.0
"""A process that has been given room needs about this long to say so."""
_SLOW_START_SECONDS = 20.0


def within_limits(
    placement: Placement, actors: int, nodes: list[Node], account: Account
) -> Placement:
    """Actors wait for CPU machines if the autoscaler may start enough of them."""
    choices = [replace(placement, overflow=False)] if placement.gpu_nodes else []
    for choice in [*choices, placement]:
        if not (shortfall := choice.shortfall(actors, nodes)):
            return choice
        claim, deadline = Claim(choice.bundles(actors), "waiting"), clock.now() + EXPIRY_SECONDS
        while not (view := account.renew(claim)) and clock.now() < deadline:
            time.sleep(0.02)
        if not view or view.other_runs:  # the verdict would be on them all
            return placement
        if not autoscaler.would_refuse():
            return choice
    raise BadInputError(
        f"The cluster can never fit this run. {shortfall} The autoscaler may not add that many. "
        "Lower actors.count or actors.threads, or raise the cluster's most workers."
    )


class Capacity:
    """A run launches nothing until its learner, replay, evaluator and first actor all fit.

    Without an `account`, the Ray is the run's own.
    """

    def __init__(
        self, plan: Plan, placement: Placement, account: Account | None, say: Callable[[str], None]
    ) -> None:
        self._plan, self._account, self._say = plan, account, say
        self.placement = placement.reserving(plan.role_bytes)
        self.wanted, self.cores = plan.config.actors.first_count, plan.cores
        self.missing: str | None = None
        self.housed = account is None
        """The run has a home, and may launch its roles."""
        self._stage: Stage = "launching"
        self._claim: Claim | None = None
        self._home_has_room, self._way_made_by = True, 0.0
        self._moved_at, self._patience_seconds = 0.0, _SLOW_START_SECONDS
        run = Footprint(plan.config, plan.spec, plan.sizes)
        self._spare_bytes = machine.free_memory_bytes() - memory.at_its_fullest(run)
        """Of a private Ray's machine, once the replay and the cache have filled."""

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
        each = self._plan.role_bytes["actor"]
        spare = self._spare_bytes - (self.wanted - config.actors.first_count) * each
        free = max(0, min(spare, int(0.8 * machine.free_memory_bytes())))
        if (needed := (actors - self.wanted) * each) > free:
            raise BadInputError(
                f"{actors} actors need about {memory.size(needed)} more memory, and "
                f"{memory.size(free)} is free beside a full replay."
            )
        if shortfall := self.placement.shortfall(actors, live_nodes()):
            raise BadInputError(shortfall)

    def watch(self, roster: Roster) -> None:
        if self._account is None:
            return
        if (lost := tuple(roster.lost_nodes)) != self.placement.lost_nodes:
            self.placement = replace(self.placement, lost_nodes=lost)
            for member in roster.unplaced():  # they were asked for under the old conditions
                roster.dismiss(member)
        if self.housed and self.placement.home.id in lost:
            self._move_out()
        # Machines for actors would only stand idle while the learner has none.
        actors = self.wanted if self._home_has_room else 0
        self._claim = self._claim or Claim(self.placement.bundles(actors), self._stage)
        if not (view := self._account.renew(self._claim)):
            self.missing = self._account.failure or self.missing
            return
        view = view._replace(nodes=[node for node in view.nodes if node.id not in lost])
        placed = sum(1 for _ in roster.placed("actor"))
        self.cores, self._claim = self.placement.cores_in_reach(view.nodes, placed), None
        missing = self._stay(view.nodes, roster) if self.housed else self._seek(view, roster)
        if missing and view.refused:
            missing += " That is beyond the autoscaler's limits."
        if missing and missing != self.missing:
            plan = "Training uses what there is, and takes more when it comes."
            self._say(f"{missing} {plan if self.housed else 'The run waits, and holds nothing.'}")
        self.missing = missing

    def _move_out(self) -> None:
        self.housed, self._moved_at = False, clock.now()
        self._stage, self._claim = "launching", None

    def _seek(self, view: View, roster: Roster) -> str | None:
        placement, nodes = self.placement, view.nodes
        roles: list[Role] = ["evaluator", "actor"]
        found = placement.settled(nodes, [r for r in roles if not any(roster.placed(r))])
        self._home_has_room = isinstance(placement.settled(nodes, []), Placement)
        if isinstance(found, str):
            self._stage = "waiting"
            if clock.now() - self._moved_at > _START_SECONDS:  # the old home's room is back
                for member in list(roster.members.values()):
                    roster.dismiss(member)
            others = " Other runs share the cluster." * bool(view.other_runs)
            return placement.shortfall(self.wanted, nodes) or found + others
        self._stage = "launching"
        if not view.has_turn:
            return (
                "Another run is taking its room first."
                if self.missing and view.other_runs
                else None
            )
        self.placement, self.housed, self._moved_at = found, True, clock.now()
        return None

    def _stay(self, nodes: list[Node], roster: Roster) -> str | None:
        placement, now, unplaced = self.placement, clock.now(), roster.unplaced()
        home = next((node for node in nodes if node.id == placement.home.id), None)
        late = [member for member in unplaced if now - member.born_at > _START_SECONDS]
        # Its room may have been taken by something that does not ask the ledger.
        crowded_out = home and any(
            now - m.born_at > self._patience_seconds and not home.fits(placement.needs(m.role))
            for m in late
            if m.role in KEEPERS
        )
        if crowded_out or not home:
            self._patience_seconds *= 1 + bool(crowded_out)  # or the process was only slow
            self._move_out()
            return None
        if any(member.role == "evaluator" for member in late):
            self._make_way(nodes, roster)
        full = not placement.hosts("actor", nodes)
        settled = roster.count("actor") and all(full and m.role == "actor" for m in unplaced)
        if settled or now - self._moved_at > _SLOW_START_SECONDS:
            self._stage = "placed"
        if unplaced and (shortfall := placement.shortfall(self.wanted, nodes)):
            return shortfall
        for role, count in Counter(member.role for member in late).items():
            if role in PLAYERS and not placement.hosts(role, nodes):
                needs = in_words(placement.needs(role))
                return f"{count} {role}(s) wait for {needs} each, which no node has free."
        slow = sum(now - member.born_at > _SLOW_START_SECONDS for member in late)
        return f"Ray has room for {slow} process(es), and has not started them." if slow else None

    def _make_way(self, nodes: list[Node], roster: Roster) -> None:
        """An actor that was waiting takes the room of an evaluator that dies. One gives it back."""
        if self.placement.hosts("evaluator", nodes) or clock.now() < self._way_made_by:
            return
        self._way_made_by = clock.now() + _START_SECONDS
        waiting = [actor for actor in roster.of("actor") if not actor.where]
        for actor in (*waiting, *list(roster.placed("actor"))[1:][-1:]):
            roster.dismiss(actor)

    def learner_threads(self, learner: Member, roster: Roster) -> int:
        assert learner.where
        taken = (
            member.busy_share * (self._plan.config.actors.threads if member.role == "actor" else 1)
            for member in roster.members.values()
            if member.where and member.where.node_id == learner.where.node_id
        )
        return self._plan.learner_threads(learner.where.cores, taken)
