"""The agent: frames and episode starts in, Q-values out.

`blank_memory` and `advance` alone say what is remembered from step to step. Actors, evaluation and
policies run them through `Agent`, and an exported graph is traced from them.
"""

import copy
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from qfleet_core.config_sections import NetworkConfig
from qfleet_core.networks import QNetwork, build_network
from qfleet_core.records import Halved, Weights
from qfleet_core.saved_policy import TableInfo
from qfleet_core.spec import Array, Spec
from qfleet_core.table import QTable
from qfleet_core.weights import set_weights

Memory = dict[str, Tensor]
"""Parts by name, each [E, ...]. They are zero when an episode starts, and never change in place."""


def blank_memory(spec: Spec, frames: Tensor) -> Memory:
    """For frames of this shape and type. `history` has the earlier ones, oldest first."""
    history = frames.new_zeros(len(frames), spec.stack - 1, *frames.shape[1:])
    return {"history": history} if spec.stack > 1 else {}


def advance(q: Callable[[Tensor], Tensor], frames: Tensor, memory: Memory) -> tuple[Tensor, Memory]:
    """One step, as a pure function. [E, *frame] -> [E, actions], and the next step's memory"""
    if "history" not in memory:
        return q(frames.unsqueeze(1)), memory
    stacks = torch.cat([memory["history"], frames.unsqueeze(1)], 1)
    return q(stacks), {"history": stacks.narrow(1, 1, stacks.shape[1] - 1)}


class Agent:
    """Follows `envs` episodes, by the weights last loaded. Its `network` normalises what it reads.

    `dtype` is what convolutions compute in. Noisy layers are on only with a `noise_seed`.
    """

    def __init__(
        self,
        config: NetworkConfig | TableInfo,
        spec: Spec,
        envs: int,
        device: str = "cpu",
        dtype: torch.dtype = torch.float32,
        noise_seed: int | None = None,
    ) -> None:
        if isinstance(config, TableInfo):
            network: nn.Module = QTable(spec, config.bins)
        else:
            network = build_network(config.model_copy(update={"spectral_norm": False}), spec)
        if isinstance(network, QNetwork):
            network.act_in(dtype)
        self.network, self.version = network.to(device).eval().requires_grad_(False), 0
        noise = None if noise_seed is None else torch.Generator(device).manual_seed(noise_seed)
        self._q = partial(self.network, noise=noise)
        moved = partial(torch.as_tensor, device=device)
        self._tensor = torch.from_numpy if device == "cpu" else moved  # the first is quicker
        frames = np.zeros((envs, *spec.frame_shape), spec.dtype)
        self._memory = blank_memory(spec, self._tensor(frames))

    def load(self, weights: Weights | Halved) -> None:
        set_weights(self.network, weights, fold=isinstance(self.network, QNetwork))
        self.version = weights.version

    def step(self, frames: Array, first: Array, rows: list[int] | None = None) -> Array:
        """Q-values for each environment's newest frame. `first` marks those that begin an episode.

        Given `rows`, only those take a step. [E, *frame], [E] -> [E or rows, actions]
        """
        memory = self._memory
        with torch.inference_mode():
            if memory and np.count_nonzero(first):
                starts = self._tensor(first.nonzero()[0])
                memory = {name: x.index_fill(0, starts, 0) for name, x in memory.items()}
            if rows is None:
                q, self._memory = advance(self._q, self._tensor(frames), memory)
            else:
                index = self._tensor(np.array(rows))
                own = {name: x.index_select(0, index) for name, x in memory.items()}
                q, own = advance(self._q, self._tensor(frames[rows]), own)
                self._memory = {name: memory[name].index_copy(0, index, own[name]) for name in own}
        return q.cpu().numpy()

    def fork(self, history: Array | None = None) -> "Agent":
        """One that shares the network and remembers apart, perhaps given its earlier frames."""
        fork = copy.copy(self)
        if history is not None:
            fork._memory = self._memory | {"history": self._tensor(history)}
        return fork
