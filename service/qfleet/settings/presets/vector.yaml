# A starting point for any env.id with vector or Discrete observations.
exploration:
  epsilon: {start: 1.0, end: 0.05, env_steps: 40_000}
network:
  kind: mlp
  hidden: [128, 128]
  layer_norm: true
  dueling: true
replay:
  capacity: 100_000
  warmup_transitions: 1000
  samples_per_insert: 16
learner:
  n_step: 3
  cut_at_new_rewards: true
  batch_size: 128
  loss: squared
  learning_rate: {start: 1e-3, end: 1e-4, env_steps: 300_000}
  target_period_updates: 32
  prefetch_batches: 16
stop:
  env_steps: 300_000
