# Pong from pixels in minutes on two CPU cores, without sticky actions. Pass mark: 18.
env:
  id: ALE/Pong-v5
  kwargs: {repeat_action_probability: 0}
  frame_stack: 4
  clip_rewards: true
exploration:
  epsilon: {start: 1.0, end: 0.01, env_steps: 40_000}
network:
  kind: cnn
  convolutions: [[16, 8, 4], [32, 4, 2]]
  centre_images: true
  hidden: [256]
  layer_norm: true
  dueling: true
replay:
  capacity: 200_000
  warmup_transitions: 8000
  samples_per_insert: 8
  prioritised: true
  priority_exponent: 0.5
learner:
  n_step: 3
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
