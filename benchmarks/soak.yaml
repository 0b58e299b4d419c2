# Real Pong frames through a replay that fills in under a minute, at a pace that leaves cores free.
preset: apex
env:
  id: paced_worlds:Paced-v0
  kwargs: {inner: ALE/Pong-v5, seconds: 0.003}
actors: {count: 2, envs_per_actor: 8}
network: {convolutions: [[8, 8, 4], [8, 4, 2]], hidden: [64]}
replay: {capacity: 15_000, warmup_transitions: 1000, shards: 2}
learner: {batch_size: 64, threads: 1, cache_gb: 0.05}
eval: {episodes: 1, every_env_steps: 20_000}
checkpoint: {every_seconds: 10}
