# Any MinAtar game in 1M frames. Install MinAtar yourself: it is under the GPL.
env:
  id: MinAtar/Breakout-v1
  clip_rewards: true
actors:
  envs_per_actor: 32
  chunk_steps: 32
exploration:
  epsilon: {start: 1.0, end: 0.01, env_steps: 50_000}
network:
  kind: cnn
  standardise_observations: false
  scale_values: false
  convolutions: [[32, 3, 1]]
  position_bias: true
  residual_layers: 1
  pool_channels: 64
  pool_size: 1
  hidden: [128]
  layer_norm: true
  dueling: true
  bins: 65
replay:
  capacity: 300_000
  warmup_transitions: 5000
  samples_per_insert: 2
  prioritised: true
  priority_exponent: 0.5
learner:
  n_step: 3
  batch_size: 256
  learning_rate: 5e-4
  optimiser: muon
  weight_decay: 0.1
  double: false
  action_gap: 0.7
  target_period_updates: 1
  target_mix: 0.03
  publish_target: true
eval:
  episodes: 20
  epsilon: 0.01
  every_env_steps: 250_000
  max_episode_steps: 10_000
stop:
  env_steps: 1_000_000
