"""The third-party environments of benchmarks/strangers.py, and the one way that all are scored."""

from statistics import mean

import gymnasium as gym

# name: (id, kwargs). A good bird never falls, so its flights get an end.
ENVS = {
    "highway": ("highway_env:highway-fast-v0", {}),
    "roundabout": ("highway_env:roundabout-v0", {}),
    "door-key": ("minigrid:MiniGrid-DoorKey-5x5-v0", {}),
    "lava-gap": ("minigrid:MiniGrid-LavaGapS7-v0", {}),
    "flappy-bird": ("flappy_bird_gymnasium:FlappyBird-v0", {"max_episode_steps": 1000}),
    "stocks": ("gym_anytrading:stocks-v0", {}),
}
FRESH_SEEDS = range(1_000_000, 1_000_030)


def make(name: str) -> gym.Env:
    env_id, kwargs = ENVS[name]
    return gym.make(env_id, disable_env_checker=True, **kwargs)


def has_mission(name: str) -> bool:
    """MiniGrid's observations hold a sentence, which no trainer here is given."""
    return ENVS[name][0].startswith("minigrid:")


def score(env: gym.Env, act, begin=lambda: None) -> float:
    """The mean score of `act` on the same fresh episodes. `begin` is called before each."""
    totals = []
    for seed in FRESH_SEEDS:
        (observation, _), total, over = env.reset(seed=seed), 0.0, False
        begin()
        while not over:
            observation, reward, terminated, truncated, _ = env.step(act(observation))
            total, over = total + float(reward), terminated or truncated
        totals.append(total)
    return mean(totals)
