# Plain DQN with the Nature network (Mnih et al. 2015), for any Atari env.id.
# The optimiser is Adam, not the paper's RMSProp.
env:
  id: ALE/Pong-v5
  frame_stack: 4
  clip_rewards: true
actors:
  count: auto
exploration:
  epsilon: {start: 1.0, end: 0.01, env_steps: 1_000_000}
network:
  kind: cnn
  standardise_observations: false
  scale_values: false
  hidden: [512]
replay:
  capacity: 1_000_000
  warmup_transitions: 20_000
  samples_per_insert: 8
learner:
  double: false
  n_step: 1
  batch_size: 32
  learning_rate: 1e-4
  target_period_updates: 2000
  publish_period_updates: 64
eval:
  episodes: 10
  epsilon: 0.001
  every_env_steps: 250_000
  max_idle_steps: 2000
stop:
  env_steps: 10_000_000
