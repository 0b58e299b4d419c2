"""A trained policy, for use outside training."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from qfleet_core import encoding
from qfleet_core.encoding import Encoder, MisfitError
from qfleet_core.errors import BadInputError
from qfleet_core.inference import Inference
from qfleet_core.networks import Network, build_network
from qfleet_core.saved_policy import PolicyInfo, SavedPolicy, TableInfo
from qfleet_core.spec import Array
from qfleet_core.stacking import FrameStacks
from qfleet_core.table import QTable


def q_module(info: PolicyInfo) -> Network | QTable:
    """The module that a saved policy's weights belong in. It maps stacks to Q-values."""
    if isinstance(info.network, TableInfo):
        return QTable(info.spec, info.network.bins)
    return build_network(info.network, info.spec)


class Policy:
    """Acts greedily on one observation at a time, as the environment returns it.

    A policy trained on stacked frames stacks them itself: call `reset` when an episode starts.
    For a lone Box or Discrete it also takes a whole stack, oldest frame first.
    `action_mask` has a 1 for each action that may be chosen, as in `info["action_mask"]`. A mask
    that comes inside the observation is obeyed without being passed again.
    """

    def __init__(self, saved: SavedPolicy) -> None:
        self.info = saved.info
        self.updates = saved.weights.version
        self._spec = saved.info.spec
        self._encoder = Encoder(self._spec)
        self._q = Inference(q_module(saved.info))
        self._q.load(saved.weights)
        self.reset()

    def reset(self) -> None:
        """Forgets the frames of the last episode."""
        self._history = FrameStacks(self._spec, 1)

    def q_values(self, observation: Any, action_mask: ArrayLike | None = None) -> Array:
        """Each action's value, or −∞ if it is forbidden. Unlike `act`, it remembers nothing."""
        return self._values(self._with(observation), observation, action_mask)

    def act(self, observation: Any, action_mask: ArrayLike | None = None) -> Any:
        """The best action, ready for `env.step`."""
        history = self._with(observation)
        q = self._values(history, observation, action_mask)
        self._history = history
        return self._spec.action(int(q.argmax()))

    def _values(self, history: FrameStacks, observation: Any, mask: ArrayLike | None) -> Array:
        if mask is None and self._spec.mask_in_observation:
            mask = encoding.mask_in(observation)
        barred = None if mask is None else encoding.barred_by(mask, self._spec)
        if barred is not None and barred.all():
            raise BadInputError("action_mask allows no action.")
        return encoding.without(self._q(history.stacks)[0], barred)

    def _with(self, observation: Any) -> FrameStacks:
        spec = self._spec
        history = FrameStacks(spec, 1)
        try:
            if self._is_stack(observation):
                for age, frame in enumerate(np.asarray(observation)):
                    # A stack is padded with zeros before the episode's start.
                    if age == spec.stack - 1 or frame.any():
                        self._encoder.write(history.stacks[0], age, frame)
            else:
                frames = np.zeros((1, *spec.frame_shape), spec.dtype)
                self._encoder.write(frames, 0, observation)
                history.stacks[:] = self._history.stacks
                history.push(frames, first=np.zeros(1, bool))
        except MisfitError as error:
            leaf = spec.leaves[0]
            stacked = (spec.stack, *leaf.shape)
            stacks = f" It takes shape {leaf.shape}, or a stack of shape {stacked}."
            raise BadInputError(
                f"This policy for {self.info.env.id} cannot take the observation: {error}."
                f"{stacks if spec.stack > 1 and not leaf.path else ''} "
                "qfleet.make_env(run) gives the environment as it was trained on."
            ) from None
        if not np.isfinite(encoding.floats(spec, history.stacks)).all():
            raise BadInputError("The observation holds NaN or infinity.")
        return history

    def _is_stack(self, observation: Any) -> bool:
        leaf = self._spec.leaves[0]
        stacked = (self._spec.stack, *leaf.shape)
        return not leaf.path and encoding.pick(observation, leaf).shape == stacked
