"""Layers and networks on hand-computed numbers."""

import math

import cramjam
import numpy as np
import pytest
import torch
from torch import tensor
from torch.testing import assert_close

from qfleet_core import chunks, kernels
from qfleet_core.config_sections import NetworkConfig
from qfleet_core.inputs import Readers
from qfleet_core.layers import Dense, Residual, ResidualConv, cosine_features, dueling, noise_term
from qfleet_core.networks import QNetwork
from qfleet_core.spec import Spec
from qfleet_core.weights import get_weights

ATARI = Spec((84, 84), "uint8", stack=4, actions=6, scale=1 / 255)
UNSCALED = {"standardise_observations": False, "scale_values": False}
VECTOR = Spec((3,), "float32", stack=1, actions=2)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_dueling_centres_each_samples_advantages_on_their_mean():
    q = dueling(tensor([[10.0], [0]]), tensor([[1.0, 2, 6], [99, 99, 99]]))
    assert q.tolist() == [[8, 9, 13], [0, 0, 0]]


def test_cosine_features_count_from_one():
    features = cosine_features(tensor([[1 / 3, 1 / 2]]), 3)
    assert_close(features, tensor([[[0.5, -0.5, -1], [0, -1, 0]]]))


def test_the_noise_term_takes_signed_square_roots_of_both_factors():
    # The factors are (2, −3) and (1, −4): 1 × (2 − 12 + 5) and −4 × (6 − 24 + 7).
    sigma, noises = tensor([[1.0, 2], [3, 4]]), (tensor([4.0, -9]), tensor([1.0, -16]))
    assert noise_term(tensor([1.0, 2]), sigma, tensor([5.0, 7]), *noises).tolist() == [-5, 44]


def test_noise_is_drawn_for_each_sample_and_shared_by_its_quantiles():
    layer, x = Dense(4, 2, hidden=False, noisy=True), torch.ones(20_000, 2, 4)
    noise = (layer(x, torch.Generator().manual_seed(0)) - layer(x)).detach()
    assert_close(noise[:, 0], noise[:, 1])
    # σ = 0.5 / √4, and each signed square root has variance √(2/π).
    unit = math.sqrt(2 / math.pi)
    assert noise[:, 0].var() == pytest.approx(0.25**2 * (4 * unit + 1) * unit, rel=0.05)


def test_layer_norm_comes_before_the_relu():
    layer = Dense(2, 2, hidden=True, norm=True).requires_grad_(False)
    layer.weight.copy_(torch.eye(2))
    layer.bias.zero_()
    assert_close(layer(tensor([[30.0, 50]])), tensor([[0.0, 1]]))


def test_a_residual_block_adds_to_its_untouched_input():
    block = Residual(1, normalised=False).requires_grad_(False)
    for convolution, bias in ((block.first, -3), (block.second, 1)):
        convolution.weight.fill_(2)
        convolution.bias.fill_(bias)
    assert block(tensor([-5.0, 4]).view(2, 1, 1, 1)).flatten().tolist() == [-5 + 1, 4 + 11]


def test_the_default_convolutions_are_the_nature_networks():
    network = QNetwork(NetworkConfig(kind="cnn", hidden=(512,)), ATARI)
    weights = [tuple(p.shape) for p in network.parameters() if p.dim() > 1]
    assert weights == [(32, 4, 8, 8), (64, 32, 4, 4), (64, 64, 3, 3), (512, 3136), (6, 512)]


def test_adaptive_pooling_fixes_the_width_of_impalas_features():
    network = QNetwork(NetworkConfig(kind="impala", pool_size=6, hidden=(512,)), ATARI)
    assert network.actions[0].in_features == 64 * 6 * 6


def test_images_give_the_same_q_whichever_axis_holds_their_channels():
    config = NetworkConfig(kind="cnn", convolutions=((4, 3, 1),), hidden=(), **UNSCALED)
    first = QNetwork(config, Spec((3, 6, 5), "float32", stack=2, actions=2))
    last = QNetwork(config, Spec((6, 5, 3), "uint8", 2, 2, scale=1 / 255, channels_last=True))
    last.load_state_dict(first.state_dict())
    pixels = torch.randint(256, (7, 2, 6, 5, 3), dtype=torch.uint8)
    assert_close(last(pixels), first(pixels.permute(0, 1, 4, 2, 3) / 255))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_frame_differences_are_stretched_and_followed_by_the_newest_frame(dtype):
    spec = Spec((1, 1, 2), "uint8", stack=3, actions=2, channels_last=True)
    readers = Readers(spec, spec.images, NetworkConfig(frame_differences=True))
    readers.compute_in(dtype)
    frames = tensor([[255, 7], [254, 7], [0, 10]], dtype=torch.uint8)
    (image,) = readers.read(frames.view(1, 3, 1, 1, 2))
    assert image.flatten().tolist() == [-8, 0, -2032, 24, 0, 10]


def test_discrete_states_are_one_hot_from_their_first_number():
    spec = Spec((), "float32", stack=1, actions=2, states=3, first_state=5)
    network = QNetwork(NetworkConfig(hidden=()), spec)
    output = network.actions[0]
    assert_close(network(tensor([[5.0], [6], [7]])), output.weight.T + output.bias)


def test_a_distributional_q_is_the_mean_of_evenly_spaced_quantiles():
    network, x = QNetwork(NetworkConfig(quantiles=2, dueling=True), VECTOR), torch.randn(5, 1, 3)
    low, high = (network.returns(x, torch.full((5, 1), tau))[:, 0] for tau in (0.25, 0.75))
    assert_close(network(x), (low + high) / 2)
    assert not torch.allclose(low, high)


def test_published_weights_do_not_change_as_training_goes_on():
    network = QNetwork(NetworkConfig(hidden=(), **UNSCALED), VECTOR).requires_grad_(False)
    weights = get_weights(network, 0)
    network.actions[0].weight.zero_()
    assert weights.flat.all()


def test_frames_that_do_not_compress_still_come_back_exactly():
    frames = np.random.default_rng(0).integers(256, size=(5, 84, 84), dtype=np.uint8)
    decoded = memoryview(bytearray(frames.nbytes))
    chunks.decompress(chunks.compress(frames), decoded)
    assert decoded == frames.tobytes()


@pytest.mark.parametrize(("size", "error"), [(99, cramjam.DecompressionError), (101, ValueError)])
def test_a_chunk_of_another_size_is_refused(size, error):
    with pytest.raises(error):
        chunks.decompress(chunks.compress(np.ones(100, np.uint8)), memoryview(bytearray(size)))


def test_a_busy_picture_is_packed_tighter_in_the_same_format():
    rng = np.random.default_rng(0)
    frames = rng.integers(256, size=(6, 84), dtype=np.uint8)[rng.integers(6, size=(22, 84))]
    blob = chunks.compress(frames)
    assert len(blob) < 0.8 * len(cramjam.lz4.compress_block(frames.tobytes(), store_size=False))
    decoded = memoryview(bytearray(frames.nbytes))
    chunks.decompress(blob, decoded)
    assert decoded == frames.tobytes()


def test_stacks_pad_what_came_before_the_episode():
    transitions = np.zeros(2, chunks.TRANSITION)
    transitions["row"], transitions["steps"], transitions["depth"] = [0, 7], [1, 255], [1, 3]
    assert chunks.stack_starts(transitions).tolist() == [[0, 7], [1, 262]]
    assert chunks.stack_padding(transitions, 3).tolist() == [[2, 0], [1, 0]]


@pytest.mark.parametrize("shape", [(1, 1, 3, 3), (1, 4, 1, 1), (5, 4, 9, 7), (2, 12, 84, 84)])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_the_quick_transposition_moves_no_pixel(shape, dtype):
    images = torch.randint(256, shape).to(dtype)
    for given in (images, images.flip(0).transpose(2, 3)):
        moved = kernels.channels_last(given)
        assert torch.equal(moved, given)
        assert moved.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("rows", [(9,), (9, 3)])
def test_a_large_product_and_its_gradients_are_exact(rows):
    shapes = [(*rows, 300), (250, 300), (250,), (*rows, 250)]
    *inputs, pull = (torch.randint(-9, 9, shape).float().requires_grad_() for shape in shapes)
    x, weight, bias = inputs
    found, wanted = kernels.linear(x, weight, bias), x @ weight.T + bias
    assert torch.equal(found, wanted)
    gradients = [torch.autograd.grad(y, inputs, pull) for y in (found, wanted)]
    assert_close(*gradients, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("frame", [(5, 6), (5, 6, 3)])
def test_differences_are_by_pixel_and_colour_and_only_the_newest_frame_is_centred(frame, dtype):
    spec = Spec(frame, "uint8", stack=3, actions=2, scale=1 / 256, channels_last=len(frame) == 3)
    options = NetworkConfig(centre_images=True, frame_differences=True, **UNSCALED)
    readers, stacks = Readers(spec, spec.leaves, options), torch.randint(256, (2, 3, *frame))
    readers.compute_in(dtype)
    readers.centre_on(stacks[:1].byte())
    plain = torch.cat([8 * stacks.diff(dim=1), stacks[:, 2:] - stacks[:1, 2:]], 1) / 256
    plain = plain.movedim(-1, 2).flatten(1, 2) if len(frame) == 3 else plain
    assert torch.equal(readers.read(stacks.byte())[0].float(), plain)


def test_a_residual_layer_adds_what_its_convolution_finds():
    layer = ResidualConv(1).requires_grad_(False)
    layer.weight.fill_(1)
    layer.bias.zero_()
    assert layer(tensor([[[[1.0, 2, -9]]]])).tolist() == [[[[4, 2, -9]]]]
