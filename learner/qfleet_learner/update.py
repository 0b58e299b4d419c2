"""One gradient step of deep Q-learning, with every option that changes it."""

import copy
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from qfleet_core.config import Config
from qfleet_core.encoding import forbidden
from qfleet_core.networks import Network
from qfleet_learner import losses, targets
from qfleet_learner.feed import Batch, mapped
from qfleet_learner.optimiser import FlatAdam, flatten

_LEAST_HALF = 64
"""Halves with fewer samples spend too much of their time on the weights, which each must read."""


class Outcome(NamedTuple):
    """Tensors that stay on the device, so that an update never waits for it."""

    errors: Tensor
    """[B] TD errors."""
    q: Tensor
    """[B] values of the actions taken."""
    loss: Tensor
    gradient_norm: Tensor


class UpdateStep:
    """The online network, its target network and its optimiser."""

    def __init__(self, config: Config, network: Network, generator: torch.Generator) -> None:
        self._config = learner = config.learner
        self._quantiles, self._spec = network.quantiles, network.spec
        self._own, self._seed = config.network.is_own, generator.initial_seed()
        self.generator = generator
        self.online = network
        # Left in training mode, so that spectral norm iterates on the target's own weights. After a
        # soft update, the averaged singular vectors do not belong to the averaged weights.
        self.target = copy.deepcopy(network).requires_grad_(False)
        self.target.train(not self._own)  # a user's dropout and BatchNorm stay out of targets
        self.online_flat, self.target_flat = flatten(self.online), flatten(self.target)
        self.optimiser = FlatAdam(
            self.online, self.online_flat, learner.adam_epsilon, learner.max_gradient_norm
        )
        self.updates = 0
        # Noise and spectral norm change state on the way, so the halves' order would matter.
        kind = config.network
        stateless = kind.has_torso and not (kind.noisy or kind.quantiles or kind.spectral_norm)
        large = learner.batch_size >= 2 * _LEAST_HALF
        self._divisible, self._in_halves = stateless and large and self.online_flat.is_cpu, False
        self._helper = ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(1,))
        self.descend: Callable[[Batch], tuple[Tensor, ...]] = (
            self._descend_on_own if self._own else self._descend
        )
        """All of an update that is the same each time. It never waits for the device."""

    def compute_in(self, dtype: torch.dtype) -> None:
        for network in (self.online, self.target):
            network.readers.compute_in(dtype)

    def use_threads(self, count: int) -> None:
        """Sets torch's threads. Two do better with half the batch each than sharing every kernel,
        where each waits for the other whenever an actor takes its core.
        """
        self._in_halves = count == 2 and self._divisible
        torch.set_num_threads(1 if self._in_halves else count)

    def __call__(self, batch: Batch, learning_rate: float) -> Outcome:
        self.optimiser.learning_rate.fill_(learning_rate)
        outcome = Outcome(*self.descend(batch))
        self.updates += 1
        if self.updates % self._config.target_period_updates == 0:
            self.target_flat.lerp_(self.online_flat, self._config.target_mix)
            if self._own:  # its buffers may be integers, or have been replaced by new tensors
                for old, new in zip(self.target.buffers(), self.online.buffers(), strict=True):
                    old.copy_(new.detach())
        return outcome

    def _descend_on_own(self, batch: Batch) -> Outcome:
        # Dropout draws from torch's global generator, which is the caller's and is not saved.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self._seed + self.updates)
            return self._descend(batch)

    def _descend(self, batch: Batch) -> Outcome:
        size = len(batch.actions)
        if self._in_halves:
            first = mapped(batch, lambda tensor: tensor[: size // 2])
            second = mapped(batch, lambda tensor: tensor[size // 2 :])
            other = self._helper.submit(self._add_gradient, second, size)
            halves = zip(self._add_gradient(first, size), other.result(), strict=True)
            errors, q, each = map(torch.cat, halves)
        else:
            errors, q, each = self._add_gradient(batch, size)
        return Outcome(errors, q, each.mean(), self.optimiser.step())

    def _add_gradient(self, batch: Batch, size: int) -> tuple[Tensor, Tensor, Tensor]:
        """For these samples of a batch of `size`. Gives their TD errors, Q-values and losses."""
        config = self._config
        if self._own:
            self.online.eval()
        with torch.no_grad():
            wanted = self._targets(batch)
        if self._own:
            self.online.train()
        fractions = self._fractions(batch)
        returns = self.online.returns(batch.observations, fractions, self.generator)
        predicted = targets.pick(returns, batch.actions)
        q = predicted.detach().mean(1)
        errors = wanted.mean(1) - q
        if values := self.online.value_scale:
            predicted, wanted = predicted / values.scale, wanted / values.scale
        if fractions is None:
            each = losses.td_loss(predicted, wanted, config.loss).squeeze(1)
        else:
            each = losses.quantile_loss(predicted, fractions, wanted, config.loss)
        each = each if batch.weights is None else each * batch.weights
        (each.sum() / size).backward()
        return errors, q, each.detach()

    def _targets(self, batch: Batch) -> Tensor:
        config, noise = self._config, self.generator
        valuer = self.target if config.target_network else self.online
        following = self.online.readers.read(batch.next_observations)
        returns = valuer.returns(following, self._fractions(batch), noise)
        double = config.double and config.target_network
        chooser_q = self.online(following, noise) if double else returns.mean(1)
        chooser_q = self._allowed(chooser_q, batch.next_observations)
        if not config.munchausen:
            values = targets.greedy_value(returns, chooser_q)
            return targets.bootstrap(batch.rewards, batch.discounts, values)
        temperature, scale = config.munchausen_temperature, config.munchausen_scale
        q = self._allowed(valuer(batch.observations, noise), batch.observations)
        rewards = batch.rewards + targets.munchausen_bonus(q, batch.actions, temperature, scale)
        values = targets.soft_value(returns, chooser_q, temperature)
        return targets.bootstrap(rewards, batch.discounts, values)

    def _allowed(self, q: Tensor, stacks: Tensor) -> Tensor:
        return targets.allowed_only(q, forbidden(self._spec, stacks[:, -1]))

    def _fractions(self, batch: Batch) -> Tensor | None:
        if not self._quantiles:
            return None
        shape = (len(batch.actions), self._quantiles)
        return torch.rand(shape, generator=self.generator, device=batch.actions.device)
