"""What each role asks of Ray's scheduler."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from qfleet.on_ray.session import PRIVATE
from qfleet.status import Role
from qfleet_core.config import Config
from qfleet_core.errors import BadInputError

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

    def options(self, role: Role) -> dict[str, Any]:
        """The role's options for `ray.remote`."""
        if role == "actor":
            spread = {"scheduling_strategy": "SPREAD"}
            return {"num_cpus": self.actor_cpus, "num_gpus": self.actor_gpu, **spread}
        gpus = {"learner": self.learner_gpu, "evaluator": self.actor_gpu, "replay": 0}[role]
        # A role that needs a GPU goes wherever one is free, if the home node's are taken.
        home = NodeAffinitySchedulingStrategy(
            self.home.id, soft=True, _spill_on_unavailable=gpus > 0
        )
        # Calls that wait at the gate must never fill the replay's call slots.
        slots = {"max_concurrency": 100_000} if role == "replay" else {}
        return {"num_cpus": 0, "num_gpus": gpus, "scheduling_strategy": home, **slots}

    def bundles(self, actors: int) -> list[dict[str, float]]:
        """All that the run reserves."""
        shapes = [(0, self.learner_gpu), (0, self.actor_gpu)]
        shapes += [(self.actor_cpus, self.actor_gpu)] * actors
        pairs = (zip(("CPU", "GPU"), shape, strict=True) for shape in shapes if any(shape))
        return [{name: amount for name, amount in pair if amount} for pair in pairs]

    def shortfall(self, actors: int, nodes: list[Node]) -> str | None:
        """What the cluster's totals lack for this many actors, in words."""
        for resource in ("CPU", "GPU"):
            needed = sum(bundle.get(resource, 0) for bundle in self.bundles(actors))
            if (lacking := needed - total(nodes, resource)) > 1e-6:
                return (
                    f"With {actors} actors the run needs {needed:g} {resource}s and the cluster "
                    f"has {total(nodes, resource):g}, so {lacking:g} are missing."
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
    needs = "GPU" if learner_gpu else "CPU"
    home = next((node for node in nodes if node.resources.get(needs)), nodes[0])
    placement = Placement(private, home, learner_gpu, actor_gpu, 0 if private else actors.threads)
    if private and (shortfall := placement.shortfall(actors.first_count, nodes)):
        raise BadInputError(f"{shortfall} Lower actors.gpu_fraction or actors.count.")
    return placement
