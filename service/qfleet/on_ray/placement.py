"""What each role asks of Ray's scheduler."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from qfleet.on_ray import autoscaler
from qfleet.on_ray.autoscaler import Bundle
from qfleet.on_ray.session import PRIVATE
from qfleet.status import Role
from qfleet_core.config import Config
from qfleet_core.errors import BadInputError

HOME = "qfleet_home"
"""A resource that marks the node for the learner and the replay, where no GPU decides it."""

_LEAST_LEARNER_GPU = 0.25


class Node(NamedTuple):
    id: str
    resources: dict[str, float]


def live_nodes() -> list[Node]:
    """The cluster's nodes, starting with this process's own."""
    own = ray.get_runtime_context().get_node_id()
    nodes = [Node(node["NodeID"], node["Resources"]) for node in ray.nodes() if node["Alive"]]
    return sorted(nodes, key=lambda node: node.id != own)


def total(nodes: list[Node], resource: str) -> float:
    return sum(node.resources.get(resource, 0.0) for node in nodes)


@dataclass(frozen=True)
class Placement:
    """Only actors reserve cores, so they can never crowd out a role that is being restored."""

    private: bool
    """The Ray is qfleet's own, on one machine. Nothing reserves cores, so any actor count fits."""
    home: Node
    """Where the learner, the replay and the evaluator go, for as long as that node lives."""
    learner_gpu: float
    actor_gpu: float
    actor_cpus: int
    gpu_nodes: tuple[str, ...] = ()
    """Nodes that actors without a GPU keep off, so that their cores feed the GPU."""
    overflow: bool = True
    """Actors for which no other node has room go there after all, and do not wait for one."""
    autoscaled: bool = False

    @property
    def _elsewhere(self) -> dict[str, str]:
        return {"ray.io/node-id": f"!in({','.join(self.gpu_nodes)})"} if self.gpu_nodes else {}

    def options(self, role: Role) -> dict[str, Any]:
        """The role's options for `ray.remote`."""
        if role == "actor":
            # Spreading would keep every rented machine in use after a scale-down.
            where: dict[str, Any] = {} if self.autoscaled else {"scheduling_strategy": "SPREAD"}
            if self.gpu_nodes:
                where["label_selector"] = self._elsewhere
                where["fallback_strategy"] = [{"label_selector": {}}] if self.overflow else None
            return {"num_cpus": self.actor_cpus, "num_gpus": self.actor_gpu, **where}
        gpus = {"learner": self.learner_gpu, "evaluator": self.actor_gpu, "replay": 0}[role]
        # A role that needs a GPU goes wherever one is free, if the home node's are taken.
        home = NodeAffinitySchedulingStrategy(
            self.home.id, soft=True, _spill_on_unavailable=gpus > 0
        )
        # Calls that wait at the gate must never fill the replay's call slots.
        slots = {"max_concurrency": 100_000} if role == "replay" else {}
        # Ray puts a process that reserves nothing on a random node, whatever its soft affinity.
        return {"num_cpus": 0, "num_gpus": gpus, "memory": 1, "scheduling_strategy": home, **slots}

    def bundles(self, actors: int) -> list[Bundle]:
        """All that the run reserves."""
        anywhere: dict[str, str] = {}
        selector = anywhere if self.overflow else self._elsewhere
        shapes = [(0, self.learner_gpu, anywhere), (0, self.actor_gpu, anywhere)]
        shapes += [(self.actor_cpus, self.actor_gpu, selector)] * actors
        return [
            Bundle({name: n for name, n in (("CPU", cpus), ("GPU", gpus)) if n}, labels)
            for cpus, gpus, labels in shapes
            if cpus or gpus
        ]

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
    needs = ("GPU", HOME) if learner_gpu else (HOME, "CPU")
    home = max(nodes, key=lambda node: [bool(node.resources.get(name)) for name in needs])
    placement = Placement(private, home, learner_gpu, actor_gpu, 0 if private else actors.threads)
    if private:
        if shortfall := placement.shortfall(actors.first_count, nodes):
            raise BadInputError(f"{shortfall} Lower actors.gpu_fraction or actors.count.")
        return placement
    if learner_gpu and not actor_gpu:
        gpu_nodes = tuple(node.id for node in nodes if node.resources.get("GPU"))
        placement = replace(placement, gpu_nodes=gpu_nodes)
    if autoscaler.present():
        return _within_limits(replace(placement, autoscaled=True), actors.first_count, nodes)
    _require_a_wide_node(placement, nodes)
    return placement


def _within_limits(placement: Placement, actors: int, nodes: list[Node]) -> Placement:
    """Actors wait for CPU machines if the autoscaler may start enough of them."""
    choices = [replace(placement, overflow=False)] if placement.gpu_nodes else []
    for choice in [*choices, placement]:
        shortfall = choice.shortfall(actors, nodes)
        if not shortfall or not autoscaler.would_refuse(choice.bundles(actors)):
            return choice
    raise BadInputError(
        f"The cluster can never fit this run. {shortfall} The autoscaler may not add that many. "
        "Lower actors.count or actors.threads, or raise the cluster's most workers."
    )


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
