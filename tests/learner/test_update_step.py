"""The flat, fused update step against plain torch."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from qfleet_core.config import Config
from qfleet_core.config_sections import LearnerConfig
from qfleet_core.networks import QNetwork
from qfleet_core.spec import Spec
from qfleet_core.weights import get_weights, set_weights
from qfleet_learner.dqn import DQN
from qfleet_learner.feed import Batch
from qfleet_learner.optimiser import FlatOptimiser, flatten
from qfleet_learner.update import UpdateStep

SPEC = Spec((9, 8), "uint8", stack=2, actions=3, scale=1 / 255)
SIZE, RATE = 4, 1e-3
CNN = {"kind": "cnn", "convolutions": [[4, 3, 2], [5, 1, 1], [6, 2, 1]]}
IMPALA = {"kind": "impala", "impala_width": 1, "spectral_norm": True, "pool_size": 2}


@pytest.fixture(autouse=True)
def _one_thread():
    """Tensors this small only lose by more threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def update_step(network, **learner):
    torch.manual_seed(0)
    network = {"hidden": [8, 8]} | network
    config = Config(env={"id": "Any-v0"}, network=network, learner=learner)
    return config, UpdateStep(
        config, QNetwork(config.network, SPEC), torch.Generator(), DQN(config)
    )


def random_batch(weighted=False):
    now, then = torch.randint(256, (2, SIZE, *SPEC.stack_shape), dtype=torch.uint8)
    actions, rewards = torch.randint(3, (SIZE,)), 2 * torch.randn(SIZE)
    weights = torch.rand(SIZE) if weighted else None
    return Batch(now, actions, rewards, torch.tensor([0.9, 0, 0.81, 0.9]), then, weights)


@pytest.mark.parametrize(("max_norm", "decay"), [(None, 0), (0.05, 0), (1000, 0.5)])
def test_flat_adam_matches_torchs_and_its_clipping_on_channels_last_convolutions(max_norm, decay):
    ours = QNetwork(update_step(CNN)[0].network, SPEC)
    plain = copy.deepcopy(ours).to(memory_format=torch.contiguous_format)
    config = LearnerConfig(adam_epsilon=1e-3, max_gradient_norm=max_norm, weight_decay=decay)
    optimiser = FlatOptimiser(config, ours, flatten(ours))
    reference = torch.optim.AdamW(plain.parameters(), eps=1e-3, weight_decay=decay)
    assert not ours.torso[0].weight.is_contiguous()
    for number in range(1, 8):
        stacks, rate = random_batch().observations, 0.03 / number
        for network in (ours, plain):
            (network(stacks) - number).square().mean().backward()
        norm = nn.utils.clip_grad_norm_(plain.parameters(), max_norm or torch.inf)
        reference.param_groups[0]["lr"] = rate
        reference.step()
        reference.zero_grad()
        optimiser.learning_rate.fill_(rate)
        assert_close(optimiser.step(), norm)
        assert_close(ours.state_dict(), plain.state_dict())


class NaiveStep:
    """The papers' formulas, a sample at a time. It draws its random numbers in the same order."""

    def __init__(self, config, step):
        self.config, self.quantiles = config.learner, config.network.quantiles
        self.online, self.target = (QNetwork(config.network, SPEC) for _ in range(2))
        self.online.load_state_dict(step.online.state_dict())
        self.target.load_state_dict(step.online.state_dict())
        self.adam = torch.optim.Adam(self.online.parameters(), RATE, eps=self.config.adam_epsilon)
        self.rng, self.updates = torch.Generator().set_state(step.generator.get_state()), 0

    def fractions(self):
        return torch.rand(SIZE, self.quantiles, generator=self.rng) if self.quantiles else None

    @torch.no_grad()
    def targets(self, batch):
        config, tau = self.config, self.config.munchausen_temperature
        valuer = self.target if config.target_network else self.online
        later = valuer.returns(batch.next_observations, self.fractions(), self.rng)
        choosing = later.mean(1)
        if config.double and config.target_network:
            choosing = self.online(batch.next_observations, self.rng)
        now = valuer(batch.observations, self.rng) if config.munchausen else None
        for i, action in enumerate(batch.actions):
            reward, value = batch.rewards[i], later[i, :, choosing[i].argmax()]
            if config.munchausen:
                gap = now[i, action] - tau * (now[i] / tau).logsumexp(0)
                reward = reward + config.munchausen_scale * max(gap, -1)
                policy = (choosing[i] / tau).softmax(0)
                value = later[i] @ policy + tau * torch.special.entr(policy).sum()
            yield reward + batch.discounts[i] * value

    def __call__(self, batch):
        config, wanted = self.config, list(self.targets(batch))
        fractions = self.fractions()
        returns = self.online.returns(batch.observations, fractions, self.rng)
        loss, q, errors = 0, [], []
        for i, action in enumerate(batch.actions):
            q.append(returns[i, :, action].mean().detach())
            errors.append(abs(wanted[i].mean() - q[i]))
            for j, predicted in enumerate(returns[i, :, action]):
                for delta in wanted[i] - predicted:
                    linear = config.loss == "huber" and abs(delta) > 1
                    term = abs(delta) - 0.5 if linear else delta**2 / 2
                    if self.quantiles:
                        term = term * (1 - fractions[i, j] if delta < 0 else fractions[i, j])
                    weight = 1 if batch.weights is None else batch.weights[i]
                    loss = loss + weight * term / len(wanted[i]) / SIZE
        self.adam.zero_grad()
        loss.backward()
        limit = config.max_gradient_norm or torch.inf
        norm = nn.utils.clip_grad_norm_(self.online.parameters(), limit)
        self.adam.step()
        self.updates += 1
        if self.updates % config.target_period_updates == 0:
            online, mix = self.online.state_dict(), config.target_mix
            held = self.target.state_dict().items()
            self.target.load_state_dict({k: mix * online[k] + (1 - mix) * v for k, v in held})
        metrics = {"q_mean": torch.stack(q), "td_error": torch.stack(errors), "gradient_norm": norm}
        return loss.detach(), torch.stack(errors), metrics


def combination(seed):
    """Seed 0 switches everything on, 1 everything off, and the rest toss a coin for each option."""
    rng = random.Random(seed)

    def either(on, off):
        return [on, off][seed] if seed < 2 else rng.choice([on, off])

    network = either(either(IMPALA, CNN), either(CNN | {"pool_size": 2}, {"kind": "mlp"})) | {
        "hidden": either([8, 8], either([8], [])),
        "quantiles": either(2, None),
        **{key: either(True, False) for key in ("dueling", "noisy", "layer_norm")},
    }
    learner = {
        "loss": either("huber", "squared"),
        "max_gradient_norm": either(0.5, None),
        "target_mix": either(0.3, 1),
        "target_network": either(True, either(True, False)),
        **{key: either(True, False) for key in ("double", "munchausen")},
    }
    return network, learner, either(True, False)


@pytest.mark.parametrize("seed", range(24))
def test_any_combination_of_options_updates_as_a_naive_twin_does(seed):
    network, learner, weighted = combination(seed)
    config, step = update_step(network, target_period_updates=2, adam_epsilon=1e-3, **learner)
    twin, before = NaiveStep(config, step), step.online_flat.clone()
    close = {"atol": 5e-5, "rtol": 1e-3}
    for _ in range(5):
        batch = random_batch(weighted)
        outcome = step(batch, RATE)
        assert_close(
            (outcome.losses.mean(), outcome.priorities, outcome.metrics), twin(batch), **close
        )
    assert_close(step.online.state_dict(), twin.online.state_dict(), **close)
    if config.learner.target_network:
        assert_close(step.target.state_dict(), twin.target.state_dict(), **close)
    assert (step.online_flat - before).abs().max() > RATE


@pytest.mark.parametrize(
    ("mix", "expected"), [(1, [0, 0, 8, 8, 8, 8]), (0.25, [0, 0, 2, 2, 2, 3.5])]
)
def test_the_target_moves_by_its_mix_once_a_period(mix, expected):
    _, step = update_step({"hidden": []}, target_period_updates=3, target_mix=mix)
    step.online_flat.fill_(8)
    step.target_flat.fill_(0)
    for value in expected:
        step(random_batch(), learning_rate=0)
        assert all((parameter == value).all() for parameter in step.target.parameters())


def spectral_norms(network):
    """The true norm of each weight that the network would use in its next forward pass."""
    normalised = [layer for layer in network.modules() if hasattr(layer, "parametrizations")]
    assert len(normalised) == 12
    with torch.no_grad():
        return torch.stack([torch.linalg.matrix_norm(m.weight.flatten(1), 2) for m in normalised])


@pytest.mark.parametrize(("period", "mix"), [(10, 1), (1, 0.05)])
def test_the_spectral_norm_holds_in_the_online_target_and_acting_networks(period, mix):
    config, step = update_step(IMPALA, target_period_updates=period, target_mix=mix)
    first = copy.deepcopy(step.online.state_dict())
    for rate in [0.02] * 10 + [1e-4] * 12:
        step(random_batch(), rate)
    acting = QNetwork(config.network, SPEC).eval()
    set_weights(acting, get_weights(step.online, 0))
    for network in (acting, step.online, step.target):
        assert_close(spectral_norms(network), torch.ones(12), atol=0.05, rtol=0)

    # The power iteration's vectors moved, and still live in the flat buffer that targets copy.
    vectors = {name: b for name, b in step.online.named_buffers() if "parametrizations" in name}
    assert len(vectors) == 24
    assert all(not torch.equal(vector, first[name]) for name, vector in vectors.items())
    step.online_flat.zero_()
    assert not any(vector.any() for vector in vectors.values())
