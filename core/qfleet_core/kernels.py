"""Quicker ways to do two things that torch's usual kernels do slowly on a CPU."""

import torch
from torch import Tensor
from torch.nn import functional

_ONEDNN_WEIGHTS, _ONEDNN_ROWS = 2**16, 8
"""Below either of these, handing a product to oneDNN costs more than it saves."""


def _runs_on_cpu(x: Tensor) -> bool:
    return x.is_cpu and not torch.compiler.is_exporting()


def channels_last(images: Tensor) -> Tensor:
    """The same [B, C, H, W], with each pixel's channels side by side in memory.

    Shuffling C groups of one long pixel is that transposition, and its kernel is vectorised.
    """
    if not (_runs_on_cpu(images) and images.is_contiguous()):
        return images.contiguous(memory_format=torch.channels_last)
    batch, channels, height, width = images.shape
    pixel = images.view(batch, 1, 1, -1).permute(0, 3, 1, 2)
    shuffled = torch.native_channel_shuffle(pixel, channels)
    return shuffled.reshape(batch, height, width, channels).permute(0, 3, 1, 2)


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """x Wᵀ + b in the dtype of x. On AMD processors oneDNN has twice the float32 rate of MKL."""
    if x.dtype != torch.float32:
        return functional.linear(x, weight.to(x.dtype), bias.to(x.dtype))
    if weight.numel() >= _ONEDNN_WEIGHTS and _runs_on_cpu(x) and len(x) >= _ONEDNN_ROWS:
        return functional.linear(x.to_mkldnn(), weight, bias).to_dense()
    return functional.linear(x, weight, bias)
