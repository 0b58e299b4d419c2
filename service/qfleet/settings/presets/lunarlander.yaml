# LunarLander-v3. Pass mark: 200.
preset: vector
env:
  id: LunarLander-v3
exploration:
  epsilon: {start: 1.0, end: 0.03, env_steps: 20_000}
network:
  dueling: false
replay:
  samples_per_insert: 12
learner:
  n_step: 5
  gamma: 0.995
  cut_at_new_rewards: false
  target_period_updates: 50
  learning_rate: {start: 2e-3, end: 1e-4, env_steps: 300_000}
eval:
  episodes: 50
  every_env_steps: 40_000
stop:
  score: 235
  env_steps: 500_000
