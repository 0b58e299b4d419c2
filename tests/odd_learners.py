"""Learners with a quirk, in a module that Ray's workers can import."""

import time
from pathlib import Path

import numpy as np
import ray

from qfleet.fleets.on_ray.shells import LearnerShell
from qfleet_core.records import Weights


class SlowLearner(LearnerShell):
    def _train_until(self, deadline):
        time.sleep(0.1)
        return super()._train_until(deadline)


class Dictator(LearnerShell):
    """Publishes weights that force the action in the file `order`, each with an older version."""

    order, version = None, 10**9

    def _publish(self, weights):
        tensors = {
            name: np.full_like(t, name.endswith("scale")) for name, t in weights.tensors().items()
        }
        tensors["actions.1.bias"][int(Path(self.order).read_text())] = 1
        self.version -= 1
        super()._publish(Weights.from_tensors(self.version, tensors))


def disown_the_gpu():
    """A hook for Ray's workers, on a node whose GPU is only declared."""
    ray.get_gpu_ids = list
