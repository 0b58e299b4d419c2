# A starting point for any env.id with vector or Discrete observations.
exploration:
  epsilon: {start: 1.0, end: 0.05, env_steps: 20_000}
network:
  kind: mlp
  hidden: [128, 128]
  layer_norm: true
replay:
  capacity: 100_000
  warmup_transitions: 1000
  samples_per_insert: 16
learner:
  n_step: 3
  batch_size: 128
  learning_rate: 1e-3
  target_period_updates: 50
  prefetch_batches: 16
stop:
  env_steps: 200_000
