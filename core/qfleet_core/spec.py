"""What the roles need to know about an environment's observations and actions."""

import math
from dataclasses import dataclass, field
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
    stacked: bool = False
    """It has four axes, of which the first runs over pictures that the environment has stacked."""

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
    def has_units(self) -> bool:
        """Whether it measures something, as opposed to holding categories or bits."""
        return not self.states and (self.dtype == "float32" or self.scale != 1)

    @property
    def is_picture(self) -> bool:
        """Whether it looks like pixels, as opposed to a small table of numbers."""
        image = self.image_shape(1)
        if image is None or min(image[1:]) < _MIN_PICTURE_SIDE:
            return False
        return self.dtype == "uint8" or len(self.shape) >= 3

    def image_shape(self, stack: int) -> tuple[int, int, int] | None:
        """(channels, height, width) of a whole stack, if it can be read as an image."""
        shape = () if self.states else self.shape
        if self.stacked:
            stack, shape = stack * shape[0], shape[1:]
        match shape:
            case (height, width):
                return stack, height, width
            case (height, width, channels) if self.channels_last:
                return stack * channels, height, width
            case (channels, height, width):
                return stack * channels, height, width
        return None


@dataclass(frozen=True)
class Combinations:
    """A MultiDiscrete or MultiBinary action space. Each combination of its parts is one action."""

    shape: tuple[int, ...]
    dtype: str
    parts: tuple[tuple[int, int], ...]
    """The first value of each part, and how many values it takes."""

    @cached_property
    def choices(self) -> Array:
        """Which of its values each part takes, the last changing fastest. [actions, parts]"""
        counts = [count for _, count in self.parts]
        strides = [math.prod(counts[index + 1 :]) for index in range(len(counts))]
        choices: Array = np.arange(math.prod(counts))[:, None] // strides % counts
        return choices

    @cached_property
    def values(self) -> Array:
        """Each action as the environment takes it. [actions, *shape]"""
        values: Array = self.choices + [first for first, _ in self.parts]
        return values.astype(self.dtype).reshape(-1, *self.shape)

    @cached_property
    def mask_entries(self) -> Array:
        """Where each action's parts lie in a mask of one part after another. [actions, parts]"""
        entries: Array = self.choices + np.cumsum([0, *(count for _, count in self.parts[:-1])])
        return entries


@dataclass(frozen=True)
class Habits:
    """How an environment behaves, as a trial found. None of it changes what a network sees."""

    own_process: bool = False
    """Its instances disturb one another, change the working folder, or are slow."""
    alone: bool = False
    """Not even another process can hold a second instance."""
    global_generators: bool = False
    frames_per_step: int = 1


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
    """The environment gives an `action_mask`."""
    mask_in_observation: bool = False
    """It gives that in a Dict observation, and not in `info`."""
    stacked: bool = False
    combinations: Combinations | None = None
    habits: Habits = field(default=Habits(), compare=False)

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
        return cls(
            leaf.shape, leaf.dtype, *common, *scaling, states, first_state, stacked=leaf.stacked
        )

    @cached_property
    def leaves(self) -> tuple[Leaf, ...]:
        states = ((self.first_state, self.states),) if self.states else ()
        reading = (self.scale, self.channels_last, states, self.stacked)
        return self.packed or (Leaf((), self.frame_shape, self.dtype, *reading),)

    def action(self, index: int) -> Any:
        """What `env.step` takes for the network's output `index`."""
        if self.combinations:
            return self.combinations.values[index].copy()
        return index + self.first_action

    @property
    def mask_size(self) -> int:
        return sum(n for _, n in self.combinations.parts) if self.combinations else self.actions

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
