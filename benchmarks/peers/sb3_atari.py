"""Stable-Baselines3's DQN on an Atari game. benchmarks/atari.py runs it, and gives the settings.

Prints a list of [seconds, env steps, samples trained], taken after each round of updates.
"""

import json
import sys
import time
from types import SimpleNamespace

import numpy as np
import torch
from ale_py import AtariVectorEnv
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.torch_layers import NatureCNN
from stable_baselines3.common.vec_env import VecEnv


class Games(VecEnv):
    """ALE's native vector environment, which is faster than SB3's Atari wrappers."""

    def __init__(self, work: SimpleNamespace) -> None:
        self.games = games = AtariVectorEnv(
            num_envs=work.envs,
            num_threads=work.emulator_threads,
            autoreset_mode="SameStep",
            **work.ale,
        )
        super().__init__(work.envs, games.single_observation_space, games.single_action_space)

    def reset(self):
        return self.games.reset(seed=0)[0]

    def step_async(self, actions):
        self.games.send(actions)

    def step_wait(self):
        stacks, rewards, terminated, truncated, info = self.games.recv()
        ended, infos = terminated | truncated, [{} for _ in stacks]
        for index in np.flatnonzero(ended):
            infos[index]["terminal_observation"] = info["final_obs"][index]
        return stacks, rewards, ended, infos

    def get_attr(self, attr_name, indices=None):
        return [getattr(self.games, attr_name)] * self.num_envs

    close = set_attr = env_method = env_is_wrapped = None


class ChannelsLastCNN(NatureCNN):
    """The Nature network in the memory order that CPU convolutions prefer."""

    def __init__(self, *arguments, **options) -> None:
        super().__init__(*arguments, **options)
        self.to(memory_format=torch.channels_last)


class Bfloat16CNN(ChannelsLastCNN):
    """SB3 has no setting for mixed precision. This patches in what qfleet does."""

    def forward(self, observations):
        with torch.autocast("cpu", torch.bfloat16):
            return super().forward(observations).float()


class ChannelsLastBuffer(ReplayBuffer):
    """Puts sampled stacks in that order too, while they are still bytes."""

    def to_torch(self, array, copy=True):
        if array.ndim != 4:
            return super().to_torch(array, copy)
        return torch.from_numpy(array).contiguous(memory_format=torch.channels_last)


class Trace(BaseCallback):
    """Notes the counters, and ends training `seconds` after the first update."""

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self.seconds, self.points = seconds, []

    def _on_rollout_start(self) -> None:
        if samples := self.model._n_updates * self.model.batch_size:
            self.points.append([time.perf_counter(), self.model.num_timesteps, samples])

    def _on_step(self) -> bool:
        return not self.points or self.points[-1][0] - self.points[0][0] < self.seconds


def main(work: SimpleNamespace) -> None:
    torch.set_num_threads(work.torch_threads)
    model = DQN(
        "CnnPolicy",
        Games(work),
        learning_rate=work.learning_rate,
        buffer_size=work.capacity,
        learning_starts=work.warmup_transitions,
        batch_size=work.batch_size,
        train_freq=work.batch_size // work.envs,
        gradient_steps=work.samples_per_insert,
        target_update_interval=work.target_period_env_steps,
        exploration_initial_eps=work.epsilon,
        exploration_final_eps=work.epsilon,
        max_grad_norm=work.max_gradient_norm,
        optimize_memory_usage=True,
        replay_buffer_class=ChannelsLastBuffer,
        replay_buffer_kwargs={"handle_timeout_termination": False},
        policy_kwargs={
            "features_extractor_class": Bfloat16CNN if work.bfloat16 else ChannelsLastCNN,
            "optimizer_kwargs": {"eps": work.adam_epsilon, "fused": True},
        },
        seed=0,
        device="cpu",
    )
    trace = Trace(work.seconds)
    model.learn(10**9, trace)
    print(json.dumps(trace.points))


if __name__ == "__main__":
    main(SimpleNamespace(**json.loads(sys.argv[1])))
