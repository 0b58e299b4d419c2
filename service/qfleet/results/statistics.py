"""Averages of noisy scores, and how far to trust them. Every interval is at 95%."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.special import stdtrit

from qfleet_core.spec import Array

Interval = tuple[float, float]

_RESAMPLES = 2000


def mean_interval(scores: Sequence[float]) -> Interval | None:
    """Student's t interval for the mean. One score gives none."""
    count = len(scores)
    if count < 2:
        return None
    reach = stdtrit(count - 1, 0.975) * np.std(scores, ddof=1) / np.sqrt(count)
    return float(np.mean(scores) - reach), float(np.mean(scores) + reach)


def mean(scores: Array) -> Array:
    """[runs, ...] to [...]."""
    return np.asarray(scores.mean(axis=0))


def interquartile_mean(scores: Array) -> Array:
    """[runs, ...] to [...]: the mean without the lowest and highest quarters, rounded down."""
    cut = len(scores) // 4
    return mean(np.sort(scores, axis=0)[cut : len(scores) - cut])


def bootstrap_interval(games: Sequence[Array], average: Callable[[Array], Array]) -> Array | None:
    """One [runs, ...] for each game, to the low and high ends [2, ...] of their pooled average.

    Runs are resampled within each game: the stratified percentile bootstrap of Agarwal et al.
    2021, "Deep Reinforcement Learning at the Edge of the Statistical Precipice". With one run a
    game there is nothing to resample, and no interval.
    """
    if all(len(runs) < 2 for runs in games):
        return None
    rng = np.random.default_rng(0)
    draws = [runs[rng.integers(len(runs), size=(len(runs), _RESAMPLES))] for runs in games]
    return np.asarray(np.percentile(average(np.concatenate(draws)), [2.5, 97.5], axis=0))
