# Any Atari env.id, for the most score in a CPU second.
env:
  id: ALE/Breakout-v5
  kwargs: {img_height: 64, img_width: 64}
  frame_stack: 4
  clip_rewards: true
  life_loss_ends_return: true
actors:
  count: auto
  envs_per_actor: 32
exploration:
  epsilon: {start: 1.0, end: 0.01, env_steps: 20_000}
network:
  kind: cnn
  standardise_observations: false
  scale_values: false
  convolutions: [[32, 8, 4], [32, 3, 2]]
  position_bias: true
  residual_layers: 2
  pool_channels: 96
  pool_size: 1
  centre_images: true
  frame_differences: true
  hidden: [128]
  layer_norm: true
  dueling: true
  bins: 65
replay:
  capacity: 1_000_000
  warmup_transitions: 5000
  samples_per_insert: 4
  prioritised: true
  priority_exponent: 0.5
learner:
  gamma: 0.98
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
  publish_period_updates: 16
  prefetch_batches: 8
eval:
  episodes: 10
  epsilon: 0.001
  every_env_steps: 500_000
  max_idle_steps: 2000
stop:
  env_steps: 10_000_000
