"""Plays CartPole with an exported policy. It needs Gymnasium and onnxruntime, and not qfleet.

qfleet train cartpole --out runs/cartpole
qfleet export runs/cartpole --out cartpole.onnx
python examples/export_and_serve/serve.py cartpole.onnx
"""

import sys

import gymnasium as gym
import onnxruntime

session = onnxruntime.InferenceSession(sys.argv[1])
env = gym.make("CartPole-v1")
scores = []
for seed in range(10):
    observation, _ = env.reset(seed=seed)
    score, over = 0.0, False
    while not over:
        (actions,) = session.run(["action"], {"observation": observation[None]})
        observation, reward, terminated, truncated, _ = env.step(actions[0])
        score, over = score + reward, terminated or truncated
    scores.append(score)
print(f"Mean score over {len(scores)} episodes: {sum(scores) / len(scores):g}")
