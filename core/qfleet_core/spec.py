"""What the roles need to know about an environment's observations and actions."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True)
class Spec:
    """A frame is one observation as it is stored; the network sees the latest `stack` of them."""

    frame_shape: tuple[int, ...]
    dtype: Literal["uint8", "float32"]
    stack: int
    actions: int
    first_action: int = 0
    """The environment's own number for action 0."""
    scale: float = 1.0
    """The network multiplies its input by this."""
    channels_last: bool = False
    states: int | None = None
    """For a Discrete observation, how many values it takes. Its frame is that one number."""
    first_state: int = 0

    @property
    def stack_shape(self) -> tuple[int, ...]:
        return (self.stack, *self.frame_shape)

    @property
    def frame_bytes(self) -> int:
        return math.prod(self.frame_shape) * np.dtype(self.dtype).itemsize

    @property
    def image_shape(self) -> tuple[int, int, int] | None:
        """(channels, height, width) of a whole stack, if frames can be read as images."""
        match self.frame_shape:
            case (height, width):
                return self.stack, height, width
            case (height, width, channels) if self.channels_last:
                return self.stack * channels, height, width
            case (channels, height, width):
                return self.stack * channels, height, width
        return None
