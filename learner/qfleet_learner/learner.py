"""The learner role: trains on draws, and hands back priorities and weights."""

import time
from collections.abc import Iterator

import numpy as np
import torch

from qfleet_core.config import Config
from qfleet_core.errors import DivergedError
from qfleet_core.networks import QNetwork, get_weights
from qfleet_core.records import Draw, LearnerReport, Priorities, Weights
from qfleet_core.seeds import Stream, draw_seeds, generator
from qfleet_core.sizing import cache_slots
from qfleet_core.spec import Spec
from qfleet_learner.feed import Batch, Feed
from qfleet_learner.update import Outcome, UpdateStep

Result = Weights | Priorities | None


def choose_device(setting: str) -> torch.device:
    if setting == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return torch.device(setting)


class Learner:
    """Nothing leaves it, neither priorities nor weights, before it is known to be finite."""

    def __init__(self, config: Config, spec: Spec) -> None:
        self._config = config
        self._device = device = choose_device(config.learner.device)
        first_weights, noise = draw_seeds(generator(config.seed, Stream.LEARNER), 2).tolist()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(first_weights)
            network = QNetwork(config.network, spec).to(device)
        self.step = UpdateStep(config, network, torch.Generator(device).manual_seed(noise))
        free_gpu_bytes = torch.cuda.mem_get_info()[0] if device.type == "cuda" else None
        self.feed = Feed(config, spec, cache_slots(config, spec, free_gpu_bytes), device)
        self._witness = torch.zeros((1, *spec.stack_shape), device=device)
        self._sums, self._summed = np.zeros(4), 0
        self._busy_seconds = 0.0

    def train(self, draw: Draw) -> Iterator[Result]:
        """Trains on a draw piece by piece, yielding what should be sent on as it becomes ready.

        The cache takes in the draw at once, so the next one can be asked for straight away.
        """
        started = time.perf_counter()
        batches = self.feed.read(draw)
        self._busy_seconds += time.perf_counter() - started
        return self._timed(self._train(draw, batches))

    def weights(self) -> Weights:
        """The online network as it is now."""
        weights = get_weights(self.step.online, self.step.updates)
        # Finite weights can still be large enough to overflow in use.
        with torch.no_grad():
            usable = self.step.online.eval()(self._witness).isfinite().all()
        self.step.online.train()
        if not (usable and np.isfinite(weights.flat).all()):
            raise DivergedError(f"the network is not finite after update {weights.version}")
        return weights

    def report(self) -> LearnerReport:
        updates = self.step.updates
        means = (self._sums / self._summed).tolist() if self._summed else []
        report = LearnerReport(
            updates,
            updates * self._config.learner.batch_size,
            self._device.type,
            self.feed.bytes,
            self._busy_seconds,
            *means,
        )
        self._sums, self._summed, self._busy_seconds = np.zeros(4), 0, 0.0
        return report

    def _timed(self, results: Iterator[Result]) -> Iterator[Result]:
        started = time.perf_counter()
        for result in results:
            self._busy_seconds += time.perf_counter() - started
            yield result
            started = time.perf_counter()

    def _train(self, draw: Draw, batches: Iterator[Batch]) -> Iterator[Result]:
        config = self._config.learner
        learning_rate = config.learning_rate.at(draw.env_steps)
        outcomes = []
        for batch in batches:
            outcomes.append(self.step(batch, learning_rate))
            self._witness = batch.observations[:1]
            due = self.step.updates % config.publish_period_updates == 0
            yield self.weights() if due else None

        stacked = Outcome(*map(torch.stack, zip(*outcomes, strict=True)))
        errors = stacked.errors.abs()
        means = [stacked.loss.mean(), stacked.q.mean(), errors.mean(), stacked.gradient_norm.mean()]
        summary = torch.stack(means).cpu().numpy()
        if not np.isfinite(summary).all():
            raise DivergedError(f"the loss is not finite by update {self.step.updates}")
        self._sums += summary.astype(np.float64) * len(outcomes)
        self._summed += len(outcomes)
        if draw.probabilities is None:
            yield None
        else:
            yield Priorities(draw.replay_id, draw.keys.ravel(), errors.cpu().numpy().ravel())
