"""From stored frames to what a network computes with, in training and in an exported graph."""

import torch
from torch import Tensor, nn

from qfleet_core.spec import Leaf, Spec

Stacks = Tensor | list[Tensor]
"""[B, stack, *frame] as stored, or already split into [B, stack, *leaf] for each leaf."""


def split(spec: Spec, stacks: Stacks) -> list[Tensor]:
    """Views of each leaf."""
    if isinstance(stacks, list):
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

    def __init__(self, leaf: Leaf, stack: int, as_image: bool) -> None:
        super().__init__()
        self._leaf = leaf
        self.image = leaf.image_shape(stack) if as_image else None
        self.shape: tuple[int, ...] = self.image or (stack * leaf.features,)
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
        if self.image:
            x = (x.movedim(-1, 2) if leaf.channels_last else x).reshape(-1, *self.image)
            x = x.contiguous(memory_format=torch.channels_last)  # while the pixels are still bytes
        else:
            x = x.flatten(1)
        return x.float() if leaf.scale == 1 else x.to(torch.float32, copy=True).mul_(leaf.scale)
