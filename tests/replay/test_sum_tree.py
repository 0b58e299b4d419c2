import math

import numpy as np
import pytest
from scipy.stats import chisquare

from qfleet_replay import sum_tree
from qfleet_replay.sum_tree import SumTree


@pytest.fixture(autouse=True, params=[1, sum_tree.TOP_LEVELS], ids=["deep", "flat"])
def _top_levels(request, monkeypatch):
    monkeypatch.setattr(sum_tree, "TOP_LEVELS", request.param)


def test_a_million_updates_leave_no_drift():
    rng, tree, twin = np.random.default_rng(0), SumTree(1000), [0.0] * 1000
    for _ in range(500):
        indices, weights = rng.integers(1000, size=2000), 10 ** rng.uniform(-8, 6, 2000)
        tree.set(indices, weights)
        for index, weight in zip(indices.tolist(), weights.tolist(), strict=True):
            twin[index] = weight
    assert tree.leaves.tolist() == twin
    assert tree.total == pytest.approx(math.fsum(twin), rel=1e-14)

    # Any residue of the large weights would swamp these.
    small = 1e-8 * rng.uniform(1, 5, 1000)
    tree.set(np.arange(1000), small)
    assert tree.total == pytest.approx(math.fsum(small), rel=1e-14, abs=0)
    counts = np.bincount(tree.find(rng.random(400_000) * tree.total), minlength=1000)
    assert chisquare(counts, small / small.sum() * 400_000).pvalue > 0.01


def test_masses_fall_on_hand_computed_leaves():
    tree = SumTree(5)
    tree.set_run(1, np.array([2.0, 0.0, 3.0]))
    assert tree.find(np.array([0.0, 1.99, 2.0, 4.99])).tolist() == [1, 1, 3, 3]


@pytest.mark.parametrize("capacity", [1, 2, 3, 37])
def test_a_mass_rounded_past_the_total_finds_no_empty_leaf(capacity):
    tree = SumTree(capacity)
    tree.set(np.array([0]), np.array([0.3]))
    assert tree.find(np.array([0.3, 0.31])).tolist() == [0, 0]


def test_a_large_tree_finds_what_one_running_sum_over_all_leaves_finds():
    rng, tree = np.random.default_rng(0), SumTree(20_000)
    tree.set_run(3000, rng.integers(3, size=9000))
    tree.set(rng.integers(15_000, size=500), rng.integers(9, size=500))
    masses = np.arange(0, tree.total, 0.5)
    assert tree.total == tree.leaves.sum()
    assert np.array_equal(tree.find(masses), tree.leaves.cumsum().searchsorted(masses, "right"))
