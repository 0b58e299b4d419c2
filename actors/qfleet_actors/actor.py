"""The actor role: plays with exploration and turns the play into packets."""

import math
import time
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from qfleet_actors.exploration import Explorer
from qfleet_actors.packets import PacketBuilder
from qfleet_actors.rollout import Rollout, Step, make_envs
from qfleet_core.agent import Agent
from qfleet_core.config import Config
from qfleet_core.encoding import forbidden
from qfleet_core.precision import VALUE_TOLERANCE, acting_dtype
from qfleet_core.records import ActorReport, Halved, Packet, Weights
from qfleet_core.seeds import Stream, draw_seeds, generator
from qfleet_core.spec import Array, Spec


class Actor:
    """Call `load` before the first `step`.

    `life` tells apart the actors that hold one index in turn, so that none repeats another's play.
    With `stuck_seconds` it waits for no slow reset, and gives up on a call that takes that long.
    """

    def __init__(
        self,
        config: Config,
        spec: Spec,
        index: int,
        life: tuple[int, ...] = (),
        stuck_seconds: float = math.inf,
    ) -> None:
        rng = generator(config.seed, Stream.ACTOR, index, *life)
        count = config.actors.envs_per_actor
        seeds = draw_seeds(rng, count + 1)
        self._index, self._spec = index, spec
        self._new_agent = partial(Agent, config.network, spec, count, config.actors.device)
        self._noise_seed, self._untried_dtype = int(seeds[-1]), acting_dtype(config)
        self._agent = self._new_agent(self._untried_dtype, self._noise_seed)
        self._builder = PacketBuilder(config, spec, count, sender=int(rng.integers(2**62)))
        self.explorer = Explorer(config.exploration, count, rng)
        self.explorer.place(index, config.actors.first_count)
        envs = make_envs(config.env, spec, seeds[:-1], config.actors.threads, stuck_seconds)
        self._rollout = Rollout(envs, config.env, spec, seeds[:-1])
        self._stepping: Iterator[Step | None] | None = None
        self._busy_seconds, self._steps, self._packets = 0.0, 0, 0

    def load(self, weights: Weights | Halved) -> None:
        """The first time, it tries its bfloat16 against float32, and keeps it if they agree."""
        dtype, self._untried_dtype = self._untried_dtype, torch.float32
        if dtype != torch.float32 and not self._agrees_with_float32(dtype, weights):
            self._agent = self._new_agent(torch.float32, self._noise_seed)
        self._agent.load(weights)

    def step(self) -> Packet | None:
        """Steps every environment once, or as many as it can soon, if they are slow.

        Every `chunk_steps` steps, that completes a packet.
        """
        started = time.perf_counter()
        if self._stepping is None:
            frames = self._rollout.frames
            q = self._agent.step(frames, self._rollout.first)
            actions = self.explorer.choose(q, forbidden(self._spec, frames))
            self._builder.begin_row(frames, q, actions, self._agent.version)
            self._stepping = self._rollout.stepping(actions)
        packet = None
        if step := next(self._stepping):
            packet, self._stepping = self._builder.end_row(step), None
        self._steps, self._packets = self._steps + 1, self._packets + (packet is not None)
        self._busy_seconds += time.perf_counter() - started
        return packet

    def report(self) -> ActorReport:
        done = self._busy_seconds, self._steps, self._packets
        self._busy_seconds, self._steps, self._packets = 0.0, 0, 0
        return ActorReport(self._index, self._rollout.take_scores(), self.explorer.level, *done)

    def close(self) -> None:
        self._rollout.close()

    def _agrees_with_float32(self, dtype: torch.dtype, weights: Weights | Halved) -> bool:
        def q(dtype: torch.dtype) -> Array:
            agent = self._new_agent(dtype)
            agent.load(weights)
            return agent.step(self._rollout.frames, self._rollout.first)

        wanted = q(torch.float32)
        try:
            distance = np.linalg.norm(q(dtype) - wanted)
        except RuntimeError:
            return False
        return bool(distance <= VALUE_TOLERANCE * np.linalg.norm(wanted))
