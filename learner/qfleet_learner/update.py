"""How a gradient step is executed, whatever its objective: threads, optimiser and target."""

import copy
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from qfleet_core.config import Config
from qfleet_core.networks import Network
from qfleet_learner.feed import Batch, mapped
from qfleet_learner.muon import hidden_matrices
from qfleet_learner.objective import Objective, Outcome, joined
from qfleet_learner.optimiser import FlatOptimiser, flatten

_LEAST_HALF = 64
"""Halves with fewer samples spend too much of their time on the weights, which each must read."""


class UpdateStep:
    """The online network, its target network and its optimiser."""

    def __init__(
        self, config: Config, network: Network, generator: torch.Generator, objective: Objective
    ) -> None:
        self._config = learner = config.learner
        self._own, self._seed = config.network.is_own, generator.initial_seed()
        self._objective, self.generator = objective, generator
        self.online = network
        # Left in training mode, so that spectral norm iterates on the target's own weights. After a
        # soft update, the averaged singular vectors do not belong to the averaged weights.
        self.target = copy.deepcopy(network).requires_grad_(False)
        self.target.train(not self._own)  # a user's dropout and BatchNorm stay out of targets
        matrices = hidden_matrices(network) if learner.optimiser == "muon" else []
        self.online_flat = flatten(self.online, matrices)
        self.target_flat = flatten(self.target, matrices)
        self.optimiser = FlatOptimiser(learner, self.online, self.online_flat, matrices)
        self.updates = 0
        # Noise and spectral norm change state on the way, so the halves' order would matter.
        kind = config.network
        stateless = objective.separable and not (kind.noisy or kind.spectral_norm)
        large = kind.has_torso and learner.batch_size >= 2 * _LEAST_HALF
        self._divisible, self._in_halves = stateless and large and self.online_flat.is_cpu, False
        self._helper = ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(1,))
        self.descend: Callable[[Batch], Outcome] = self._descend
        """All of an update that is the same each time. It never waits for the device."""

    def compute_in(self, dtype: torch.dtype) -> None:
        for network in (self.online, self.target):
            network.readers.compute_in(dtype)
        self.optimiser.dtype = dtype

    def use_threads(self, count: int) -> None:
        """Sets torch's threads. Two do better with half the batch each than sharing every kernel,
        where each waits for the other whenever an actor takes its core.
        """
        self._in_halves = count == 2 and self._divisible
        torch.set_num_threads(1 if self._in_halves else count)

    def __call__(self, batch: Batch, learning_rate: float) -> Outcome:
        """The objective's outcome, still on the device, with `gradient_norm` among its metrics."""
        self.optimiser.learning_rate.fill_(learning_rate)
        outcome = self._descend_on_own(batch) if self._own else self.descend(batch)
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
            return self.descend(batch)

    def _descend(self, batch: Batch) -> Outcome:
        size = len(batch.actions)
        if self._in_halves:
            first = mapped(batch, lambda tensor: tensor[: size // 2])
            second = mapped(batch, lambda tensor: tensor[size // 2 :])
            other = self._helper.submit(self._add_gradient, second, size)
            outcome = joined([self._add_gradient(first, size), other.result()])
        else:
            outcome = self._add_gradient(batch, size)
        outcome.metrics["gradient_norm"] = self.optimiser.step()
        return outcome

    def _add_gradient(self, batch: Batch, size: int) -> Outcome:
        """For these samples of a batch of `size`."""
        outcome = self._objective(self.online, self.target, batch, self.generator)
        if batch.weights is not None:
            outcome = outcome._replace(losses=outcome.losses * batch.weights)
        (outcome.losses.sum() / size).backward()
        return outcome.mapped(torch.Tensor.detach)
