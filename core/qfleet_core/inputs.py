"""From stored frames to what a network computes with, in training and in an exported graph."""

from collections.abc import Container, Sequence

import torch
from torch import Tensor, nn

from qfleet_core.kernels import channels_last
from qfleet_core.spec import Leaf, Spec

_MOST_GAIN = 8
"""Centring stretches an image at most this much, however little of it moves."""


class Inputs(tuple[Tensor, ...]):
    """Stacks that have been read, so that several networks can share that work."""


Stacks = Tensor | list[Tensor] | Inputs
"""[B, stack, *frame] as stored, or already split into [B, stack, *leaf] for each leaf, or read."""


def split(spec: Spec, stacks: Stacks) -> Sequence[Tensor]:
    """Views of each leaf."""
    if not isinstance(stacks, Tensor):
        return stacks
    if not spec.packed:
        return [stacks]
    return [
        stacks[..., place].view(getattr(torch, leaf.dtype)).reshape(*stacks.shape[:2], *leaf.shape)
        for leaf, place in zip(spec.packed, spec.places, strict=False)
    ]


class Reader(nn.Module):
    """Turns one leaf's stacks into floats: an image, or else a row with categories one-hot."""

    elements: Tensor
    values: Tensor
    mean: Tensor
    gain: Tensor

    def __init__(self, leaf: Leaf, stack: int, as_image: bool, centred: bool = False) -> None:
        super().__init__()
        self._leaf = leaf
        self.image = leaf.image_shape(stack) if as_image else None
        self.shape: tuple[int, ...] = self.image or (stack * leaf.features,)
        self.dtype = torch.float32
        self.centred = centred and as_image
        if self.image and self.centred:
            self.register_buffer("mean", torch.zeros(1, *self.image))
            self.register_buffer("gain", torch.tensor(leaf.scale))
        if leaf.states:
            values = [torch.arange(first, first + count) for first, count in leaf.states]
            elements = [torch.full_like(each, index) for index, each in enumerate(values)]
            self.register_buffer("values", torch.cat(values), persistent=False)
            self.register_buffer("elements", torch.cat(elements), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        """[B, stack, *leaf] -> [B, *shape]"""
        leaf = self._leaf
        if leaf.states:
            x = x.reshape(-1, x.shape[1], len(leaf.states))
            x = x if len(leaf.states) == 1 else x.index_select(2, self.elements)
            return (x == self.values).flatten(1).float()
        x = self._as_image(x) if self.image else x.flatten(1)
        if self.centred:
            return x.to(self.dtype, copy=True).sub_(self.mean.to(self.dtype)).mul_(self.gain)
        return x.to(self.dtype) if leaf.scale == 1 else x.to(self.dtype, copy=True).mul_(leaf.scale)

    def centre_on(self, stacks: Tensor) -> None:
        """Takes the mean and the spread of the newest frames, since older ones may be padding."""
        images = self._as_image(stacks[:, -1:].expand_as(stacks)).float()
        self.mean.copy_(images.mean(0))
        spread = (images - self.mean).square().mean().sqrt()
        self.gain.copy_((1 / spread).clamp_max(_MOST_GAIN * self._leaf.scale))

    def _as_image(self, x: Tensor) -> Tensor:
        assert self.image is not None
        x = (x.movedim(-1, 2) if self._leaf.channels_last else x).reshape(-1, *self.image)
        return channels_last(x)  # while the pixels are still bytes


class Readers(nn.ModuleList):
    """A reader for each leaf. Those in `images` are read as images."""

    def __init__(self, spec: Spec, images: Container[Leaf], centred: bool = False) -> None:
        self._spec = spec
        self.each = [Reader(leaf, spec.stack, leaf in images, centred) for leaf in spec.leaves]
        super().__init__(self.each)

    def read(self, stacks: Stacks) -> Inputs:
        if isinstance(stacks, Inputs):
            return stacks
        pairs = zip(self.each, split(self._spec, stacks), strict=True)
        return Inputs(reader.forward(x) for reader, x in pairs)

    def centre_on(self, stacks: Tensor) -> None:
        for reader, x in zip(self.each, split(self._spec, stacks), strict=True):
            if reader.centred and not reader.mean.any():  # adopted weights keep their own
                reader.centre_on(x)

    def compute_in(self, dtype: torch.dtype) -> None:
        """Layers follow the dtype of their input, up to the first dense one."""
        for reader in self.each:
            reader.dtype = dtype if reader.image else torch.float32
