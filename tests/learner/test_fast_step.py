"""bfloat16 and recorded updates against the plain float32 one, on the CPU and on any GPU."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from qfleet.settings.sources import load_config
from qfleet_core import layers
from qfleet_core.config import Config
from qfleet_core.spec import Spec
from qfleet_learner import update
from qfleet_learner.capture import cuda_graph
from qfleet_learner.feed import Batch, mapped
from qfleet_learner.learner import Learner
from qfleet_learner.trial import speed_up

SPEC = Spec((12, 12), "uint8", stack=2, actions=3, scale=1 / 255)
SIZE = 32
ENV = {"id": "Any-v0", "clip_rewards": True}
CNN = {"kind": "cnn", "convolutions": [[8, 4, 2], [8, 3, 1]], "hidden": [16]}
IMPALA = {"kind": "impala", "impala_width": 1, "spectral_norm": True, "hidden": [16]}
IMPALA |= {"pool_size": 3}  # from 2×2, so that its windows overlap as btr's do
MOTION = {"centre_images": True, "frame_differences": True}
UNSCALED = {"standardise_observations": False, "scale_values": False}
POOLED = {"position_bias": True, "residual_layers": 1, "pool_channels": 16, "pool_size": 1}
RECIPES = {
    "dqn": (CNN, {"double": False}),
    "pong": (CNN | MOTION | {"dueling": True, "layer_norm": True} | UNSCALED, {}),
    "atari": (
        CNN | MOTION | POOLED | {"dueling": True, "layer_norm": True, "bins": 21} | UNSCALED,
        {"optimiser": "muon", "weight_decay": 0.1, "action_gap": 0.7, "double": False},
    ),
    "btr": (IMPALA | {"noisy": True, "quantiles": 4, "dueling": True}, {"munchausen": True}),
}
NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=NO_GPU)]


class Tape(TorchDispatchMode):
    """A CUDA graph's rules on a CPU: the same kernels run again on the same memory, with Python's
    numbers as they were, and no value may be read back by the host.
    """

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        if waits & set(kernel.tags):
            raise RuntimeError(f"{kernel} waits for the device")
        result = kernel(*args, **kwargs or {})
        if not kernel.is_view:
            self.calls.append((kernel, args, kwargs or {}, result))
        return result

    def replay(self):
        with torch.no_grad():
            for kernel, args, kwargs, result in self.calls:
                again = kernel(*args, **kwargs)
                for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                    if isinstance(old, torch.Tensor):
                        old.data.copy_(new)


def taped(work, generator, leave_out=None):
    with Tape() as tape:
        outputs = work()
    tape.calls = [call for call in tape.calls if not (leave_out and leave_out in str(call[0]))]
    return tape.replay, outputs


def learner_for(recipe, device="cpu", **settings):
    network, options = RECIPES[recipe]
    options = options | {"device": device, "batch_size": SIZE, "target_period_updates": 3}
    options |= {"adam_epsilon": 1e-3, **settings}
    return Learner(Config(env=ENV, network=network, learner=options), SPEC)


def batches(count, device="cpu"):
    rng = torch.Generator().manual_seed(0)
    for _ in range(count):
        shape = (2, SIZE, *SPEC.stack_shape)
        now, then = torch.randint(256, shape, dtype=torch.uint8, generator=rng)
        actions = torch.randint(3, (SIZE,), generator=rng)
        rewards, discounts, weights = torch.rand(3, SIZE, generator=rng)
        batch = Batch(now, actions, rewards, discounts, then, weights)
        yield mapped(batch, lambda tensor: tensor.to(device))


def trained(recipe, device, dtype=torch.float32, record=None):
    """What the trials said, then the TD errors and the weights' movement over eight updates."""
    step = learner_for(recipe, device).step
    first = next(batches(1, device))
    notes, before = speed_up(step, first, dtype, record), step.online_flat.clone()
    rates = [1e-3 / (1 + number) for number in range(8)]
    errors = [step(*pair).priorities for pair in zip(batches(8, device), rates, strict=True)]
    return notes, torch.stack(errors), step.online_flat - before


def distance(found, wanted):
    return float((found - wanted).norm() / wanted.norm())


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("recipe", RECIPES)
def test_bfloat16_learns_nearly_what_float32_does(recipe, device):
    notes, errors, movement = trained(recipe, device, torch.bfloat16)
    _, plain_errors, plain_movement = trained(recipe, device)
    assert (notes, errors.dtype, movement.dtype) == (["bfloat16"], torch.float32, torch.float32)
    assert 0 < distance(errors, plain_errors) < 0.05
    assert distance(movement, plain_movement) < 0.2


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recorded_update_follows_new_batches_rates_noise_and_targets(recipe, device):
    notes, errors, movement = trained(
        recipe, device, record=taped if device == "cpu" else cuda_graph
    )
    _, plain_errors, plain_movement = trained(recipe, device)
    assert notes == ["float32", "graph"]
    tolerance = 0 if device == "cpu" else 0.02
    assert distance(errors, plain_errors) <= tolerance
    assert distance(movement, plain_movement) <= tolerance


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_btrs_own_network_is_recorded_with_its_pooling(device):
    config = load_config("btr", {"learner.device": device, "learner.cache_gb": 0})
    spec = Spec((84, 84), "uint8", stack=4, actions=3, scale=1 / 255)
    rng = torch.Generator().manual_seed(0)
    now, then = torch.randint(256, (2, SIZE, 4, 84, 84), dtype=torch.uint8, generator=rng)
    batch = next(batches(1))._replace(observations=now, next_observations=then)
    batch = mapped(batch, lambda tensor: tensor[:8].to(device))
    step, record = Learner(config, spec).step, taped if device == "cpu" else cuda_graph
    assert step.online.torsos[0][-1].output_size == 6
    assert speed_up(step, batch, torch.float32, record) == ["float32", "graph"]
    if device == "cpu":
        without = partial(taped, leave_out="adaptive_max_pool2d.default")
        notes = speed_up(Learner(config, spec).step, batch, torch.float32, without)
        assert notes[1].startswith("graph refused (")


@pytest.mark.parametrize(("recipe", "threads"), [("dqn", 1), ("pong", 1), ("btr", 2)])
def test_two_threads_with_half_a_batch_each_learn_what_one_does(recipe, threads, monkeypatch):
    monkeypatch.setattr(update, "_LEAST_HALF", 1)
    results, before = [], torch.get_num_threads()
    for count in (1, 2, 2):
        step = learner_for(recipe).step
        step.use_threads(count)
        odd = (mapped(batch, lambda tensor: tensor[1:]) for batch in batches(5))
        results.append([[step(batch, 1e-3) for batch in odd], step.online_flat])
    assert torch.get_num_threads() == threads  # a network with noise is not divided
    torch.set_num_threads(before)
    assert_close(results[1], results[0], rtol=1e-3, atol=1e-5)
    assert_close(results[2], results[1], rtol=0, atol=0)


def frozen_inputs(work, generator):
    outputs = work()
    return lambda: None, outputs


def failing(work, generator):
    work()
    raise RuntimeError("capture failed\nand a long story")


@pytest.mark.parametrize(
    "record",
    [
        frozen_inputs,
        failing,
        lambda *arguments: taped(*arguments, leave_out="fused_adam"),
        lambda *arguments: taped(*arguments, leave_out="zero_"),
        lambda *arguments: taped(*arguments, leave_out="channel_shuffle"),
    ],
    ids=["does nothing", "raises", "never steps", "keeps old gradients", "keeps old frames"],
)
def test_a_faulty_graph_is_refused_and_leaves_no_trace(record):
    notes, *results = trained("pong", "cpu", record=record)
    assert notes[1].startswith("graph refused (")
    assert_close(results, trained("pong", "cpu")[1:], rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault", [torch.nan, -1.0, 0.0, torch.ones(7, 7, 7)], ids=["NaN", "negated", "zero", "raises"]
)
def test_faulty_bfloat16_kernels_are_refused_and_leave_no_trace(fault, monkeypatch):
    wanted, forward = trained("btr", "cpu")[1:], layers.Conv.forward

    def broken(self, x):
        return forward(self, x) * (fault if x.dtype == torch.bfloat16 else 1)

    monkeypatch.setattr(layers.Conv, "forward", broken)
    notes, *results = trained("btr", "cpu", torch.bfloat16)
    assert notes[0] == "float32"
    assert notes[1].startswith("bfloat16 refused (")
    assert_close(results, wanted, rtol=0, atol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("graph", [False, True])
def test_the_learner_reports_how_it_updates(graph, device):
    learner = learner_for("dqn", device, precision="bfloat16", cuda_graph=graph)
    learner.prepare(next(batches(1, device)))
    assert learner.report().update_method == "bfloat16" + ", graph" * (graph and device == "cuda")


def test_centring_is_fitted_once_and_travels_with_the_weights():
    first, second = batches(2)
    learner, heir = (learner_for("pong", precision="float32") for _ in range(2))
    learner.prepare(first)
    heir.adopt(learner.weights())
    heir.prepare(second)
    frames = first.observations[:, -1] / 255
    for network in (learner.step.online, learner.step.target, heir.step.online, heir.step.target):
        newest = network.readers.read(first.observations)[0][:, -1]
        assert_close(newest, frames - frames.mean(0))
