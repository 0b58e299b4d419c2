"""Targets and losses on hand-computed numbers. A wrong choice would land on a decoy."""

from math import log

import numpy as np
import pytest
import torch
from torch import tensor
from torch.testing import assert_close

from qfleet_learner import losses, targets

DECOY = 99.0


def test_pick_takes_each_samples_own_action_in_every_quantile():
    returns = tensor([[[1, DECOY], [2, DECOY]], [[DECOY, 3], [DECOY, 4]]])
    assert targets.pick(returns, tensor([0, 1])).tolist() == [[1, 2], [3, 4]]


def test_double_q_values_the_online_choice_and_not_the_targets_maximum():
    target = tensor([[[DECOY, 2, -DECOY]], [[3, DECOY, 5]]])
    online = tensor([[0.0, 7, 1], [8, 0, 1]])
    assert targets.greedy_value(target, online).tolist() == [[2], [3]]


def test_a_zero_discount_stops_bootstrapping():
    backup = targets.bootstrap(tensor([1.0, 2]), tensor([0.5, 0]), tensor([[4, 6], [DECOY, DECOY]]))
    assert backup.tolist() == [[3, 4], [2, 2]]


def test_the_soft_value_adds_the_policys_entropy():
    chooser = tensor([[0, 0.5 * log(3)]])  # π = (1/4, 3/4) at τ = 0.5
    entropy = 0.25 * log(4) + 0.75 * log(4 / 3)
    value = targets.soft_value(tensor([[[4.0, 8], [0, -4]]]), chooser, 0.5)
    assert_close(value, tensor([[7, -3]]) + 0.5 * entropy)


def test_a_cold_soft_value_is_the_maximum_and_does_not_overflow():
    q = tensor([[1000.0, -1000, 999]])
    assert targets.soft_value(q.unsqueeze(1), q, 1e-3).tolist() == [[1000]]


def test_the_munchausen_bonus_is_clipped_before_it_is_scaled():
    q = tensor([[0, 0.5 * log(3)], [0, 0.5 * log(3)], [0, DECOY]])
    bonus = targets.munchausen_bonus(q, tensor([0, 1, 0]), temperature=0.5, scale=0.9)
    assert_close(bonus, tensor([0.45 * log(1 / 4), 0.45 * log(3 / 4), -0.9]))


@pytest.mark.parametrize(("penalty", "far"), [("huber", 2.5), ("squared", 4.5)])
def test_the_two_penalties_agree_near_zero_and_part_beyond_one(penalty, far):
    each = losses.td_loss(tensor([1.5, 4, -2]), torch.ones(3), penalty)
    assert each.tolist() == [0.125, far, far]


@pytest.mark.parametrize(("penalty", "far"), [("huber", 2.5), ("squared", 4.5)])
def test_the_quantile_loss_weighs_each_side_by_its_fraction(penalty, far):
    loss = losses.quantile_loss(
        tensor([[0.0, 2]]), tensor([[0.1, 0.7]]), tensor([[3.0, -0.5, 2]]), penalty
    )
    two, two_and_a_half = (1.5, 2) if penalty == "huber" else (2, 3.125)
    first = (0.1 * far + 0.9 * 0.125 + 0.1 * two) / 3
    second = (0.7 * 0.5 + 0.3 * two_and_a_half + 0) / 3
    assert_close(loss, tensor([first + second]))


def test_importance_weights_peak_at_one_in_each_batch():
    probabilities = np.array([[0.01, 0.04, 0.16], [0.09, 0.81, 0.09]])
    weights = losses.importance_weights(probabilities, 0.5)
    np.testing.assert_allclose(weights, [[1, 1 / 2, 1 / 4], [1, 1 / 3, 1]])
    assert (losses.importance_weights(probabilities, 0) == 1).all()
