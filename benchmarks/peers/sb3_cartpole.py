"""Stable-Baselines3's DQN on CartPole. benchmarks/cartpole.py runs it, and gives the settings.

Prints the best evaluation's score, and the env steps and seconds that training took.
"""

import json
import sys
import time
from types import SimpleNamespace

import torch
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import EvalCallback, StopTrainingOnRewardThreshold
from stable_baselines3.common.env_util import make_vec_env

# CartPole-v1 in hyperparams/dqn.yml of RL Baselines3 Zoo.
ZOO_ENV_STEPS = 50_000
ZOO = {
    "learning_rate": 2.3e-3,
    "batch_size": 64,
    "buffer_size": 100_000,
    "learning_starts": 1000,
    "gamma": 0.99,
    "target_update_interval": 10,
    "train_freq": 256,
    "gradient_steps": 128,
    "exploration_fraction": 0.16,
    "exploration_final_eps": 0.04,
}


def main(work: SimpleNamespace) -> None:
    torch.set_num_threads(work.torch_threads)
    network = {"net_arch": [256, 256], "optimizer_kwargs": {"fused": True}}
    model = DQN(
        "MlpPolicy", "CartPole-v1", **ZOO, policy_kwargs=network, seed=work.seed, device="cpu"
    )
    evaluation = EvalCallback(
        # All episodes at once, so that an evaluation costs at most 500 forward passes.
        make_vec_env("CartPole-v1", work.episodes, seed=10_000 + work.seed * work.episodes),
        callback_on_new_best=StopTrainingOnRewardThreshold(work.pass_mark),
        n_eval_episodes=work.episodes,
        eval_freq=work.every_env_steps,
        verbose=0,
    )
    started = time.perf_counter()
    model.learn(ZOO_ENV_STEPS, evaluation)
    result = {
        "score": float(evaluation.best_mean_reward),
        "env_steps": model.num_timesteps,
        "train_seconds": time.perf_counter() - started,
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main(SimpleNamespace(**json.loads(sys.argv[1])))
