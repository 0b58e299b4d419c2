"""Cutting the environments' streams into compressed chunks and n-step transitions."""

import numpy as np

from qfleet_actors.returns import n_step_returns
from qfleet_actors.rollout import Step
from qfleet_core import chunks
from qfleet_core.config import Config
from qfleet_core.encoding import forbidden, without
from qfleet_core.errors import DivergedError, TrainingError
from qfleet_core.records import Packet
from qfleet_core.spec import Array, Spec

_ROW = np.dtype(
    [
        ("action", np.int32),
        ("reward", np.float64),
        ("real", bool),
        ("terminal", bool),
        ("last", bool),
        ("cut", bool),
        ("depth", np.uint8),
        ("version", np.int64),
    ],
    align=True,
)


class PacketBuilder:
    """Holds `chunk_steps` rows, and `n_step` more that complete their returns.

    A row is one step of every environment and adds one frame to each, whether it was a real step or
    a reset. So all chunks have one shape, and all environments are cut at once.
    """

    def __init__(self, config: Config, spec: Spec, envs: int, sender: int) -> None:
        self._length, self._n = config.chunk_steps, config.learner.n_step
        self._gamma, self._stack = config.learner.gamma, spec.stack
        self._spec, self._sender, self._sequence = spec, sender, 0
        self._frames = np.zeros((envs, config.chunk_frames, *spec.frame_shape), spec.dtype)
        self._rows = np.zeros((self._length + self._n, envs), _ROW)
        self._q = np.zeros((*self._rows.shape, spec.actions), np.float32)
        self._depth = np.ones(envs, np.uint8)
        self._cuts, self._rewards = config.learner.cut_at_new_rewards, np.zeros(envs)
        self._filled = 0

    def begin_row(self, frames: Array, q: Array, actions: Array, weights_version: int) -> None:
        """Records what each environment showed, and what was chosen."""
        self._frames[:, self._filled + self._stack - 1] = frames
        self._q[self._filled] = q
        row = self._rows[self._filled]
        row["action"], row["depth"], row["version"] = actions, self._depth, weights_version

    def end_row(self, step: Step) -> Packet | None:
        """Records what followed. Gives a packet whenever the chunks are complete."""
        row = self._rows[self._filled]
        row["real"], row["reward"], row["terminal"], row["last"] = step
        if self._cuts:
            row["cut"] = (step.rewards != 0) & (step.rewards != self._rewards)
            self._rewards = step.rewards
        self._depth = np.minimum(self._depth * step.real + 1, self._stack)
        self._filled += 1
        if self._filled < len(self._rows):
            return None
        packet = self._cut() if self._rows["real"][: self._length].any() else None
        self._frames[:, : -self._length] = self._frames[:, self._length :]
        self._rows[: self._n] = self._rows[self._length :]
        self._q[: self._n] = self._q[self._length :]
        self._filled = self._n
        return packet

    def _cut(self) -> Packet:
        rows, ahead = self._rows, self._rows[:-1]
        if not np.isfinite(self._q).all():
            raise DivergedError("an actor's Q-values are not finite")
        returns, discounts, steps = n_step_returns(
            ahead["reward"], ahead["terminal"], ahead["last"] | ahead["cut"], self._gamma, self._n
        )
        env, row = np.nonzero(rows["real"][: self._length].T)
        used, chunk = np.unique(env, return_inverse=True)
        at = (row, env)
        transitions = np.empty(len(row), chunks.TRANSITION)
        transitions["chunk"], transitions["row"] = chunk, row
        transitions["action"], transitions["depth"] = rows["action"][at], rows["depth"][at]
        transitions["discount"], transitions["steps"] = discounts[at], steps[at]
        with np.errstate(over="ignore"):
            transitions["reward"] = returns[at]
        if not np.isfinite(transitions["reward"]).all():
            raise TrainingError("The environment's rewards sum beyond float32. Scale them down.")

        later, barred = row + steps[at], forbidden(self._spec, self._frames)
        barred = None if barred is None else barred[env, later + self._stack - 1]
        next_values = without(self._q[later, env], barred).max(1)
        errors = returns[at] + discounts[at] * next_values - self._q[row, env, rows["action"][at]]
        self._sequence += 1
        return Packet(
            sender=self._sender,
            sequence=self._sequence,
            weights_version=int(rows["version"][0, 0]),
            chunks=[chunks.compress(self._frames[index]) for index in used],
            transitions=transitions,
            priorities=np.abs(errors),
        )
