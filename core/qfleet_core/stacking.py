"""The frame stacks that a policy acts on."""

import numpy as np

from qfleet_core.spec import Array, Spec


class FrameStacks:
    """The latest frames of several environments, oldest first, with zeros before an episode."""

    def __init__(self, spec: Spec, envs: int) -> None:
        self.stacks: Array = np.zeros((envs, *spec.stack_shape), spec.dtype)

    def push(self, frames: Array, first: Array) -> None:
        """Adds one frame an environment. `first` marks those that begin an episode."""
        if self.stacks.shape[1] > 1:
            for older in range(self.stacks.shape[1] - 1):
                self.stacks[:, older] = self.stacks[:, older + 1]
            self.stacks[first] = 0
        self.stacks[:, -1] = frames
