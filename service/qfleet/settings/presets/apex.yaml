# Ape-X (Horgan et al. 2018), for any Atari env.id.
# The optimiser is Adam, not the paper's RMSProp.
preset: dqn
actors:
  envs_per_actor: 32
  chunk_steps: 32
exploration:
  kind: ladder
network:
  dueling: true
replay:
  capacity: 2_000_000
  warmup_transitions: 50_000
  samples_per_insert: 1
  prioritised: true
  priority_exponent: 0.6
  importance_exponent: 0.4
learner:
  double: true
  n_step: 3
  loss: squared
  batch_size: 512
  learning_rate: 6.25e-5
  max_gradient_norm: 40
  target_period_updates: 2500
  publish_period_updates: 100
  prefetch_batches: 32
stop:
  env_steps: 50_000_000
