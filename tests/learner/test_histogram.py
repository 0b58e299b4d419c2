"""The histogram head holds values exactly, and learns the exact ones of a small world."""

import pytest
import torch
from torch.testing import assert_close

from qfleet_core.config import Config
from qfleet_core.histogram import Histogram
from qfleet_core.spec import Spec
from qfleet_core.weights import set_weights
from qfleet_learner.feed import Batch
from qfleet_learner.learner import Learner

SPEC = Spec((1,), "float32", stack=1, actions=2)


@pytest.mark.parametrize("bins", [21, 64, 65, 1024])
def test_a_value_comes_back_from_its_bell_without_bias(bins):
    histogram, values = Histogram(bins), torch.tensor([0, 0.01, -0.3, 1, 7.5, -42, 100])
    assert_close(histogram.mean(histogram.around(values).log()), values, atol=1e-4, rtol=1e-3)


def test_a_value_beyond_the_limit_is_held_at_it():
    histogram = Histogram(65)
    found = histogram.mean(histogram.around(torch.tensor([1e30, -101])).log())
    assert_close(found, torch.tensor([100.0, -100]), atol=0.1, rtol=0)


def learner_for(**options):
    network = {"hidden": [16], "bins": 65, "dueling": True}
    options |= {"device": "cpu", "target_period_updates": 1, "target_mix": 0.2}
    return Learner(Config(env={"id": "Any-v0"}, network=network, learner=options), SPEC)


def both_actions():
    """One state, where the actions pay 2 and −1, at γ = 0.5. So Q* is (4, 1)."""
    state, discounts = torch.ones(2, 1, 1), torch.full((2,), 0.5)
    return Batch(state, torch.arange(2), torch.tensor([2.0, -1]), discounts, state, None)


@pytest.mark.parametrize(("gap", "exact"), [(0, [4.0, 1]), (0.5, [4.0, -2])])
def test_the_best_value_is_exact_and_the_gap_grows_by_one_over_one_minus_alpha(gap, exact):
    step, batch = learner_for(action_gap=gap, optimiser="muon").step, both_actions()
    assert step.online(batch.observations).abs().max() < 0.5
    for number in range(400):
        step(batch, 0.03 * 0.99**number)
    assert_close(step.online(batch.observations)[0], torch.tensor(exact), atol=0.1, rtol=0)


def test_a_target_beyond_the_limit_is_counted_and_its_priority_is_what_can_be_learned():
    batch = both_actions()._replace(rewards=torch.tensor([1000.0, 1]))
    outcome = learner_for().step(batch, 0)
    assert outcome.metrics["targets_beyond_bins"].tolist() == [1, 0]
    assert_close(outcome.priorities, torch.tensor([100.0, 1]), atol=0.5, rtol=0)


@pytest.mark.parametrize(("publish_target", "share"), [(False, 1), (True, 0.2)])
def test_actors_get_the_online_weights_or_their_average(publish_target, share):
    learner, acting = learner_for(publish_target=publish_target), learner_for().step.online
    before = learner.step.online.actions[0].weight.detach().clone()
    learner.step(both_actions(), 0.1)
    set_weights(acting, learner.weights())
    moved = learner.step.online.actions[0].weight - before
    assert moved.any()
    assert_close(acting.actions[0].weight - before, share * moved)
