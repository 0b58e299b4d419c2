"""The stand-ins of benchmarks/feeding.py. Only the learner's loads torch."""

import itertools
import time
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from qfleet.fleets.on_ray.shells import ActorShell, LearnerShell
from qfleet_actors.exploration import Explorer
from qfleet_core.records import ActorReport, Packet
from qfleet_core.sizing import GB, cache_slots


@dataclass
class Event:
    at: float

    def query(self) -> bool:
        return time.monotonic() >= self.at

    def synchronize(self) -> None:
        time.sleep(max(0.0, self.at - time.monotonic()))


class StandInLearner(LearnerShell):
    """Decoded frames go to torch's meta device, which drops them, by the route that a GPU's take.

    An update takes its place in the device's queue, and every download waits for that queue. The
    host does the device's smaller jobs itself, such as copying the weights.
    """

    ms: float
    log: Path
    """Gets the time at which each update ended."""

    def start(self, plan, code) -> None:
        import torch

        from qfleet_learner import staging
        from qfleet_learner.capture import captured
        from qfleet_learner.feed import Feed
        from qfleet_learner.objective import Outcome

        super().start(plan, code)
        learner, size, self._ends = self._learner, plan.config.learner.batch_size, [0.0]
        sized = plan.config.learner.model_copy(update={"cache_gb": None})
        slots = cache_slots(plan.config.model_copy(update={"learner": sized}), plan.spec, 80 * GB)
        feed = learner.feed = Feed(plan.config, plan.spec, slots, torch.device("meta"))
        # The meta device takes longer to skip these two kernels than a GPU takes to launch them.
        torch.index_select = lambda *_, **__: None
        feed._frames, feed._device = SimpleNamespace(index_fill_=lambda *_: None), learner.device
        blank, read = torch.zeros(1, *plan.spec.stack_shape, dtype=torch.uint8), feed.read
        stacks = {"observations": blank, "next_observations": blank}
        feed.read = lambda draw: (batch._replace(**stacks) for batch in read(draw))
        errors = torch.rand(size)
        outcome = Outcome(errors, errors, dict.fromkeys(("q_mean", "td_error"), errors))

        def launch() -> None:
            self._ends.append(max(self._ends[-1], time.monotonic()) + self.ms / 1e3)
            errors.uniform_()

        def prepare(batch) -> None:
            learner.step.descend = captured(None, batch, None, lambda *_: (launch, outcome))
            learner.method = "stand-in"

        learner.prepare = prepare
        learner.step.compute_in(torch.bfloat16)
        staging.writable_by_host = lambda _: False
        staging.end_of_queue = lambda: Event(self._ends[-1])

    def state(self):
        np.save(self.log, self._ends)
        return super().state()


class SyntheticActor(ActorShell):
    """Sends recorded packets, sleeping where it would play, and fetches all new weights."""

    packets: list
    steps_per_second: float

    def start(self, plan, code, index: int, life) -> None:
        numbers, packets = itertools.count(1), itertools.cycle(self.packets)

        def step() -> Packet:
            packet = replace(next(packets), sender=index, sequence=next(numbers))
            time.sleep(len(packet.transitions) / self.steps_per_second)
            return packet

        self._actor = SimpleNamespace(
            explorer=Explorer(plan.config.exploration, 1, np.random.default_rng(index)),
            step=step,
            report=lambda: ActorReport(index, [], 0.0, 0.0, steps=1, packets=1),
            load=lambda _: None,
            close=lambda: None,
        )
        self._heard, self._index = lambda result=None: result, index
