"""Finding out why a member is late: its node has gone, it is frozen, or it is only at work."""

from collections.abc import Collection

from qfleet.fleets.on_ray.member import Member
from qfleet.fleets.on_ray.nodes import live_nodes
from qfleet.fleets.on_ray.pulses import FROZEN_SECONDS, Address, Pulses
from qfleet_core import clock

LATE_SECONDS = 5.0
_REMEMBER_SECONDS = 180.0
"""By then Ray has given up on a silent node too."""


class RollCall:
    def __init__(self) -> None:
        self.lost_nodes: dict[str, float] = {}
        """Those whose raylets do not answer, each with when it was given up."""
        self._raylets: dict[str, Address] = {}
        self._suspects: set[str] = set()
        self._pulses = Pulses()

    def meet(self, node: str) -> None:
        """Looks up a node's address while Ray can still be asked."""
        if node not in self._raylets:
            self._raylets |= {each.id: each.raylet for each in live_nodes()}

    def suspect(self, node: str) -> None:
        self._suspects |= {node} & self._raylets.keys()

    def frozen(self, late: Collection[Member]) -> list[Member]:
        """Those of the late that are frozen or cut off. It brings `lost_nodes` up to date too."""
        now, raylets = clock.now(), self._raylets
        places = {m: m.where for m in late if m.where and m.where.node_id in raylets}
        self._suspects |= {where.node_id for where in places.values()}
        own = {m: (raylets[where.node_id][0], where.port) for m, where in places.items()}
        silences = self._pulses.silences([*map(raylets.__getitem__, self._suspects), *own.values()])
        for node in list(self._suspects):
            seconds = silences.get(raylets[node])
            if seconds == 0 or now - self.lost_nodes.get(node, now) > _REMEMBER_SECONDS:
                self._suspects.remove(node)
                self.lost_nodes.pop(node, None)
            elif seconds and seconds > FROZEN_SECONDS:
                self.lost_nodes.setdefault(node, now)
        return [member for member, at in own.items() if silences.get(at, 0) > FROZEN_SECONDS]

    def close(self) -> None:
        self._pulses.close()
