"""The learner role: trains on draws, and hands back priorities and weights."""

import math
import time
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from qfleet_core.config import Config
from qfleet_core.errors import DivergedError
from qfleet_core.networks import QNetwork, build_network
from qfleet_core.own_network import blank_stacks
from qfleet_core.precision import learning_dtype
from qfleet_core.records import Draw, Halved, LearnerReport, LearnerState, Priorities, Weights
from qfleet_core.seeds import Stream, draw_seeds, generator
from qfleet_core.sizing import cache_slots
from qfleet_core.spec import Array, Spec
from qfleet_core.weights import flat_state, halved, require_same_shapes, set_weights
from qfleet_learner.capture import cuda_graph
from qfleet_learner.device import choose_device, gpu_slots
from qfleet_learner.dqn import DQN
from qfleet_learner.feed import Batch, Feed
from qfleet_learner.gpu_meter import GpuMeter
from qfleet_learner.objective import Objective, Outcome, joined
from qfleet_learner.optimiser import part_for
from qfleet_learner.outbox import Outbox, Result, Unpack
from qfleet_learner.staging import Download, upload
from qfleet_learner.trial import speed_up
from qfleet_learner.update import UpdateStep

_DRAWS_AHEAD = 2
"""The most that the device may have in its queue when the host goes for the next draw. With one, it
runs dry whenever publishing and the end of a shift fall together."""
_MOMENT_SECONDS = 0.002
_INSPECT_EVERY_UPDATES = 500
_REPORTED = ("loss", "q_mean", "td_error", "gradient_norm", "targets_beyond_bins")


class Learner:
    """Nothing leaves it, neither priorities nor weights, before it is known to be finite."""

    def __init__(
        self,
        config: Config,
        spec: Spec,
        granted_gpu: bool = False,
        objective: Objective | None = None,
    ) -> None:
        self._config = config
        self.device = device = choose_device(config.learner.device, granted_gpu)
        first_weights, noise_seed = draw_seeds(generator(config.seed, Stream.LEARNER), 2).tolist()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(first_weights)
            network = build_network(config.network, spec).to(device)
        noise = torch.Generator(device).manual_seed(noise_seed)
        self.step = UpdateStep(config, network, noise, objective or DQN(config))
        slots = gpu_slots(config, spec) if device.type == "cuda" else cache_slots(config, spec)
        self.feed = Feed(config, spec, slots, device)
        self._witness = blank_stacks(spec, 1).to(device)
        self._sums, self._summed = dict[str, float](), 0
        self._busy_seconds, self._gpu = 0.0, GpuMeter(device)
        self._knows_rewards, self._inspected_updates = False, 0
        self._below_epsilon: float | None = None
        self._outbox = Outbox()
        self.method: str | None = None
        """How updates are computed, once `prepare` has settled that."""

    def prepare(self, batch: Batch) -> None:
        """What needs a real batch before the first update: centring, and the speed trials."""
        config, step = self._config, self.step
        if step.updates == 0:
            step.online.readers.centre_on(batch.observations)
            step.target.readers.centre_on(batch.observations)
        # The user's own code may branch on values, which a graph would fix for ever.
        graph = self.device.type == "cuda" and config.learner.cuda_graph
        record = cuda_graph if graph and not config.network.is_own else None
        dtype = learning_dtype(config, self.device)
        self.method = ", ".join(speed_up(step, batch, dtype, record))

    def train(self, draw: Draw, overlap: bool = False) -> Iterator[Result | None]:
        """Trains on a draw piece by piece, yielding what should be sent on as it becomes ready.

        The cache takes in the draw at once, so the next one can be asked for straight away. With
        `overlap` it ends while the device is still at work, and results that are not ready come
        with a later draw's, or from `collect`.
        """
        started = time.perf_counter()
        batches = self.feed.read(draw)
        self._busy_seconds += time.perf_counter() - started
        return self._timed(self._train(draw, batches, overlap))

    @property
    def owes_results(self) -> bool:
        return bool(self._outbox)

    def collect(self, wait: bool) -> Iterator[Result | None]:
        """What overlapped draws have left: all of it, or what is ready within a moment."""

        def results() -> Iterator[Result | None]:
            time.sleep(0 if wait else _MOMENT_SECONDS)
            yield from self._outbox.take(0 if wait else math.inf)
            yield None

        return self._timed(results())

    def weights(self) -> Weights:
        """The network that actors follow, as it is now. It waits for the device."""
        tensors, unpack = self._snapshot()
        (weights,) = unpack(Download(tensors).arrays())
        return weights

    def for_actors(self, weights: Weights) -> Weights | Halved:
        """Smaller, by no more rounding than the learner's own passes give them."""
        network, halves = self.step.online, self.step.optimiser.dtype == torch.bfloat16
        rounded = network.rounded_matrices() if halves and isinstance(network, QNetwork) else []
        return halved(weights, rounded) if rounded else weights

    def adopt(self, start: LearnerState | Weights | None) -> None:
        """Starts from a checkpoint, or both networks from another run's weights, or afresh."""
        if isinstance(start, LearnerState):
            self.restore(start)
        elif start:
            set_weights(self.step.online, start)
            set_weights(self.step.target, start)

    def state(self) -> LearnerState:
        self.weights()
        tensors = {name: t.cpu().numpy().copy() for name, t in self._state_tensors().items()}
        fault = f"the optimiser is not finite after update {self.step.updates}"
        _require_finite(tensors.values(), fault)
        tensors[f"generator.{self.device.type}"] = self.step.generator.get_state().numpy()
        return LearnerState(self.step.updates, tensors)

    def restore(self, state: LearnerState) -> None:
        ours = self._state_tensors()
        require_same_shapes(
            ours, {k: v for k, v in state.tensors.items() if not k.startswith("generator.")}
        )
        self.step.updates = state.updates
        for name, tensor in ours.items():
            tensor.copy_(torch.tensor(state.tensors[name]))
        if (saved := state.tensors.get(f"generator.{self.device.type}")) is not None:
            self.step.generator.set_state(torch.tensor(saved))
        else:  # A CPU's generator and a GPU's are different algorithms.
            rng = generator(self._config.seed, Stream.LEARNER, state.updates)
            self.step.generator.manual_seed(int(draw_seeds(rng, 1)[0]))

    def _state_tensors(self) -> dict[str, torch.Tensor]:
        """Live views, named by layer so that the stored form does not depend on memory order."""
        step, adam = self.step, self.step.optimiser
        tensors = {"adam.steps": adam.steps}
        for prefix, network in (("online", step.online), ("target", step.target)):
            tensors |= network.state_dict(prefix=f"{prefix}.")
        for name, parameter in step.online.named_parameters():
            tensors[f"adam.mean.{name}"] = part_for(parameter, adam.mean)
            tensors[f"adam.variance.{name}"] = part_for(parameter, adam.variance)
        return tensors

    def metrics(self) -> dict[str, float]:
        """The means of the loss and of the step's metrics, since the last report."""
        return {name: total / self._summed for name, total in self._sums.items()}

    def report(self) -> LearnerReport:
        updates, means = self.step.updates, self.metrics()
        below_epsilon, self._below_epsilon = self._below_epsilon, None
        report = LearnerReport(
            updates,
            updates * self._config.learner.batch_size,
            self.device.type,
            self.method,
            self.feed.used_bytes,
            self._busy_seconds,
            **{name: means.get(name) for name in _REPORTED},
            gradient_below_epsilon=below_epsilon,
            **self._gpu.read(),
        )
        self._sums, self._summed, self._busy_seconds = {}, 0, 0.0
        return report

    def _timed(self, results: Iterator[Result | None]) -> Iterator[Result | None]:
        started = time.perf_counter()
        for result in results:
            self._busy_seconds += time.perf_counter() - started
            yield result
            started = time.perf_counter()

    def _follow_units(self, draw: Draw, first: Batch) -> None:
        """Once a draw, so that an update pays nothing. The target takes the scales as it moves."""
        step, online = self.step, self.step.online
        rewards = np.concatenate([part.transitions["reward"] for part in draw.parts])
        batches = len(rewards) // len(first.actions)
        online.readers.observe(first.observations, batches)
        units_are_new = step.updates == 0
        if values := online.value_scale:
            self._knows_rewards = self._knows_rewards or bool(values.batches)
            if self._knows_rewards or rewards.any():  # zeros alone have no units
                values.observe(upload(rewards, torch.float32, self.device), batches)
                units_are_new |= not self._knows_rewards
        if units_are_new:  # or targets would stay in other units until the target next moved
            step.target_flat.copy_(step.online_flat)

    def _train(
        self, draw: Draw, batches: Iterator[Batch], overlap: bool
    ) -> Iterator[Result | None]:
        config, outbox = self._config.learner, self._outbox
        learning_rate = config.learning_rate.at(draw.env_steps)
        outcomes = list[Outcome]()
        outbox.begin_draw()
        for batch in batches:
            if not outcomes:
                self._follow_units(draw, batch)
            if self.method is None:
                self.prepare(batch)
            outcomes.append(self.step(batch, learning_rate))
            self._witness = batch.observations[:1].clone()
            if self.step.updates % config.publish_period_updates == 0:
                outbox.put(*self._snapshot())
            yield from outbox.take()
            yield None
        outbox.put(*self._summary(draw, outcomes))
        yield from outbox.take(_DRAWS_AHEAD if overlap else 0)
        yield None

    def _snapshot(self) -> tuple[list[Tensor], Callable[[list[Array]], list[Weights]]]:
        network = self.step.target if self._config.learner.publish_target else self.step.online
        (flat, layout), version = flat_state(network), self.step.updates
        training = network.training
        # Finite weights can still be large enough to overflow in use.
        with torch.no_grad():
            q = network.eval()(self._witness)
        network.train(training)

        def unpack(arrays: list[Array]) -> list[Weights]:
            _require_finite(arrays, f"the network is not finite after update {version}")
            return [Weights(version, arrays[0], layout)]

        return [flat, q.float()], unpack

    def _summary(self, draw: Draw, outcomes: list[Outcome]) -> tuple[list[Tensor], Unpack]:
        losses, priorities, metrics = joined(outcomes)
        means = {name: each.float().mean() for name, each in (metrics | {"loss": losses}).items()}
        tensors, updates = [priorities.float(), torch.stack([*means.values()])], self.step.updates
        if updates >= self._inspected_updates + _INSPECT_EVERY_UPDATES:
            tensors.append(self.step.optimiser.share_below_epsilon())
            self._inspected_updates = updates
        # Without the chunks, which would outlive their draw.
        parts = [(p.shard, p.replay_id, p.keys.copy(), p.places.copy()) for p in draw.parts]
        count = len(outcomes)

        def unpack(arrays: list[Array]) -> Iterator[Priorities]:
            _require_finite(arrays, f"the loss is not finite by update {updates}")
            errors, summary, *inspected = arrays
            for name, mean in zip(means, summary.tolist(), strict=True):
                self._sums[name] = self._sums.get(name, 0.0) + mean * count
            self._summed += count
            self._below_epsilon = float(inspected[0]) if inspected else self._below_epsilon
            for shard, replay_id, keys, places in parts if self._config.prioritised else ():
                yield Priorities(shard, replay_id, keys, errors[places])

        return tensors, unpack


def routed(
    results: Iterator[Result | None],
    publish: Callable[[Weights], None],
    reply: Callable[[Priorities], None],
) -> Iterator[None]:
    """Sends each of a learner's results on its way."""
    for result in results:
        if isinstance(result, Weights):
            publish(result)
        elif result:
            reply(result)
        yield None


def _require_finite(arrays: Iterable[Array], fault: str) -> None:
    if not all(np.isfinite(array).all() for array in arrays):
        raise DivergedError(fault)
