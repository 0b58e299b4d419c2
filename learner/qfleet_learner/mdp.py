"""A finite Markov decision process, checked and stored sparsely."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import sparse

from qfleet_core.errors import BadInputError
from qfleet_core.spec import Array

_SUM_TOLERANCE = 1e-6  # float32 probabilities must pass
_T_SHAPES = (
    "Give an array of shape (states, actions, states), a sparse matrix of shape "
    "(states × actions, states), or a list of one sparse (states, states) matrix an action."
)


@dataclass(frozen=True)
class MDP:
    """S states and A actions. Actions come first, so that the best is a maximum over rows."""

    continuation: sparse.csr_array
    """[A × S, S] Row a × S + s: the chance of reaching each state without terminating."""
    rewards: Array
    """[A, S] The expected reward."""
    terminates: Array
    """[A, S] Whether the action may end the episode."""

    @property
    def actions(self) -> int:
        return int(self.rewards.shape[0])

    @property
    def states(self) -> int:
        return int(self.rewards.shape[1])

    def expected(self, values: Array) -> Array:
        """The mean of `values` at the next state, with 0 after termination. [S] -> [A, S]"""
        means: Array = (self.continuation @ values).reshape(self.rewards.shape)
        return means

    def backup(self, values: Array, gamma: float) -> Array:
        """Bellman's backup: the reward, and the discounted value of what follows. [S] -> [A, S]"""
        q = self.expected(gamma * values)
        q += self.rewards
        return q

    @classmethod
    def from_table(cls, table: Any, states: range, actions: range) -> Self:
        """From Gymnasium's `P[s][a]`, a list of (probability, next state, reward, terminated)."""
        try:
            lists = [table[state][action] for action in actions for state in states]
            outcomes = np.array([outcome for each in lists for outcome in each], np.float64)
            chances, targets, rewards, ends = outcomes.T
        except (LookupError, TypeError, ValueError) as error:
            raise BadInputError(
                "P[state][action] should list (probability, next state, reward, terminated) for "
                f"every state and action. Reading it gave {type(error).__name__}: {error}"
            ) from None
        if (strays := targets[~np.isin(targets, states)]).size:
            raise BadInputError(
                f"P leads to state {strays[0]:g}, but the states are {states[0]} to {states[-1]}."
            )
        rows = np.repeat(np.arange(len(lists)), [len(each) for each in lists])
        columns = targets.astype(np.int64) - states.start
        shape = (len(actions), len(states))
        return cls._from_outcomes("P", shape, rows, columns, chances, rewards, ends != 0)

    @classmethod
    def from_arrays(cls, transitions: Any, rewards: Any) -> Self:
        """From T(s, a, s′), and R(s), R(s, a) or R(s, a, s′). Either may be sparse.

        A sparse matrix has the row s × actions + a. To end an episode, lead to a state that
        loops on itself and pays nothing.
        """
        given = _numbers(transitions, "T")
        states = given.shape[-1] if given.shape else 0
        stacked = sparse.issparse(given) and given.ndim == 2
        if 0 in given.shape or not (
            (stacked and given.shape[0] % states == 0)
            or (given.ndim == 3 and given.shape[0] == states)
        ):
            raise BadInputError(f"T has shape {given.shape}. {_T_SHAPES}")
        matrix = sparse.coo_array(given.reshape((-1, states)))
        actions = matrix.shape[0] // states
        state, action = np.divmod(matrix.row.astype(np.int64), actions)

        paid = _numbers(rewards, "R")
        if paid.shape in ((states,), (states, actions)):
            paid = paid.toarray() if sparse.issparse(paid) else paid
            each = paid[state] if paid.ndim == 1 else paid[state, action]
        elif paid.shape in (matrix.shape, (states, actions, states)):
            each = sparse.csr_array(paid.reshape(matrix.shape))[matrix.row, matrix.col]
        else:
            raise BadInputError(
                f"R has shape {paid.shape}. With {states} states and {actions} actions it should "
                f"be ({states},), ({states}, {actions}), or shaped like T."
            )
        rows, ends = action * states + state, np.zeros(len(state), bool)
        return cls._from_outcomes("T", (actions, states), rows, matrix.col, matrix.data, each, ends)

    @classmethod
    def _from_outcomes(
        cls,
        name: str,
        shape: tuple[int, int],
        rows: Array,
        columns: Array,
        chances: Array,
        rewards: Array,
        ends: Array,
    ) -> Self:
        def where(row: int) -> str:
            return f"state {row % shape[1]} and action {row // shape[1]}"

        def total(weights: Array) -> Array:
            return np.bincount(rows, weights, shape[0] * shape[1])

        if (bad := np.flatnonzero(~(chances >= 0))).size:
            raise BadInputError(
                f"{name} has the probability {chances[bad[0]]:g} for {where(rows[bad[0]])}. "
                "It should be from 0 to 1."
            )
        sums = total(chances)
        if (bad := np.flatnonzero(abs(sums - 1) > _SUM_TOLERANCE)).size:
            raise BadInputError(
                f"{name} has probabilities that sum to {sums[bad[0]]:.9g} for {where(bad[0])}. "
                "They should sum to 1 over the next states."
            )
        if (bad := np.flatnonzero(~np.isfinite(rewards))).size:
            raise BadInputError(
                f"The reward for {where(rows[bad[0]])} is {rewards[bad[0]]}. It should be finite."
            )
        chances = chances / sums[rows]
        kept = ~ends & (chances > 0)
        # 32-bit indices make the sweeps faster, and are all that SciPy's graph routines take.
        at = (rows[kept].astype(np.int32), columns[kept].astype(np.int32))
        return cls(
            sparse.csr_array((chances[kept], at), shape=(shape[0] * shape[1], shape[1])),
            total(chances * rewards).reshape(shape),
            total(chances * ends).reshape(shape) > 0,
        )


def _numbers(given: Any, name: str) -> Any:
    """A dense or sparse float64 array. One matrix an action becomes one with rows s × A + a."""
    try:
        if isinstance(given, Sequence) and given and all(map(sparse.issparse, given)):
            if any(each.shape != (given[0].shape[0],) * 2 for each in given):
                raise ValueError("its matrices should all have shape (states, states)")
            given = sparse.hstack(given).reshape((-1, given[0].shape[0]))
        if sparse.issparse(given):
            return sparse.coo_array(given, dtype=np.float64)
        return np.asarray(given, np.float64)
    except (TypeError, ValueError) as error:
        raise BadInputError(f"{name} is not an array of numbers: {error}") from None
