# Acrobot-v1. Pass mark: -100.
preset: vector
env:
  id: Acrobot-v1
exploration:
  epsilon: {start: 1.0, end: 0.02, env_steps: 10_000}
network:
  hidden: [64, 64]
learner:
  n_step: 5
  learning_rate: {start: 1e-3, end: 1e-4, env_steps: 150_000}
  target_period_updates: 50
eval:
  episodes: 100
  every_env_steps: 20_000
stop:
  score: -88
  env_steps: 300_000
