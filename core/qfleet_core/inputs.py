"""From stored frames to what a network computes with, in training and in an exported graph."""

from collections.abc import Container, Sequence

import torch
from torch import Tensor, nn

from qfleet_core.config_sections import NetworkConfig
from qfleet_core.kernels import channels_last
from qfleet_core.spec import Leaf, Spec
from qfleet_core.units import Standardiser

_DIFFERENCE_GAIN = 8
"""Little of a picture changes in a step, so the changes are stretched."""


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


def with_differences(images: Tensor, stack: int) -> Tensor:
    """The change from each frame to the next, then the newest frame.

    [B, stack × channels, H, W], likewise. With channels last, a pixel's next frame lies a few
    places further on in memory, so two passes over whole rows do it all.
    """
    _, depth, height, width = images.shape
    channels, flat = depth // stack, images.permute(0, 2, 3, 1).flatten(1)
    older = torch.arange(depth, device=images.device) < depth - channels
    own = torch.where(older, -_DIFFERENCE_GAIN, 1).to(flat.dtype).repeat(height * width)
    following = (older * _DIFFERENCE_GAIN).to(flat.dtype).repeat(height * width)
    mixed = flat * own
    mixed[:, :-channels].addcmul_(flat[:, channels:], following[:-channels])
    return mixed.view(-1, height, width, depth).permute(0, 3, 1, 2)


class Reader(nn.Module):
    """Turns one leaf's stacks into floats: an image, or else a row with categories one-hot."""

    elements: Tensor
    values: Tensor
    mean: Tensor

    def __init__(self, leaf: Leaf, stack: int, as_image: bool, options: NetworkConfig) -> None:
        super().__init__()
        self._leaf = leaf
        self.image = leaf.image_shape(stack) if as_image else None
        self.shape: tuple[int, ...] = self.image or (stack * leaf.features,)
        self.dtype = torch.float32
        self._differences = options.frame_differences
        self.centred = options.centre_images and as_image
        if self.centred:
            self.register_buffer("mean", torch.zeros(leaf.shape))
        self.standardiser = None
        if options.standardise_observations and leaf.has_units:
            pixels = (-3, -2) if leaf.channels_last else (-2, -1)
            self.standardiser = Standardiser(leaf.shape, pixels * (as_image and leaf.is_picture))
        self._padded = stack > 1 and not (as_image and leaf.is_picture)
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
        if self.standardiser:
            x = self._standardised(x, self.standardiser)
        stack, x = x.shape[1], self._arranged(x)  # cheapest while the pixels are bytes
        scale = 1 if self.standardiser else leaf.scale
        centre = self.centred and not self.standardiser
        x = x.to(self.dtype, copy=centre or scale != 1)
        if centre:
            x -= self._arranged(self.mean.to(self.dtype).expand(1, stack, *leaf.shape))
        if self.image and self._differences:
            x = with_differences(x, stack)
        return x if scale == 1 else x.mul_(scale)

    def _arranged(self, x: Tensor) -> Tensor:
        if not self.image:
            return x.flatten(1)
        x = x.movedim(-1, -3) if self._leaf.channels_last else x
        return channels_last(x.reshape(-1, *self.image))

    def _standardised(self, x: Tensor, standardiser: Standardiser) -> Tensor:
        # bfloat16 holds a byte exactly, but would round away what a float varies by.
        x = x.to(self.dtype) if x.dtype == torch.uint8 else x
        standard = standardiser.forward(x, self.mean if self.centred else None)
        if self._padded:  # the zeros before an episode stay zeros, whatever the units
            older = x[:, :-1].reshape(-1, x.shape[1] - 1, self._leaf.features)
            shown = torch.cat([(older != 0).any(2), torch.ones_like(older[:, :1, 0]).bool()], 1)
            standard = standard * shown.view(-1, x.shape[1], *[1] * len(self._leaf.shape))
        return standard


class Readers(nn.ModuleList):
    """A reader for each leaf. Those in `images` are read as images."""

    def __init__(self, spec: Spec, images: Container[Leaf], options: NetworkConfig) -> None:
        self._spec = spec
        self.each = [Reader(leaf, spec.stack, leaf in images, options) for leaf in spec.leaves]
        super().__init__(self.each)

    def read(self, stacks: Stacks) -> Inputs:
        if isinstance(stacks, Inputs):
            return stacks
        pairs = zip(self.each, split(self._spec, stacks), strict=True)
        return Inputs(reader.forward(x) for reader, x in pairs)

    def centre_on(self, stacks: Tensor) -> None:
        """Takes the mean of the newest frames, since older ones may be padding."""
        for reader, x in zip(self.each, split(self._spec, stacks), strict=True):
            if reader.centred and not reader.mean.any():  # adopted weights keep their own
                reader.mean.copy_(x[:, -1].float().mean(0))

    def observe(self, stacks: Tensor, batches: int) -> None:
        """Moves the statistics toward the newest frames, which stand for so many batches."""
        for reader, x in zip(self.each, split(self._spec, stacks), strict=True):
            if reader.standardiser:
                reader.standardiser.observe(x[:, -1], batches)

    def compute_in(self, dtype: torch.dtype) -> None:
        """Layers follow the dtype of their input, up to the first dense one."""
        for reader in self.each:
            reader.dtype = dtype if reader.image else torch.float32
