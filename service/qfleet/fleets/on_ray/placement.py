"""What each role asks of Ray's scheduler, and whether a run fits into what is free."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from qfleet.fleets.on_ray import autoscaler
from qfleet.fleets.on_ray.autoscaler import Bundle
from qfleet.fleets.on_ray.nodes import Node, Resources, in_words, total
from qfleet.fleets.on_ray.session import PRIVATE
from qfleet.ray_internals import preferring
from qfleet.runs.roles import ROLES, Role
from qfleet_core.config import Config
from qfleet_core.errors import BadInputError

HOME = "qfleet_home"
"""A resource that marks the node for the learner and the replay, where no GPU decides it."""

_LEAST_LEARNER_GPU = 0.25


def _keeping_off(nodes: tuple[str, ...]) -> dict[str, str]:
    return {"ray.io/node-id": f"!in({','.join(nodes)})"} if nodes else {}


@dataclass(frozen=True)
class Placement:
    """Only actors reserve cores, so they can never crowd out a role that is being restored."""

    private: bool
    """The Ray is qfleet's own, on one machine. Nothing reserves cores, so any actor count fits."""
    home: Node
    """Where the learner, the replay and the evaluator go."""
    learner_gpu: float
    actor_gpu: float
    actor_cpus: int
    shards: int = 1
    role_bytes: Mapping[Role, int] = field(default_factory=dict)
    gpu_nodes: tuple[str, ...] = ()
    """Nodes that actors without a GPU keep off, so that their cores feed the GPU."""
    lost_nodes: tuple[str, ...] = ()
    """Nodes that no longer answer, and that Ray may still count on."""
    overflow: bool = True
    """Actors for which no other node has room go there after all, and do not wait for one."""
    autoscaled: bool = False

    def reserving(self, role_bytes: Mapping[Role, int]) -> "Placement":
        """With memory reserved, but never so much that the run alone could not start."""
        if self.private:
            return self
        whole = sum(role_bytes.values()) + (self.shards - 1) * role_bytes["replay"]
        share = min(1.0, self.home.resources.get("memory", 0) / whole)
        # The autoscaler starts no machine for memory that its node type does not declare.
        roles = [role for role in role_bytes if role != "actor" or not self.autoscaled]
        return replace(self, role_bytes={role: int(share * role_bytes[role]) for role in roles})

    def needs(self, role: Role) -> dict[str, float]:
        """What one process reserves."""
        gpus = {"learner": self.learner_gpu, "actors": self.actor_gpu, None: 0}[ROLES[role].device]
        cpus = 0 if ROLES[role].at_home else self.actor_cpus
        amounts = {"CPU": cpus, "GPU": gpus, "memory": self.role_bytes.get(role, 0)}
        return {name: amount for name, amount in amounts.items() if amount}

    def options(self, role: Role) -> dict[str, Any]:
        """The role's options for `ray.remote`."""
        needs, traits = self.needs(role), ROLES[role]
        # Ray puts a process that reserves nothing on a random node, whatever its soft affinity.
        options: dict[str, Any] = {"memory": needs.get("memory", int(traits.at_home)) or None}
        options |= {"num_cpus": needs.get("CPU", 0), "num_gpus": needs.get("GPU", 0)}
        options |= {"max_concurrency": traits.call_slots} if traits.call_slots else {}
        if traits.at_home:
            # A player may go elsewhere, since the home node's GPU may be the learner's alone.
            return options | {"scheduling_strategy": preferring(self.home.id, traits.plays)}
        # Spreading would keep every rented machine in use after a scale-down.
        options |= {} if self.autoscaled else {"scheduling_strategy": "SPREAD"}
        options["label_selector"] = _keeping_off(self.gpu_nodes + self.lost_nodes) or None
        if self.gpu_nodes and self.overflow:
            options["fallback_strategy"] = [{"label_selector": _keeping_off(self.lost_nodes)}]
        return options

    def bundles(self, actors: int) -> list[Bundle]:
        """The cores and GPUs that the run reserves."""
        selector = _keeping_off(self._barred_to_actors)
        shapes = [(self.needs(role), _keeping_off(())) for role in ROLES if ROLES[role].at_home]
        shapes += [(self.needs("actor"), selector)] * actors
        bundles = (Bundle({k: n for k, n in s.items() if k != "memory"}, on) for s, on in shapes)
        return [bundle for bundle in bundles if bundle.resources]

    @property
    def _barred_to_actors(self) -> tuple[str, ...]:
        return () if self.overflow else self.gpu_nodes

    @property
    def home_needs(self) -> Resources:
        needs, replay = self.needs("learner"), self.shards * self.role_bytes.get("replay", 0)
        return needs | {"memory": needs.get("memory", 0) + replay}

    def homes(self, nodes: list[Node]) -> list[Node]:
        """The nodes that could be home, if they had room, the best first."""
        if self.learner_gpu:
            nodes = [node for node in nodes if node.resources.get("GPU")]
        marked = [node for node in nodes if node.resources.get(HOME)]
        if marked and not self.learner_gpu:
            return marked
        return sorted(nodes, key=lambda node: (node not in marked, not node.resources.get("CPU")))

    def hosts(self, role: Role, nodes: list[Node]) -> list[Node]:
        """The nodes on which one more actor or evaluator could start now."""
        barred = self._barred_to_actors if role == "actor" else ()
        needs = self.needs(role)
        return [node for node in nodes if node.id not in barred and node.fits(needs)]

    def cores_in_reach(self, nodes: list[Node], placed_actors: int) -> int:
        """Those that the run's actors hold or could take now, and the learner's."""
        barred = self._barred_to_actors
        free = sum(node.free.get("CPU", 0) for node in nodes if node.id not in barred)
        return int(free) + placed_actors * self.actor_cpus + bool(barred)

    def settled(self, nodes: list[Node], roles: list[Role]) -> "Placement | str":
        """At a home that leaves room for one of each of `roles`, or else what is lacking."""
        lacking = f"{in_words(self.home_needs)} free for the learner and the replay"
        gpu_nodes = tuple(node.id for node in nodes if self.gpu_nodes and node.resources.get("GPU"))
        for home in (node for node in self.homes(nodes) if node.fits(self.home_needs)):
            there = replace(self, home=home, gpu_nodes=gpu_nodes)
            left = [home.without(self.home_needs), *(node for node in nodes if node is not home)]
            for role in roles:
                if not (hosts := there.hosts(role, left)):
                    lacking = f"{in_words(self.needs(role))} free for an {role}"
                    break
                left = [n.without(self.needs(role)) if n is hosts[0] else n for n in left]
            else:
                return there
        return f"No node has {lacking}."

    def shortfall(self, actors: int, nodes: list[Node]) -> str | None:
        """What the cluster lacks for this many actors, in words."""
        usable, beside = nodes, ""
        if self.actor_gpu:
            usable, beside = [n for n in nodes if n.resources.get("GPU")], " beside its GPUs"
        elif not self.overflow:
            usable, beside = [n for n in nodes if n.id not in self.gpu_nodes], " off its GPU nodes"
        for resource, among, where in (("CPU", usable, beside), ("GPU", nodes, "")):
            needed = sum(bundle.resources.get(resource, 0) for bundle in self.bundles(actors))
            if (lacking := needed - total(among, resource)) > 1e-6:
                return (
                    f"With {actors} actors the run needs {needed:g} {resource}s and the cluster "
                    f"has {total(among, resource):g}{where}, so {lacking:g} are missing."
                )
        return None


def place(config: Config, nodes: list[Node]) -> Placement:
    """By what the nodes have in all, whoever holds it now."""
    actors, device, gpus = config.actors, config.learner.device, total(nodes, "GPU")
    private = PRIVATE in nodes[0].resources
    for key, setting in (("learner.device", device), ("actors.device", actors.device)):
        if setting == "cuda" and not gpus:
            raise BadInputError(f"{key}=cuda needs a GPU, and Ray has none. Set {key}=cpu.")
    actor_gpu = actors.gpu_fraction if actors.device == "cuda" else 0.0
    learner_gpu = 0.0
    if gpus and device != "cpu":
        # Where actors share the GPUs, the learner leaves them all that it can, to scale into.
        spare = math.floor(gpus - actor_gpu * (actors.first_count + 1))
        learner_gpu = 1.0 if spare >= 1 else _LEAST_LEARNER_GPU
    cpus = 0 if private else actors.threads
    placement = Placement(private, nodes[0], learner_gpu, actor_gpu, cpus, config.shards)
    placement = replace(placement, home=placement.homes(nodes)[0])
    if private:
        if shortfall := placement.shortfall(actors.first_count, nodes):
            raise BadInputError(f"{shortfall} Lower actors.gpu_fraction or actors.count.")
        return placement
    if learner_gpu and not actor_gpu:
        gpu_nodes = tuple(node.id for node in nodes if node.resources.get("GPU"))
        placement = replace(placement, gpu_nodes=gpu_nodes)
    if autoscaler.present():
        return replace(placement, autoscaled=True)
    _require_a_wide_node(placement, nodes)
    return placement


def _require_a_wide_node(placement: Placement, nodes: list[Node]) -> None:
    """More machines like these would not help, if none can hold even one actor."""
    usable = [node for node in nodes if node.resources.get("GPU") or not placement.actor_gpu]
    widest = max(node.resources.get("CPU", 0) for node in usable)
    # A head without CPUs says nothing of the workers to come, unless they need its GPU.
    if widest < placement.actor_cpus and (widest or placement.actor_gpu):
        kind = "GPU node" if placement.actor_gpu else "node"
        raise BadInputError(
            f"The cluster can never fit this run. actors.threads={placement.actor_cpus} needs that "
            f"many CPUs on one {kind}, and the largest has {widest:g}. Lower actors.threads."
        )
