"""The learner two draws ahead of its device, against one with no queue between them."""

from functools import cache

import numpy as np
import pytest
import torch

from acting import packets, set_up, started_actor
from late_device import LateDevice
from qfleet_core.errors import DivergedError
from qfleet_core.records import Priorities, Weights
from qfleet_learner import staging
from qfleet_learner.feed import Feed
from qfleet_learner.learner import Learner
from storing import Path

SLOTS = 6
"""So few that the cache wraps round, and that samples miss it."""


@cache
def recorded():
    learner = {"batch_size": 8, "prefetch_batches": 2, "publish_period_updates": 3, "n_step": 2}
    learner |= {"target_period_updates": 4, "device": "cpu"}
    replay = {"warmup_transitions": 0, "prioritised": True, "samples_per_insert": 1}
    settings = {"env.frame_stack": 3, "network.hidden": [8], "actors.chunk_steps": 4}
    config, spec = set_up("worlds:Counter-v0", settings | {"learner": learner, "replay": replay})
    path, draws = Path(config, spec, SLOTS), []
    with started_actor(config, spec) as actor:
        for packet in packets(actor, 70):
            path.insert(packet)
            if path.gate.limiter.batches_allowed >= 2:
                draws.append(path.draw())
                path.feed.read(draws[-1])
    assert any(draw.parts[0].misses for draw in draws)
    assert draws[-1].parts[0].held.start > 2 * SLOTS
    return config, spec, draws


def new_learner():
    config, spec, _ = recorded()
    learner = Learner(config, spec)
    learner.feed = Feed(config, spec, SLOTS, torch.device("cpu"))
    return learner


def results_by_draw(learner, overlap):
    each = [list(filter(None, learner.train(draw, overlap))) for draw in recorded()[2]]
    return [*each, list(filter(None, learner.collect(wait=True)))]


def numbers(results):
    return [
        (r.version, r.flat.tolist())
        if isinstance(r, Weights)
        else (r.keys.tolist(), r.errors.tolist())
        for r in results
    ]


@pytest.mark.parametrize("overlap", [True, False])
def test_late_priorities_and_weights_are_those_of_a_device_with_no_queue(monkeypatch, overlap):
    *wanted, nothing = results_by_draw(new_learner(), overlap=False)
    assert {type(each) for draw in wanted for each in draw} == {Weights, Priorities}
    device = LateDevice(monkeypatch)
    learner = new_learner()
    with device:
        found = results_by_draw(learner, overlap)
    # In the second draw, the host reads once whether rewards have been seen.
    late = [nothing, wanted[0], nothing, *wanted[1:-2], wanted[-2] + wanted[-1]]
    wanted = late if overlap else [*wanted, nothing]
    assert list(map(numbers, found)) == list(map(numbers, wanted))


def test_the_devices_queue_never_runs_dry_after_the_first_draws(monkeypatch):
    device = LateDevice(monkeypatch)
    learner, draws = new_learner(), recorded()[2]
    monkeypatch.setattr("qfleet_learner.learner._INSPECT_EVERY_UPDATES", 1)
    with device:
        for draw in draws[:2]:
            list(learner.train(draw, overlap=True))
        stalls = device.stalls
        for draw in draws[2:]:
            for _ in learner.train(draw, overlap=True):
                assert device.queued > device.done
            assert learner.report().gradient_below_epsilon is not None
    assert device.stalls == stalls


def test_the_stand_in_shows_a_buffer_that_is_reused_before_its_copy_ends(monkeypatch):
    device, buffer = LateDevice(monkeypatch), torch.zeros(3)
    monkeypatch.setattr(staging, "_pinned_like", lambda _: buffer)
    with device:
        first, _ = (staging.upload(np.full(3, k), torch.float32, buffer.device) for k in (1, 2))
    device.run_until(device.queued)
    assert first.tolist() == [2, 2, 2]


def test_nothing_that_is_not_finite_leaves_late_either(monkeypatch):
    device = LateDevice(monkeypatch)
    learner, draws, left = new_learner(), recorded()[2], []
    with device:
        left += learner.train(draws[0], overlap=True)
        learner.step.online_flat.fill_(torch.nan)
        left += learner.train(draws[1], overlap=True)
        with pytest.raises(DivergedError, match="not finite"):
            left.extend(learner.collect(wait=True))
    (priorities,) = filter(None, left)
    assert np.array_equal(priorities.keys, draws[0].parts[0].keys)
    assert np.isfinite(priorities.errors).all()
