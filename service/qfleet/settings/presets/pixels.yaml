# A starting point for any env.id with image observations. Small images get small convolutions.
env:
  frame_stack: 4
exploration:
  epsilon: {start: 1.0, end: 0.02, env_steps: 50_000}
network:
  kind: cnn
  hidden: [256]
  layer_norm: true
replay:
  capacity: 100_000
  warmup_transitions: 2000
  samples_per_insert: 8
learner:
  n_step: 3
  batch_size: 64
  learning_rate: 3e-4
  target_period_updates: 250
eval:
  every_env_steps: 20_000
stop:
  env_steps: 1_000_000
