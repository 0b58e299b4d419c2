# Pong from pixels in minutes on two CPU cores, without sticky actions. Pass mark: 18.
env:
  id: ALE/Pong-v5
  kwargs: {repeat_action_probability: 0, img_height: 42, img_width: 42}
  frame_stack: 4
  clip_rewards: true
actors:
  count: auto
exploration:
  epsilon: {start: 1.0, end: 0.01, env_steps: 20_000}
network:
  kind: cnn
  standardise_observations: false
  scale_values: false
  convolutions: [[32, 6, 3], [32, 3, 2]]
  centre_images: true
  frame_differences: true
  hidden: [128]
  layer_norm: true
  bins: 65
replay:
  capacity: 200_000
  warmup_transitions: 5000
  samples_per_insert: 3.5
  prioritised: true
  priority_exponent: 0.5
learner:
  gamma: 0.98
  n_step: 5
  batch_size: 128
  learning_rate: 5e-4
  optimiser: muon
  weight_decay: 0.1
  double: false
  target_period_updates: 1
  target_mix: 0.03
  publish_target: true
  prefetch_batches: 16
eval:
  episodes: 5
  every_env_steps: 30_000
stop:
  score: 19
  env_steps: 1_000_000
