"""Stable-Baselines3 at its defaults on a third-party environment, for benchmarks/strangers.py.

Prints the final policy's score and the env steps that it had. Its clock is the CPU time of its one
thread.
"""

import json
import sys
import time
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
from gymnasium.wrappers import DtypeObservation, FilterObservation, FlattenObservation
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from third_party import has_mission, make, score


def flat(name: str):
    env = make(name)
    if has_mission(name):
        # As floats, or PPO's buffer would round the normalised observations to whole numbers.
        env = FlattenObservation(FilterObservation(env, ["image", "direction"]))
        return DtypeObservation(env, np.float32)
    return env


def main(work: SimpleNamespace) -> None:
    torch.set_num_threads(1)
    envs = DummyVecEnv([lambda: flat(work.env)])
    if work.algorithm == "PPO":
        envs = VecNormalize(envs)
    model = {"DQN": DQN, "PPO": PPO}[work.algorithm](
        "MlpPolicy", envs, seed=work.seed, device="cpu"
    )
    started = time.process_time()

    def left() -> float:
        return 1 - (time.process_time() - started) / work.seconds

    # DQN explores for a share of its budget, which here is one of time.
    model._update_current_progress_remaining = lambda *_: setattr(
        model, "_current_progress_remaining", left()
    )
    model.learn(10**9, callback=lambda *_: left() > 0)

    def act(observation, greedy: bool) -> int:
        seen = envs.normalize_obs(observation) if work.algorithm == "PPO" else observation
        return int(model.predict(seen, deterministic=greedy)[0])

    # A greedy PPO policy can walk into a wall for ever, so it gets the better of its two ways.
    ways = (True, False) if work.algorithm == "PPO" else (True,)
    best = max(score(flat(work.env), partial(act, greedy=greedy)) for greedy in ways)
    print(json.dumps({"score": best, "env_steps": model.num_timesteps}))


if __name__ == "__main__":
    main(SimpleNamespace(**json.loads(sys.argv[1])))
