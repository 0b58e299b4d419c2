"""What the roles need to know about an environment's observations and actions."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Stored = Literal["uint8", "float32"]

_MIN_PICTURE_SIDE = 5


@dataclass(frozen=True)
class Leaf:
    """One array of an observation: all of a Box, or one entry of a Dict or Tuple."""

    path: tuple[str | int, ...]
    """The keys and indices that lead to it."""
    shape: tuple[int, ...]
    dtype: Stored
    scale: float = 1.0
    """The network multiplies it by this."""
    channels_last: bool = False
    states: tuple[tuple[int, int], ...] = ()
    """For categories, the first value of each element and how many values it takes."""

    @property
    def name(self) -> str:
        return ".".join(map(str, ("observation", *self.path)))

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    @property
    def features(self) -> int:
        """Its length once flattened, with categories one-hot."""
        return sum(count for _, count in self.states) or math.prod(self.shape)

    @property
    def is_picture(self) -> bool:
        """Whether it looks like pixels, as opposed to a small table of numbers."""
        image = self.image_shape(1)
        if image is None or min(image[1:]) < _MIN_PICTURE_SIDE:
            return False
        return self.dtype == "uint8" or len(self.shape) == 3

    def image_shape(self, stack: int) -> tuple[int, int, int] | None:
        """(channels, height, width) of a whole stack, if it can be read as an image."""
        match () if self.states else self.shape:
            case (height, width):
                return stack, height, width
            case (height, width, channels) if self.channels_last:
                return stack * channels, height, width
            case (channels, height, width):
                return stack * channels, height, width
        return None


@dataclass(frozen=True)
class Spec:
    """A frame is one observation as it is stored; the network sees the latest `stack` of them.

    A lone Box or Discrete is its own frame. Anything else is packed into a row of bytes: the float
    leaves, the byte leaves, a 1 for each forbidden action, and padding to a multiple of four.
    """

    frame_shape: tuple[int, ...]
    dtype: Stored
    stack: int
    actions: int
    first_action: int = 0
    """The environment's own number for action 0."""
    scale: float = 1.0
    channels_last: bool = False
    states: int | None = None
    """For a lone Discrete, how many values it takes. Its frame is that one number."""
    first_state: int = 0
    packed: tuple[Leaf, ...] = ()
    masked: bool = False
    """The environment gives `info["action_mask"]`."""

    @classmethod
    def of(
        cls, leaves: list[Leaf], stack: int, actions: int, first_action: int, masked: bool
    ) -> "Spec":
        common, leaf = (stack, actions, first_action), leaves[0]
        if masked or leaf.path or (leaf.states and leaf.shape):
            leaves = sorted(leaves, key=lambda each: each.dtype != "float32")
            size = sum(each.bytes for each in leaves) + masked * actions
            return cls((size + -size % 4,), "uint8", *common, packed=tuple(leaves), masked=masked)
        first_state, states = leaf.states[0] if leaf.states else (0, None)
        scaling = (leaf.scale, leaf.channels_last)
        return cls(leaf.shape, leaf.dtype, *common, *scaling, states, first_state)

    @cached_property
    def leaves(self) -> tuple[Leaf, ...]:
        states = ((self.first_state, self.states),) if self.states else ()
        lone = Leaf((), self.frame_shape, self.dtype, self.scale, self.channels_last, states)
        return self.packed or (lone,)

    @cached_property
    def places(self) -> tuple[slice, ...]:
        """The bytes of a packed frame that hold each leaf, and last those that hold the mask."""
        ends = np.cumsum([0, *(leaf.bytes for leaf in self.packed), self.actions]).tolist()
        return tuple(map(slice, ends, ends[1:]))

    @cached_property
    def images(self) -> dict[Leaf, tuple[int, int, int]]:
        """The leaves that convolutions would read, each with the shape of its stack."""
        shapes = {leaf: leaf.image_shape(self.stack) for leaf in self.leaves}
        lone = len(shapes) == 1
        return {leaf: s for leaf, s in shapes.items() if s and (lone or leaf.is_picture)}

    @cached_property
    def categories(self) -> tuple[tuple[int, int], ...]:
        """The `states` of all leaves in turn, or nothing if any leaf is not made of categories."""
        if not all(leaf.states for leaf in self.leaves):
            return ()
        return tuple(states for leaf in self.leaves for states in leaf.states)

    @property
    def stack_shape(self) -> tuple[int, ...]:
        return (self.stack, *self.frame_shape)

    @property
    def frame_bytes(self) -> int:
        return math.prod(self.frame_shape) * np.dtype(self.dtype).itemsize

    def __str__(self) -> str:
        shapes = ", ".join(f"{leaf.name} {leaf.shape}" for leaf in self.leaves)
        return f"{shapes} and {self.actions} {'masked ' * self.masked}actions"
