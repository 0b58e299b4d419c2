"""DQN on hand-computed numbers, and the step and the learner under an objective that is not DQN."""

import numpy as np
import pytest
import torch
from torch import tensor
from torch.testing import assert_close

from acting import packets, set_up, started_actor
from qfleet_core.config import Config
from qfleet_core.errors import DivergedError
from qfleet_core.networks import QNetwork
from qfleet_core.records import Priorities
from qfleet_core.spec import Spec
from qfleet_learner.dqn import DQN
from qfleet_learner.feed import Batch
from qfleet_learner.learner import Learner
from qfleet_learner.objective import Outcome
from qfleet_learner.update import UpdateStep
from storing import Path

SPEC = Spec((1,), "float32", stack=1, actions=2)
LINEAR = {"hidden": [], "dueling": False, "standardise_observations": False, "scale_values": False}
DECOY = 99.0


def linear(config, slopes):
    """Q(x, a) = slopes[a] × x"""
    network = QNetwork(config.network, SPEC)
    with torch.no_grad():
        network.actions[0].weight.copy_(tensor(slopes).view(2, 1))
        network.actions[0].bias.zero_()
    return network


def two_samples(weights=None):
    """Action 0 at x = 1 pays 1 and leads to x = 2. Action 1 at x = 2 pays 3.5 and terminates."""
    now, then = tensor([[1.0, 2], [2, DECOY]]).view(2, 2, 1, 1)
    return Batch(now, tensor([0, 1]), tensor([1, 3.5]), tensor([0.5, 0]), then, weights)


@pytest.mark.parametrize(
    ("options", "error", "losses"),
    [
        ({"double": False}, 7, [6.5, 0.125]),  # 1 + 0.5 × 14 − 1
        ({"double": True}, 3, [2.5, 0.125]),  # online prefers action 1, worth 6 to the target
        ({"double": True, "loss": "squared"}, 3, [4.5, 0.125]),
        ({"double": False, "action_gap": 0.25}, 6.75, [6.25, 0.125]),  # less 0.25 × (2 − 1)
        ({"target_network": False}, 2, [1.5, 0.125]),  # 1 + 0.5 × 4 − 1
    ],
)
def test_dqn_gives_hand_computed_losses_priorities_and_metrics(options, error, losses):
    config = Config(env={"id": "Any-v0"}, network=LINEAR, learner={"loss": "huber"} | options)
    online, target = linear(config, [1.0, 2]), linear(config, [7.0, 3])
    outcome = DQN(config)(online, target, two_samples(), torch.Generator())
    errors = tensor([error, 0.5])
    metrics = {"q_mean": tensor([1.0, 4]), "td_error": errors}
    assert_close(outcome, Outcome(tensor(losses), errors, metrics))


class RewardModel:
    """Regresses Q toward the reward alone, and notes the size of each batch that it is given."""

    def __init__(self, separable=True, constant=7.0):
        self.separable, self.constant, self.sizes = separable, constant, []

    def __call__(self, online, target, batch, noise):
        self.sizes.append(len(batch.actions))
        q = online(batch.observations).gather(1, batch.actions[:, None])[:, 0]
        metrics = {"guess": q, "first": batch.actions == 0, "constant": tensor(self.constant)}
        return Outcome((q - batch.rewards) ** 2, batch.actions + 2.0, metrics)


def test_the_step_descends_the_weighted_mean_of_any_objectives_losses():
    config = Config(env={"id": "Any-v0"}, network=LINEAR)
    step = UpdateStep(config, linear(config, [4.0, 1]), torch.Generator(), RewardModel())
    outcome = step(two_samples(weights=tensor([1, 0.5])), learning_rate=0.25)
    assert outcome.losses.tolist() == [9, 0.5 * 2.25]
    # By the slopes the gradient is (3, −1.5), and by the biases (3, −0.75).
    assert_close(outcome.metrics["gradient_norm"], tensor([3, -1.5, 3, -0.75]).norm())
    assert_close(step.online.actions[0].weight.ravel(), tensor([3.75, 1.25]), atol=1e-3, rtol=0)
    assert not outcome.metrics["guess"].requires_grad


@pytest.mark.parametrize(("separable", "sizes"), [(True, [64, 64]), (False, [128])])
def test_two_threads_divide_a_batch_only_if_the_objective_allows_it(separable, sizes):
    network = {"kind": "cnn", "convolutions": [[2, 3, 1]], "hidden": []}
    config = Config(env={"id": "Any-v0"}, network=network, learner={"batch_size": 128})
    spec, objective = Spec((4, 4), "uint8", stack=1, actions=2), RewardModel(separable)
    step = UpdateStep(config, QNetwork(config.network, spec), torch.Generator(), objective)
    stacks, ones = torch.ones(128, 1, 4, 4, dtype=torch.uint8), torch.ones(128)
    actions, before = (torch.arange(128) < 40).long(), torch.get_num_threads()
    step.use_threads(2)
    outcome = step(Batch(stacks, actions, ones, ones, stacks, None), 0)
    torch.set_num_threads(before)
    assert objective.sizes == sizes
    assert torch.equal(outcome.priorities, actions + 2.0)
    assert torch.equal(outcome.metrics["first"], actions == 0)


def trained(objective):
    """A learner, with the actions that it trained on and the priorities that it gave them."""
    settings = {"replay.warmup_transitions": 0, "replay.prioritised": True, "learner.device": "cpu"}
    config, spec = set_up("CartPole-v1", settings | {"learner.batch_size": 8})
    learner, path, actions, priorities = (
        Learner(config, spec, objective=objective),
        Path(config, spec, 0),
        [],
        [],
    )
    path.feed = learner.feed
    with started_actor(config, spec) as actor:
        for packet in packets(actor, 60):
            path.insert(packet)
            while path.gate.may_draw:
                draw = path.draw()
                actions.extend(draw.parts[0].transitions["action"])
                (sent,) = (each for each in learner.train(draw) if isinstance(each, Priorities))
                priorities.extend(sent.errors)
    return learner, np.array(actions), np.array(priorities)


def test_the_learner_averages_any_metrics_and_sends_on_the_objectives_priorities():
    learner, actions, priorities = trained(RewardModel())
    means, report = learner.metrics(), learner.report()
    assert set(actions) == {0, 1}
    assert np.array_equal(priorities, actions + 2)
    assert set(means) == {"guess", "first", "constant", "loss", "gradient_norm"}
    assert (means["first"], means["constant"]) == pytest.approx((np.mean(actions == 0), 7))
    assert (report.loss, report.q_mean, report.td_error) == (means["loss"], None, None)
    assert learner.metrics() == {}


def test_a_metric_that_is_not_finite_stops_the_learner():
    with pytest.raises(DivergedError):
        trained(RewardModel(constant=torch.nan))
