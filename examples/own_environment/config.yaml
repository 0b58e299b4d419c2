# qfleet train examples/own_environment/config.yaml --out runs/courier
preset: vector
env:
  id: courier:Courier # the class Courier in courier.py, beside this file
  kwargs: {side: 3}
  wrappers:
    - {id: "gymnasium.wrappers:TimeLimit", kwargs: {max_episode_steps: 30}}
exploration:
  epsilon: {start: 1.0, end: 0.1, env_steps: 5_000}
network:
  hidden: [64, 64]
learner:
  gamma: 0.9
eval:
  env_kwargs: {far_start: true} # judged from the hardest corner
  every_env_steps: 2_000
  episodes: 50
stop:
  score: 0.85 # a perfect courier scores 0.9
  env_steps: 100_000
