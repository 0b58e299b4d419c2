"""The cluster's nodes, and what is free on them."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import ray

from qfleet.capacity import memory
from qfleet.fleets.on_ray.pulses import Address
from qfleet.ray_internals import free_resources

Resources = Mapping[str, float]


class Node(NamedTuple):
    id: str
    resources: Resources
    free: Resources
    raylet: Address = ("", 0)

    def fits(self, needs: Resources) -> bool:
        return all(self.free.get(name, 0) >= amount - 1e-6 for name, amount in needs.items())

    def without(self, needs: Resources) -> "Node":
        return self._replace(free={k: left - needs.get(k, 0) for k, left in self.free.items()})


def live_nodes() -> list[Node]:
    """Starting with this process's own."""
    own, free = ray.get_runtime_context().get_node_id(), free_resources()
    nodes = [
        Node(
            node["NodeID"],
            node["Resources"],
            free.get(node["NodeID"], {}),
            (node["NodeManagerAddress"], node["NodeManagerPort"]),
        )
        for node in ray.nodes()
        if node["Alive"]
    ]
    return sorted(nodes, key=lambda node: node.id != own)


def total(nodes: Iterable[Node], resource: str) -> float:
    return sum(node.resources.get(resource, 0.0) for node in nodes)


def in_words(needs: Resources) -> str:
    return " and ".join(
        f"{memory.size(int(amount))} of memory"
        if name == "memory"
        else f"{amount:g} {name}{'s' * (amount > 1)}"
        for name, amount in needs.items()
    )
