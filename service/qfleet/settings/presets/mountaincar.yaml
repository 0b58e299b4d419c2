# MountainCar-v0, with its own rewards. Pass mark: -110.
preset: vector
env:
  id: MountainCar-v0
exploration:
  epsilon: {start: 1.0, end: 0.02, env_steps: 10_000}
network:
  hidden: [64, 64]
  dueling: false
replay:
  capacity: 50_000
learner:
  n_step: 5
  loss: huber
  target_period_updates: 50
  learning_rate: {start: 4e-3, end: 2e-4, env_steps: 300_000}
eval:
  episodes: 100
  every_env_steps: 20_000
stop:
  score: -105
  env_steps: 400_000
