"""A trained policy, for use outside training."""

import numpy as np
from numpy.typing import ArrayLike

from qfleet_core.errors import BadInputError
from qfleet_core.inference import Inference
from qfleet_core.networks import QNetwork
from qfleet_core.saved_policy import PolicyInfo, SavedPolicy, TableInfo
from qfleet_core.spec import Array
from qfleet_core.stacking import FrameStacks
from qfleet_core.table import QTable


def q_module(info: PolicyInfo) -> QNetwork | QTable:
    """The module that a saved policy's weights belong in. It maps stacks to Q-values."""
    if isinstance(info.network, TableInfo):
        return QTable(info.spec, info.network.bins)
    return QNetwork(info.network, info.spec)


class Policy:
    """Acts greedily on one observation at a time, as the environment returns it.

    A policy trained on stacked frames takes either a whole stack, oldest frame first, or single
    frames. It stacks single frames itself: call `reset` when an episode starts.
    """

    def __init__(self, saved: SavedPolicy) -> None:
        self.info = saved.info
        self.updates = saved.weights.version
        self._spec = saved.info.spec
        self._q = Inference(q_module(saved.info))
        self._q.load(saved.weights)
        self.reset()

    def reset(self) -> None:
        """Forgets the frames of the last episode."""
        self._history = FrameStacks(self._spec, 1)

    def q_values(self, observation: ArrayLike) -> Array:
        """The value of each action. Unlike `act`, it does not remember the observation."""
        return self._q(self._with(observation).stacks)[0]  # type: ignore[no-any-return]

    def act(self, observation: ArrayLike) -> int:
        """The best action, ready for `env.step`."""
        self._history = self._with(observation)
        return int(self._q(self._history.stacks).argmax()) + self._spec.first_action

    def _with(self, observation: ArrayLike) -> FrameStacks:
        spec, array = self._spec, np.asarray(observation)
        if not np.isfinite(array).all():
            raise BadInputError("The observation holds NaN or infinity.")
        if spec.states:
            first, last = spec.first_state, spec.first_state + spec.states - 1
            # A stack is padded with zeros before the episode's start.
            states = array.ravel()[-1:]
            if ((states < first) | (states > last) | (states % 1 != 0)).any():
                raise BadInputError(
                    f"The observation {states[0]} is not a state of {self.info.env.id}, "
                    f"whose states are {first} to {last}."
                )
        history = FrameStacks(spec, 1)
        if array.shape == spec.stack_shape:
            history.stacks[0] = array
        elif array.shape == spec.frame_shape:
            history.stacks[:] = self._history.stacks
            history.push(array, first=np.zeros(1, bool))
        else:
            stacked = f", or a stack of shape {spec.stack_shape}" if spec.stack > 1 else ""
            raise BadInputError(
                f"The observation has shape {array.shape}, but this policy for "
                f"{self.info.env.id} takes shape {spec.frame_shape}{stacked}. "
                "qfleet.make_env(run) gives the environment as it was trained on."
            )
        return history
