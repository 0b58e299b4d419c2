# Any MinAtar game in 1M frames. Install MinAtar yourself: it is under the GPL.
env:
  id: MinAtar/Breakout-v1
actors:
  envs_per_actor: 32
  chunk_steps: 32
exploration:
  epsilon: {start: 1.0, end: 0.01, env_steps: 100_000}
network:
  kind: cnn
  standardise_observations: false
  scale_values: false
  convolutions: [[16, 3, 1]]
  hidden: [128]
  layer_norm: true
  dueling: true
replay:
  capacity: 100_000
  warmup_transitions: 5000
  samples_per_insert: 4
  prioritised: true
learner:
  n_step: 3
  batch_size: 128
  loss: squared
  double: false
  munchausen: true
  learning_rate: {start: 2e-3, end: 2e-4, env_steps: 1_000_000}
  target_period_updates: 50
eval:
  episodes: 100
  epsilon: 0.01
  every_env_steps: 250_000
  max_episode_steps: 10_000
stop:
  env_steps: 1_000_000
