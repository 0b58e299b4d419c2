"""RLlib's DQN on an Atari game. benchmarks/atari.py runs it, and gives the settings.

Prints a list of [seconds, env steps, samples trained], taken after each training iteration.
"""

import json
import os
import sys
import tempfile
import time
from types import SimpleNamespace
from unittest import mock

# Ray reads these on import. They keep it on loopback, and stop its reports and uploads.
os.environ.update(
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_USAGE_STATS_REPORT_URL="disabled",
    RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",
    no_grpc_proxy="127.0.0.1",
)

import gymnasium as gym
import numpy as np
import ray
import torch
from ale_py import AtariVectorEnv
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.dqn.torch.default_dqn_torch_rl_module import DefaultDQNTorchRLModule
from ray.rllib.algorithms.dqn.torch.dqn_torch_learner import DQNTorchLearner
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.tune import register_env

NATURE_NETWORK = DefaultModelConfig(
    conv_filters=[[32, 8, 4, "valid"], [64, 4, 2, "valid"], [64, 3, 1, "valid"]],
    head_fcnet_hiddens=[512],
)


class Games(gym.vector.VectorObservationWrapper):
    """ALE's native vector environment, which is faster than RLlib's wrappers, channels last."""

    def __init__(self, options: dict) -> None:
        super().__init__(AtariVectorEnv(**options))
        stack, *frame = self.env.single_observation_space.shape
        space = gym.spaces.Box(0, 255, (*frame, stack), np.uint8)
        self.single_observation_space = space
        self.observation_space = gym.vector.utils.batch_space(space, self.num_envs)

    def observations(self, stacks):
        return np.stack(list(stacks.swapaxes(0, 1)), axis=-1)


class ByteModule(DefaultDQNTorchRLModule):
    """Scales pixels in the network, so that the replay holds bytes and not floats."""

    def _qf_forward_helper(self, batch, encoder, head):
        return super()._qf_forward_helper({"obs": batch["obs"].float().div_(255)}, encoder, head)


class FusedLearner(DQNTorchLearner):
    """Fused Adam, on weights in the memory order that CPU convolutions prefer."""

    def configure_optimizers_for_module(self, module_id, config=None):
        module = self.module[module_id].to(memory_format=torch.channels_last)
        parameters = self.get_parameters(module)
        self.register_optimizer(
            module_id=module_id,
            optimizer=torch.optim.Adam(parameters, eps=config.adam_epsilon, fused=True),
            params=parameters,
            lr_or_lr_schedule=config.lr,
        )


def configure(work: SimpleNamespace) -> DQNConfig:
    register_env("games", Games)
    return (
        DQNConfig()
        .environment("games", env_config={"num_threads": work.emulator_threads, **work.ale})
        .env_runners(
            num_env_runners=work.remote_runners,
            num_envs_per_env_runner=work.envs,
            gym_env_vectorize_mode="vector_entry_point",
            rollout_fragment_length=work.batch_size // work.envs,
            episodes_to_numpy=False,
        )
        .rl_module(rl_module_spec=RLModuleSpec(ByteModule), model_config=NATURE_NETWORK)
        .learners(learner_class=FusedLearner)
        .training(
            double_q=False,
            dueling=False,
            epsilon=work.epsilon,
            lr=work.learning_rate,
            adam_epsilon=work.adam_epsilon,
            grad_clip=work.max_gradient_norm,
            train_batch_size_per_learner=work.batch_size,
            # RLlib counts the local runner's steps too, although it takes none beside a remote one.
            training_intensity=work.samples_per_insert / (work.remote_runners + 1),
            target_network_update_freq=work.target_period_env_steps,
            num_steps_sampled_before_learning_starts=work.warmup_transitions,
            replay_buffer_config={"type": "EpisodeReplayBuffer", "capacity": work.capacity},
        )
        .reporting(min_time_s_per_iteration=1, min_sample_timesteps_per_iteration=0)
        .debugging(seed=0)
    )


def trace(algorithm, seconds: float) -> list[list[float]]:
    """Trains until `seconds` after the first update."""
    points = []
    while not points or points[-1][0] - points[0][0] < seconds:
        result = algorithm.train()
        if learner := result.get("learners", {}).get("default_policy"):
            steps = result["env_runners"]["num_env_steps_sampled_lifetime"]
            samples = learner["num_module_steps_trained_lifetime"]
            points.append([time.perf_counter(), int(steps), int(samples)])
    return points


def main(work: SimpleNamespace) -> None:
    torch.set_num_threads(work.torch_threads)
    with (
        tempfile.TemporaryDirectory() as logs,
        mock.patch("ray.tune.trainable.trainable.DEFAULT_STORAGE_PATH", logs),
        # The API server asks cloud metadata addresses where it is, and has no switch for that.
        mock.patch("ray._private.services.start_api_server", return_value=(None, None)),
        ray.init(
            address="local",
            num_cpus=1 + work.remote_runners,
            object_store_memory=1_000_000_000,
            include_dashboard=False,
            log_to_driver=False,
            _system_config={"enable_metrics_collection": False},
        ),
    ):
        points = trace(configure(work).build_algo(), work.seconds)
    print(json.dumps(points))


if __name__ == "__main__":
    main(SimpleNamespace(**json.loads(sys.argv[1])))
