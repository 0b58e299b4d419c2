"""A trained policy, for use outside training."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from qfleet_core import encoding
from qfleet_core.agent import Agent
from qfleet_core.encoding import Encoder, MisfitError
from qfleet_core.errors import BadInputError
from qfleet_core.saved_policy import SavedPolicy
from qfleet_core.spec import Array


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
        self._unplayed = Agent(saved.info.network, self._spec, 1)
        self._unplayed.load(saved.weights)
        self.reset()

    def reset(self) -> None:
        """Forgets the frames of the last episode."""
        self._agent = self._unplayed

    def q_values(self, observation: Any, action_mask: ArrayLike | None = None) -> Array:
        """Each action's value, or −∞ if it is forbidden. Unlike `act`, it remembers nothing."""
        return self._step(observation, action_mask)[0]

    def act(self, observation: Any, action_mask: ArrayLike | None = None) -> Any:
        """The best action, ready for `env.step`."""
        q, self._agent = self._step(observation, action_mask)
        return self._spec.action(int(q.argmax()))

    def _step(self, observation: Any, mask: ArrayLike | None) -> tuple[Array, Agent]:
        """The Q-values, and a fork of the agent that has seen the observation."""
        frames = self._frames(observation)
        if mask is None and self._spec.mask_in_observation:
            mask = encoding.mask_in(observation)
        barred = None if mask is None else encoding.barred_by(mask, self._spec)
        if barred is not None and barred.all():
            raise BadInputError("action_mask allows no action.")
        agent = self._agent.fork(frames[None, :-1] if len(frames) > 1 else None)
        return encoding.without(agent.step(frames[-1:], np.zeros(1, bool))[0], barred), agent

    def _frames(self, observation: Any) -> Array:
        """-> [1, *frame], or [stack, *frame] if it is a whole stack"""
        spec, leaf = self._spec, self._spec.leaves[0]
        stacked = (spec.stack, *leaf.shape)
        try:
            is_stack = not leaf.path and encoding.pick(observation, leaf).shape == stacked
            given = np.asarray(observation) if is_stack else [observation]
            frames = np.zeros((len(given), *spec.frame_shape), spec.dtype)
            for row, frame in enumerate(given):
                # A stack is padded with zeros before the episode's start.
                if row == len(given) - 1 or frame.any():
                    self._encoder.write(frames, row, frame)
        except MisfitError as error:
            stacks = f" It takes shape {leaf.shape}, or a stack of shape {stacked}."
            raise BadInputError(
                f"This policy for {self.info.env.id} cannot take the observation: {error}."
                f"{stacks if spec.stack > 1 and not leaf.path else ''} "
                "qfleet.make_env(run) gives the environment as it was trained on."
            ) from None
        if not np.isfinite(encoding.floats(spec, frames)).all():
            raise BadInputError("The observation holds NaN or infinity.")
        return frames
