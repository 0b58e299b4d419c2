"""Steps to the pass mark in other units, with only the environment's id as the config.

python benchmarks/units.py

Each run is serial, with the defaults that its id picks. It stops at the first evaluation that
reaches the mark, and its policy is then scored on 100 fresh episodes, in the original units.
"""

import tempfile
from statistics import mean

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import TransformObservation, TransformReward

import qfleet
from measuring import count, options_parser, print_table

MARKS = {"CartPole-v1": 475, "Acrobot-v1": -100, "LunarLander-v3": 200}
PAYS = (1, 1e-4, 1e4)


def in_other_units(name: str, pay: float) -> gym.Env:
    """Rewards times `pay`. Features times 0.001 to 1,000, after a shift of 10 to 100 either way."""
    env, rng = gym.make(name, disable_env_checker=True), np.random.default_rng(int(pay > 1))
    (size,) = env.observation_space.shape
    gains = 10 ** rng.permutation(np.linspace(-3, 3, size))
    shifts = rng.uniform(10, 100, size) * rng.choice([-1, 1], size)
    space = gym.spaces.Box(-np.inf, np.inf, (size,))
    env = TransformObservation(env, lambda x: ((x + shifts) * gains).astype(np.float32), space)
    return TransformReward(env, lambda reward: reward * pay)


def registered(name: str, pay: float) -> str:
    if pay == 1:
        return name
    env_id, kwargs = f"Pay{pay:g}-{name}", {"name": name, "pay": pay}
    gym.register(env_id, in_other_units, reward_threshold=MARKS[name] * pay, kwargs=kwargs)
    return env_id


def train(env_id: str, seed: int, pay: float) -> tuple[int, float, bool]:
    with tempfile.TemporaryDirectory() as run:
        status = qfleet.train(env_id, {"seed": seed}, out=run, serial=True, progress=False)
        fresh = qfleet.evaluate(run, episodes=100).mean / pay
    return status.env_steps, fresh, "stop.score" in status.reason


def rows(names: list[str], seeds: int):
    for name in names:
        plain = None
        for pay in PAYS:
            env_id = registered(name, pay)
            steps, fresh, reached = zip(*(train(env_id, s, pay) for s in range(seeds)), strict=True)
            plain = plain or mean(steps)
            each = ", ".join(f"{count / 1000:.0f}" for count in steps)
            scores = ", ".join(f"{score:.0f}" for score in fresh)
            figures = (f"{mean(steps) / 1000:.0f} ({each})", f"{mean(steps) / plain:.2f}", scores)
            yield name, f"{pay:g}", f"{sum(reached)} of {seeds}", *figures


def main() -> None:
    parser = options_parser(__doc__)
    parser.add_argument("--envs", nargs="+", choices=MARKS, default=list(MARKS), help="which (all)")
    parser.add_argument("--seeds", type=count, default=5, help="how many seeds, from 0 (5)")
    options = parser.parse_args()
    header = [
        "Environment",
        "Rewards times",
        "Reached",
        "Steps, thousands",
        "Ratio",
        "Fresh scores",
    ]
    print_table(header, rows(options.envs, options.seeds))


if __name__ == "__main__":
    main()
