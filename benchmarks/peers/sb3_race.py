"""Stable-Baselines3's DQN or PPO learning an Atari game against the clock, for benchmarks/race.py.

Both have their zoo's Atari settings, with each schedule spread over the time that they are given.
DQN's warm-up is cut from 100,000 steps to qfleet's. Prints a list of [seconds, env steps, the mean
score of the last 100 games].
"""

import json
import sys
import time
from statistics import fmean
from types import SimpleNamespace

import numpy as np
import torch
from sb3_atari import ChannelsLastBuffer, ChannelsLastCNN, Games
from stable_baselines3 import DQN, PPO


class ScoredGames(Games):
    """Keeps whole games' true scores. The agent gets clipped rewards, and an episode a life."""

    def reset(self):
        self.scores, self.running, self.lives = [], np.zeros(self.num_envs), 0
        return super().reset()

    def step_wait(self):
        stacks, rewards, terminated, truncated, info = self.games.recv()
        over = terminated | truncated
        self.running += rewards
        self.scores += self.running[over].tolist()
        self.running[over] = 0
        ended, self.lives = over | (info["lives"] < self.lives), info["lives"].copy()
        return stacks, np.sign(rewards).astype(np.float32), ended, [{} for _ in stacks]


def dqn(games: Games, policy: dict, work: SimpleNamespace) -> DQN:
    return DQN(
        "CnnPolicy",
        games,
        buffer_size=100_000,
        learning_starts=work.warmup_transitions,
        train_freq=1,
        gradient_steps=work.envs // 4,
        target_update_interval=1000,
        exploration_final_eps=0.01,
        optimize_memory_usage=True,
        replay_buffer_class=ChannelsLastBuffer,
        replay_buffer_kwargs={"handle_timeout_termination": False},
        policy_kwargs=policy,
        seed=work.seed,
        device="cpu",
    )


def ppo(games: Games, policy: dict, work: SimpleNamespace) -> PPO:
    return PPO(
        "CnnPolicy",
        games,
        n_steps=128,
        n_epochs=4,
        batch_size=256,
        learning_rate=lambda left: 2.5e-4 * left,
        clip_range=lambda left: 0.1 * left,
        ent_coef=0.01,
        policy_kwargs=policy,
        seed=work.seed,
        device="cpu",
    )


def main(work: SimpleNamespace) -> None:
    torch.set_num_threads(work.torch_threads)
    games, build = ScoredGames(work), {"DQN": dqn, "PPO": ppo}[work.algorithm]
    adam = {"fused": True} | ({"eps": 1e-5} if build is ppo else {})  # each one's default
    policy = {"features_extractor_class": ChannelsLastCNN, "optimizer_kwargs": adam}
    model, points, started = build(games, policy, work), [], time.perf_counter()

    def left() -> float:
        return max(0.0, 1 - (time.perf_counter() - started) / work.seconds)

    def go_on(*_) -> bool:
        seconds = time.perf_counter() - started
        if games.scores and (not points or seconds > points[-1][0] + 1):
            points.append([seconds, model.num_timesteps, fmean(games.scores[-100:])])
        return seconds < work.seconds

    model._update_current_progress_remaining = lambda *_: setattr(
        model, "_current_progress_remaining", left()
    )
    model.learn(10**9, callback=go_on)
    print(json.dumps(points))


if __name__ == "__main__":
    main(SimpleNamespace(**json.loads(sys.argv[1])))
