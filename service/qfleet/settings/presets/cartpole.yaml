# CartPole-v1 in seconds. Pass mark: 475.
preset: vector
env:
  id: CartPole-v1
actors:
  chunk_steps: 8
exploration:
  epsilon: {start: 1.0, end: 0.02, env_steps: 3000}
network:
  hidden: [64, 64]
  dueling: false
replay:
  capacity: 50_000
  warmup_transitions: 500
learner:
  loss: huber
  learning_rate: 3e-3
  target_period_updates: 20
eval:
  episodes: 50
  every_env_steps: 2000
stop:
  score: 495
  env_steps: 200_000
