"""What each role asks of Ray's scheduler."""

import math
from dataclasses import dataclass

from qfleet_core.config import Config
from qfleet_core.errors import BadInputError

Resources = dict[str, float]

_LEAST_LEARNER_GPU = 0.25


@dataclass(frozen=True)
class Placement:
    """Options for `ray.remote`."""

    learner: Resources
    actor: Resources
    evaluator: Resources


def place(config: Config, cluster: Resources, private: bool) -> Placement:
    """Shares out a cluster's totals. A private Ray reserves no cores, so any actor count fits."""
    actors, gpus = config.actors, cluster.get("GPU", 0.0)
    actor_gpu = actors.gpu_fraction if actors.device == "cuda" else 0.0
    acting_gpus = actor_gpu * (actors.count + 1)
    learner_gpu = 0.0
    if config.learner.device == "cuda" or (config.learner.device == "auto" and gpus):
        # A whole GPU if one is left over, and otherwise what the actors leave of a shared one.
        learner_gpu = min(
            1.0, max(_LEAST_LEARNER_GPU, math.floor((gpus - acting_gpus) * 100) / 100)
        )
    if learner_gpu + acting_gpus > gpus:
        fix = (
            f"Lower actors.gpu_fraction={actors.gpu_fraction:g} or actors.count={actors.count}"
            if gpus
            else "Set learner.device=cpu and actors.device=cpu"
        )
        raise BadInputError(
            f"The run needs {learner_gpu + acting_gpus:g} GPUs, and Ray has {gpus:g}. {fix}."
        )
    cpu = 0 if private else 1
    needed = cpu * (1 + actors.count * actors.threads)
    if needed > cluster.get("CPU", 0.0):
        raise BadInputError(
            f"actors.count={actors.count} and the learner need {needed} CPUs, and the cluster has "
            f"{cluster.get('CPU', 0):g}. Lower actors.count or add nodes."
        )
    return Placement(
        learner={"num_cpus": cpu, "num_gpus": learner_gpu},
        actor={"num_cpus": cpu * actors.threads, "num_gpus": actor_gpu},
        evaluator={"num_cpus": 0, "num_gpus": actor_gpu},
    )
