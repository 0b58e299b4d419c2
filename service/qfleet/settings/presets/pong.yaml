# Pong from pixels in minutes on two CPU cores, without sticky actions. Pass mark: 18.
env:
  id: ALE/Pong-v5
  kwargs: {repeat_action_probability: 0, img_height: 42, img_width: 42}
  frame_stack: 4
  clip_rewards: true
exploration:
  epsilon: {start: 1.0, end: 0.01, env_steps: 30_000}
network:
  kind: cnn
  standardise_observations: false
  scale_values: false
  convolutions: [[32, 6, 3], [32, 3, 2]]
  centre_images: true
  frame_differences: true
  hidden: [128]
  layer_norm: true
  dueling: true
replay:
  capacity: 200_000
  warmup_transitions: 8000
  samples_per_insert: 5
  prioritised: true
  priority_exponent: 0.5
learner:
  n_step: 4
  batch_size: 64
  learning_rate: 3e-4
  target_period_updates: 250
  prefetch_batches: 32
  publish_period_updates: 32
eval:
  episodes: 8
  every_env_steps: 20_000
stop:
  score: 19
  env_steps: 1_000_000
