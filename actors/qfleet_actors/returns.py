"""n-step returns."""

import numpy as np

from qfleet_core.spec import Array


def n_step_returns(
    rewards: Array, terminal: Array, last: Array, gamma: float, n: int
) -> tuple[Array, Array, Array]:
    """The return, discount and length of the window that starts at each step.

    Inputs are [T + n - 1, E] and outputs [T, E]. A window closes early at a `terminal` step, after
    which nothing is bootstrapped, or at an episode's `last` step, which may be a mere time limit.
    """
    length = len(rewards) - n + 1
    returns = np.zeros((length, *rewards.shape[1:]))
    steps = np.zeros(returns.shape, np.int64)
    ended = np.zeros(returns.shape, bool)
    open_ = np.ones(returns.shape, bool)
    for k in range(n):
        window = slice(k, k + length)
        returns += open_ * rewards[window] * gamma**k
        steps += open_
        ended |= open_ & terminal[window]
        open_ &= ~(terminal[window] | last[window])
    return returns, np.where(ended, 0.0, gamma**steps), steps
