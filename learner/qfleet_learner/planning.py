"""Exact planning: value iteration and policy iteration (Puterman, Markov Decision Processes)."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import linalg
from threadpoolctl import threadpool_limits

from qfleet_core.errors import BadInputError, TrainingError
from qfleet_core.spec import Array
from qfleet_learner import undiscounted
from qfleet_learner.mdp import MDP

_ERROR = 1e-10
"""Value iteration stops once it is this near the optimum, or as near as float64 allows."""
_ROUNDING = 16 * float(np.finfo(np.float64).eps)
_TIE = 1e-11
_MAX_SWEEPS = 200_000
_MAX_LOOKAHEAD_SWEEPS = 128
_KRYLOV_ITERATIONS = 200
_ALWAYS_FACTORISE_STATES = 1_000


@dataclass(frozen=True)
class Solution:
    values: Array
    """[S] The value of each state."""
    policy: Array
    """[S] A best action in each state."""
    q: Array
    """[S, A] The value of each action."""
    iterations: int
    """Sweeps of value iteration, policies evaluated by policy iteration, or table updates."""


Planner = Callable[[MDP, float], tuple[Array, int]]
"""Gives the optimal values, and the iterations that it took."""


def value_iteration(transitions: Any, rewards: Any, gamma: float = 0.99) -> Solution:
    """Solves T(s, a, s′) with R(s), R(s, a) or R(s, a, s′), dense or sparse, by Bellman sweeps."""
    return plan(MDP.from_arrays(transitions, rewards), gamma, iterate_values)


def policy_iteration(transitions: Any, rewards: Any, gamma: float = 0.99) -> Solution:
    """Like `value_iteration`, by evaluating a policy exactly and improving it in turn."""
    return plan(MDP.from_arrays(transitions, rewards), gamma, iterate_policies)


def check_gamma(gamma: float) -> None:
    if isinstance(gamma, bool) or not isinstance(gamma, Real) or not 0 <= gamma <= 1:
        raise BadInputError(f"gamma={gamma} should be a number from 0 to 1.")


def plan(mdp: MDP, gamma: float, planner: Planner) -> Solution:
    check_gamma(gamma)
    if abs(mdp.rewards).max() > 1e100:
        raise BadInputError("The rewards reach beyond 1e100. Scale them down.")
    if gamma < 1:
        values, iterations = planner(mdp, gamma)
        q = mdp.backup(values, gamma)
        best = q.max(0)
        policy = (q >= best - _TIE * abs(best)).argmax(0)
    else:
        idle = undiscounted.idle_actions(mdp)
        stoppable = undiscounted.with_stopping(mdp, idle)
        values, iterations = planner(stoppable, gamma)
        q = stoppable.backup(values, gamma)
        best = q.max(0)
        # Undiscounted, walking into a wall for ever can tie with walking to the goal.
        policy = undiscounted.ending_policy(stoppable, q >= best - _TIE * abs(q).max())
        policy = np.where(policy < mdp.actions, policy, idle.argmax(0))
    return Solution(best, policy, q[: mdp.actions].T.copy(), iterations)


def iterate_values(mdp: MDP, gamma: float) -> tuple[Array, int]:
    """Repeats V ← max over a of (R + γ T V).

    The optimum lies between V + γ / (1 − γ) × the least change and the same of the greatest
    (MacQueen's bounds), which close long before the changes themselves vanish.
    """
    values = np.zeros(mdp.states)
    if gamma == 1:
        # Bellman's equation now has many solutions. Rising from below finds the right one.
        values = _PolicyValues(mdp, gamma)(_first_policy(mdp, gamma))
    horizon = gamma / (1 - gamma) if gamma < 1 else math.inf
    episodic = mdp.terminates.any()
    for sweep in range(1, _MAX_SWEEPS + 1):
        previous, values = values, mdp.backup(values, gamma).max(0)
        change = values - previous
        low, high = change.min(), change.max()
        if episodic:  # the end of the episode is one more state, whose value never changes
            low, high = min(low, 0), max(high, 0)
        if high - low <= _ROUNDING * abs(values).max() or (high - low) * horizon <= _ERROR:
            return (values if episodic else values + horizon * (low + high) / 2), sweep
    raise TrainingError(
        f"Value iteration has not converged after {_MAX_SWEEPS:,} sweeps at gamma={gamma}. "
        "Use policy iteration, or a lower gamma."
    )


def iterate_policies(mdp: MDP, gamma: float) -> tuple[Array, int]:
    """Evaluates a policy exactly and improves it, until no action is better than the policy's.

    One-step improvement carries news of a distant reward one state an evaluation. So each
    improvement looks twice as far ahead as the last (Efroni et al., Beyond the One-Step Greedy
    Approach): sweeps are far cheaper than evaluations.
    """
    evaluate, states = _PolicyValues(mdp, gamma), np.arange(mdp.states)

    def improved(policy: Array, q: Array) -> Array:
        best = q.max(0)
        better = best - q[policy, states] > 8 * _ROUNDING * abs(best).max()
        policy = policy.copy()
        policy[better] = q[:, better].argmax(0)
        return policy

    policy, evaluations, seen = _first_policy(mdp, gamma), 0, set()
    while True:
        values = evaluate(policy)
        evaluations += 1
        seen.add(hash(policy.tobytes()))
        q = mdp.backup(values, gamma)
        for _ in range(min(2 ** (evaluations - 1), _MAX_LOOKAHEAD_SWEEPS)):
            policy = improved(policy, q)
            q = mdp.backup(q.max(0), gamma)
        # Each policy is better than the last, so only the best, or rounding, brings one back.
        if hash(policy.tobytes()) in seen:
            return values, evaluations


def _first_policy(mdp: MDP, gamma: float) -> Array:
    if gamma == 1:
        return undiscounted.ending_policy(mdp, np.ones_like(mdp.terminates))
    greedy: Array = mdp.rewards.argmax(0)
    return greedy


class _PolicyValues:
    """Solves V = R + γ T V for one policy after another.

    Where every state is a few steps from every other, LU factors fill in but BiCGSTAB needs few
    iterations. On grids and chains it is the other way round. So a large problem iterates until
    that first fails to converge, and factorises from then on.
    """

    def __init__(self, mdp: MDP, gamma: float) -> None:
        self._mdp, self._gamma = mdp, gamma
        self._factorise = mdp.states <= _ALWAYS_FACTORISE_STATES
        self._values: Array = np.zeros(mdp.states)

    def __call__(self, policy: Array) -> Array:
        mdp = self._mdp
        rows = policy * mdp.states + np.arange(mdp.states)
        system = sparse.eye_array(mdp.states, format="csr") - self._gamma * mdp.continuation[rows]
        rewards = mdp.rewards.ravel()[rows]
        # BLAS threads gain nothing on such short calls, and on a busy machine they cost much.
        with threadpool_limits(1, "blas"):
            self._factorise = self._factorise or not self._iterate(system, rewards)
            if self._factorise:
                self._values = linalg.spsolve(system.tocsc(), rewards)
        return self._values

    def _iterate(self, system: sparse.csr_array, rewards: Array) -> bool:
        """Refines the last values until the residual is rounding. False if it stops shrinking."""
        limit = math.inf
        while True:
            residual = rewards - system @ self._values
            size = abs(residual).max()
            if size <= _ROUNDING * max(abs(self._values).max(), abs(rewards).max()):
                return True
            if not size < limit:
                return False
            limit = size / 100
            # From zero, a residual that is nonzero in only a few states breaks BiCGSTAB down.
            start = np.random.default_rng(0).random(len(rewards))
            with np.errstate(all="ignore"):
                step, _ = linalg.bicgstab(
                    system, residual / size, start, rtol=1e-8, maxiter=_KRYLOV_ITERATIONS
                )
                self._values = self._values + size * step
