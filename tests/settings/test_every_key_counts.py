"""No setting is accepted and ignored: flipping it changes a run, or is refused."""

import functools
import json
import tempfile
from unittest import mock

import numpy as np
import pytest
import torch
from gymnasium import spaces

import qfleet
from qfleet.settings.sources import load_config
from qfleet.settings.validation import known_keys
from qfleet_actors.evaluator import Evaluator
from qfleet_learner.learner import Learner
from qfleet_learner.update import UpdateStep
from worlds import World, world


@world
class Arcade(World):
    """Random pixels, lives, and rewards beyond 1 that depend on the action."""

    observation_space = spaces.Box(0, 255, (5, 5), np.uint8)
    action_space = spaces.Discrete(3)

    def __init__(self, limit=5, masks=False):
        super().__init__(limit)
        self.masks = masks

    def play(self, action):
        return action * self.np_random.normal(1), False

    def observe(self):
        return self.np_random.integers(256, size=(5, 5), dtype=np.uint8)

    def info(self):
        return {"lives": 9 - self.steps // 2} | ({"action_mask": [1, 0, 1]} if self.masks else {})


def own_network(shape, actions, width=4):
    return torch.nn.Sequential(torch.nn.Flatten(), *map(torch.nn.LazyLinear, (width, actions)))


BASE = {
    "env.id": "Arcade-v0",
    "actors": {"envs_per_actor": 4, "chunk_steps": 4},
    "network.hidden": [8],
    "learner": {"batch_size": 8, "learning_rate": 0.05, "threads": 1, "publish_period_updates": 2},
    "eval.episodes": 2,
    "metrics.port": None,
    "stop.env_steps": 64,
    "exploration.epsilon": 0.5,
    "replay": {"warmup_transitions": 16, "samples_per_insert": 2},
    "learner.target_period_updates": 3,
}
LADDER, BOLTZMANN = {"exploration.kind": "ladder"}, {"exploration.kind": "boltzmann"}
CNN = {"network": {"kind": "cnn", "convolutions": [[2, 3, 1]]}}
IMPALA = {"network": {"kind": "impala", "impala_width": 1}, "stop.env_steps": 24}
PRIORITISED, MUNCHAUSEN = {"replay.prioritised": True}, {"learner.munchausen": True}
CLIPPED = {"id": "gymnasium.wrappers:ClipReward", "kwargs": {"max_reward": 0}}
NORMALISED = "gymnasium.wrappers:NormalizeReward"


def falling(start, end):
    return {"start": start, "end": end, "env_steps": 64}


# key: (another value, what it must change, what the key needs in order to count)
FLIPS = {
    "seed": (1, "weights", {}),
    "env.id": ("worlds:Drift-v0", "weights", {}),
    "env.kwargs": ({"limit": 3}, "weights", {}),
    "env.wrappers": (
        [{"id": "gymnasium.wrappers:TimeLimit", "kwargs": {"max_episode_steps": 2}}],
        "weights",
        {},
    ),
    "env.use_action_mask": (False, "weights", {"env.kwargs.masks": True}),
    "env.scores": ("wrapped", "scores", {"env.wrappers": [CLIPPED]}),
    "env.conventions": (1, "scores", {"env.wrappers": [NORMALISED], "env.scores": "wrapped"}),
    "network.standardise_observations": (False, "weights", {}),
    "network.scale_values": (False, "weights", {}),
    "eval.env_kwargs": ({"limit": 3}, "scores", {}),
    "network.kwargs": ({"width": 5}, "weights", {"network.kind": f"{__name__}:own_network"}),
    "env.frame_stack": (2, "weights", {}),
    "env.clip_rewards": (True, "weights", {}),
    "env.life_loss_ends_return": (True, "weights", {}),
    "exploration.kind": ("ladder", "weights", {}),
    "exploration.epsilon": (falling(0.5, 0), "weights", {}),
    "exploration.ladder_base": (0.9, "weights", LADDER),
    "exploration.ladder_exponent": (0, "weights", LADDER),
    "exploration.temperature": (falling(100, 1), "weights", BOLTZMANN),
    "network.kind": ("impala", "weights", {"stop.env_steps": 24}),
    "network.convolutions": ([[2, 3, 2]], "weights", CNN),
    "network.position_bias": (True, "weights", CNN),
    "network.residual_layers": (1, "weights", CNN),
    "network.pool_channels": (3, "weights", CNN | {"network.pool_size": 1}),
    "network.bins": (31, "weights", {"network.bins": 21}),
    "learner.optimiser": ("muon", "weights", {}),
    "learner.weight_decay": (0.5, "weights", {}),
    "learner.action_gap": (0.5, "weights", {}),
    "learner.publish_target": (True, "weights", {"learner.target_mix": 0.5}),
    "network.impala_width": (2, "weights", IMPALA),
    "network.spectral_norm": (True, "weights", IMPALA),
    "network.pool_size": (2, "weights", CNN),
    "network.centre_images": (True, "weights", CNN),
    "network.frame_differences": (True, "weights", CNN | {"env.frame_stack": 2}),
    "network.hidden": ([9], "weights", {}),
    "network.layer_norm": (True, "weights", {}),
    "network.dueling": (True, "weights", {}),
    "network.noisy": (True, "weights", {}),
    "network.quantiles": (3, "weights", {"network.quantiles": 2}),
    "replay.enabled": (False, "weights", {}),
    "replay.capacity": (32, "weights", {"actors.chunk_steps": 1}),
    "replay.warmup_transitions": (32, "weights", {}),
    "replay.samples_per_insert": (3, "weights", {}),
    "replay.prioritised": (True, "weights", {}),
    "replay.priority_exponent": (1, "weights", PRIORITISED),
    "replay.importance_exponent": (falling(0.4, 1), "weights", PRIORITISED),
    "learner.device": ("cuda", "device", {"learner.device": "cpu"}),
    "learner.threads": (2, "threads", {"stop.env_steps": 24}),
    "learner.precision": ("bfloat16", "weights", CNN | {"learner.precision": "float32"}),
    "learner.gamma": (0.5, "weights", {}),
    "learner.n_step": (2, "weights", {}),
    "learner.cut_at_new_rewards": (True, "weights", {"learner.n_step": 2}),
    "learner.batch_size": (4, "weights", {}),
    "learner.learning_rate": (falling(0.05, 0), "weights", {}),
    "learner.adam_epsilon": (0.1, "weights", {}),
    "learner.max_gradient_norm": (0.01, "weights", {}),
    "learner.loss": ("squared", "weights", {}),
    "learner.double": (False, "weights", {"stop.env_steps": 256}),
    "learner.munchausen": (True, "weights", {}),
    "learner.munchausen_temperature": (0.5, "weights", MUNCHAUSEN),
    "learner.munchausen_scale": (0.1, "weights", MUNCHAUSEN),
    "learner.target_network": (False, "weights", {"learner.double": False}),
    "learner.target_period_updates": (5, "weights", {}),
    "learner.target_mix": (0.5, "weights", {}),
    "learner.publish_period_updates": (100, "weights", {"stop.env_steps": 256}),
    "learner.prefetch_batches": (1, "draws", {}),
    "learner.cache_gb": (0, "cache_bytes", {}),
    "eval.episodes": (3, "scores", {}),
    "eval.epsilon": (1, "scores", {}),
    "eval.every_env_steps": (16, "evaluations", {}),
    "eval.max_episode_steps": (2, "scores", {}),
}


def spy(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


@functools.cache
def outcome(changes):
    """What can be seen of a tiny run."""
    changes = json.loads(changes)
    threads, update = set(), UpdateStep.__call__

    def watched(*arguments):
        threads.add(torch.get_num_threads())
        return update(*arguments)

    with (
        tempfile.TemporaryDirectory() as run,
        mock.patch.object(UpdateStep, "__call__", watched),
        spy(Learner, "train") as draws,
        spy(Evaluator, "steps") as evaluations,
    ):
        try:
            status = qfleet.train(BASE, changes, out=run, serial=True, progress=False)
        except qfleet.BadInputError as error:
            if "needs a GPU" not in str(error):
                raise
            return {"device": "refused"}
        policy = qfleet.load_policy(run, "latest")
        return {
            "weights": policy.q_values(np.full(policy.info.spec.leaves[0].shape, 200)).tolist(),
            "evaluations": evaluations.call_count,
            "scores": qfleet.evaluate(run, "latest").scores,
            "draws": draws.call_count,
            "threads": threads,
            "cache_bytes": status.cache_bytes,
            "device": status.device,
        }


def test_every_key_of_the_algorithm_has_a_case():
    sections = ("env", "exploration", "network", "replay", "learner", "eval")
    keys = {key for key in known_keys() if key.count(".") == 1 and key.split(".")[0] in sections}
    tested_elsewhere = {"replay.memory_gb", "replay.shards", "learner.cuda_graph"}
    tested_elsewhere |= {"eval.max_idle_steps"}
    tested_elsewhere |= {"env.omit", "env.own_process"}
    assert keys - tested_elsewhere == FLIPS.keys() - {"seed"}


def test_an_unchanged_config_changes_nothing():
    assert outcome("{}") == outcome('{"seed": 0}')


@pytest.mark.parametrize("key", FLIPS)
@pytest.mark.slow
def test_flipping_a_key_has_an_effect(key):
    value, seen, needs = FLIPS[key]
    assert outcome(json.dumps(needs | {key: value}))[seen] != outcome(json.dumps(needs))[seen]


@pytest.mark.parametrize("change", [{"learner.cache_gb": 0}, {"eval.every_env_steps": 16}])
def test_the_cache_and_evaluation_do_not_change_what_is_learned(change):
    assert outcome(json.dumps(change))["weights"] == outcome("{}")["weights"]


@pytest.mark.parametrize(
    ("key", "switched_off"),
    [
        *((key, {}) for key in ("exploration.ladder_base", "exploration.ladder_exponent")),
        *((key, {}) for key in ("network.impala_width", "network.spectral_norm")),
        *((key, {}) for key in ("network.convolutions", "network.pool_size")),
        *((key, {}) for key in ("replay.priority_exponent", "replay.importance_exponent")),
        *((key, {}) for key in ("learner.munchausen_temperature", "learner.munchausen_scale")),
        *((key, {}) for key in ("network.frame_differences", "learner.precision")),
        ("network.centre_images", {}),
        ("network.frame_differences", CNN),
        ("exploration.temperature", {}),
        ("network.kwargs", {}),
        ("network.residual_layers", {}),
        ("network.pool_channels", CNN),
        ("network.bins", {"network.quantiles": 2}),
        ("learner.loss", {"network.bins": 21}),
        ("learner.action_gap", MUNCHAUSEN),
        ("learner.publish_target", {"learner.target_network": False}),
        ("network.dueling", {"network.kind": "mine:Network"}),
        ("exploration.epsilon", LADDER),
        ("network.layer_norm", {"network.hidden": []}),
        ("replay.prioritised", {"replay.enabled": False}),
        ("replay.samples_per_insert", {"replay.enabled": False}),
        ("replay.warmup_transitions", {"replay.enabled": False}),
        ("learner.target_mix", {"learner.target_network": False}),
        ("learner.target_period_updates", {"learner.target_network": False}),
    ],
)
def test_a_key_that_could_do_nothing_is_refused(key, switched_off):
    with pytest.raises(qfleet.BadInputError, match=rf"{key}.* would have no effect: it needs"):
        load_config(BASE, switched_off | {key: FLIPS[key][0]})
    with pytest.raises(qfleet.BadInputError, match="would have no effect"):
        load_config({"env.id": "Arcade-v0", key: FLIPS[key][0]} | switched_off, ["seed=1"])
