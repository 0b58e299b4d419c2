# Beyond The Rainbow, for any Atari env.id, on a GPU. Not trained to its published score here.
# Clark et al.'s settings, with their 64 environments spread over two actors.
# Their ε decays exponentially and is dropped halfway through; this one is linear and stays at 0.01.
preset: dqn
actors:
  count: 2
  envs_per_actor: 32
  threads: 4
  device: cuda
  gpu_fraction: 0.125
exploration:
  epsilon: {start: 1.0, end: 0.01, env_steps: 2_000_000}
network:
  kind: impala
  impala_width: 2
  spectral_norm: true
  pool_size: 6
  hidden: [512]
  dueling: true
  noisy: true
  quantiles: 8
replay:
  capacity: 1_048_576
  warmup_transitions: 200_000
  samples_per_insert: 4
  prioritised: true
  priority_exponent: 0.2
  importance_exponent: 0.45
learner:
  gamma: 0.997
  n_step: 3
  batch_size: 256
  learning_rate: 1e-4
  adam_epsilon: 1.95e-5
  double: false
  munchausen: true
  munchausen_temperature: 0.03
  munchausen_scale: 0.9
  target_period_updates: 500
  publish_period_updates: 16
  prefetch_batches: 4
stop:
  env_steps: 50_000_000
