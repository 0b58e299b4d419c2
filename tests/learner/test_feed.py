"""From actors, through the replay and the learner's cache, to batches."""

from dataclasses import replace

import numpy as np
import pytest

from acting import packets, set_up, started_actor
from qfleet_learner import feed, staging
from qfleet_learner.learner import Learner
from storing import Path, audit

LENGTHS = [1, 3, 7, 12]


def counter(settings):
    base = {
        "env.frame_stack": 4,
        "learner.n_step": 3,
        "learner.gamma": 0.9,
        "learner.batch_size": 16,
        "replay.warmup_transitions": 0,
    }
    return set_up("worlds:Counter-v0", base | settings, lengths=LENGTHS)


@pytest.fixture(params=["in place", "staged"])
def transfers(request, monkeypatch):
    """Staged transfers take a GPU's route, in small pieces, on the CPU."""
    if request.param == "staged":
        monkeypatch.setattr(staging, "writable_by_host", lambda _: False)
        monkeypatch.setattr(feed, "MAX_TRANSFER_BYTES", 300)


@pytest.mark.usefixtures("transfers")
@pytest.mark.parametrize("slots", [0, 2, 9, 200])
@pytest.mark.parametrize(
    "settings",
    [
        {"replay.capacity": 37},
        {"replay.capacity": 37, "replay.shards": 3, "replay.prioritised": True},
        {"replay.capacity": 200, "replay.shards": 2},
    ],
)
def test_each_sampled_stack_is_what_the_actor_saw_through_many_wrap_arounds(settings, slots):
    config, spec = counter(settings)
    path, names = Path(config, spec, slots), set()
    with started_actor(config, spec, 0) as one, started_actor(config, spec, 1) as other:
        for _ in range(30):
            for packet in packets(one, 9) + packets(other, 9):
                path.insert(packet)
            for batch in path.batches():
                audit(batch, LENGTHS, n_step=3, gamma=0.9)
                names |= set(batch.observations[:, -1, 0].tolist())
    assert len(names) == 4
    assert path.gate.env_steps > 4 * config.replay.capacity


def test_a_cache_that_covers_the_replay_gets_each_chunk_once():
    config, spec = counter({})
    path, sent, arrived = Path(config, spec, 1000), [], []
    with started_actor(config, spec) as actor:
        for packet in packets(actor, 200):
            path.insert(packet)
            sent += packet.chunks
            while path.gate.may_draw:
                draw = path.draw()
                list(path.feed.read(draw))
                assert not draw.parts[0].misses
                arrived += draw.parts[0].arrivals
    assert arrived == sent


@pytest.mark.usefixtures("transfers")
def test_importance_weights_span_shards_whose_priorities_differ_100_to_1():
    replay = {"prioritised": True, "shards": 2, "priority_exponent": 1, "importance_exponent": 0.5}
    config, spec = counter(
        {"replay": replay, "learner.batch_size": 512, "replay.samples_per_insert": 99}
    )
    path = Path(config, spec, 50)
    with started_actor(config, spec, 0) as loud, started_actor(config, spec, 1) as quiet:
        for shard, (actor, error) in enumerate([(loud, 100.0), (quiet, 1.0)]):
            (packet,) = packets(actor, 20)
            path.insert(replace(packet, priorities=np.full(len(packet.priorities), error)), shard)
    batch = next(path.batches())
    from_loud = batch.weights.numpy() < 0.5
    names = batch.observations[:, -1, 0].numpy()
    assert not set(names[from_loud]) & set(names[~from_loud])
    assert (~from_loud).sum() in (5, 6)  # 512 / 101
    np.testing.assert_allclose(batch.weights, np.where(from_loud, 0.1, 1.0), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.usefixtures("transfers")
def test_real_atari_stacks_survive_the_path_byte_for_byte():
    settings = {"env.frame_stack": 4, "learner.n_step": 3, "learner.batch_size": 8}
    settings |= {"replay.warmup_transitions": 0, "replay.samples_per_insert": 2}
    config, spec = set_up("ALE/Breakout-v5", settings | {"replay.capacity": 512})
    path, seen, sampled = Path(config, spec, 10), [], 0
    with started_actor(config, spec) as actor:
        actor._agent.network.register_forward_pre_hook(
            lambda _, given: seen.append([hash(stack.numpy().tobytes()) for stack in given[0]])
        )
        for _ in range(400):
            if packet := actor.step():
                path.insert(packet)
            for batch in path.batches():
                pairs = {
                    (then[env], later[env])
                    for steps in (1, 2, 3)
                    for then, later in zip(seen, seen[steps:], strict=False)
                    for env in (0, 1)
                }
                for stack, following in zip(
                    batch.observations, batch.next_observations, strict=True
                ):
                    assert (
                        hash(stack.numpy().tobytes()),
                        hash(following.numpy().tobytes()),
                    ) in pairs
                    sampled += 1
        assert actor.report().scores
    assert sampled > 1400


def test_a_draw_is_in_the_cache_before_any_of_it_is_trained_so_the_next_can_be_asked_for():
    config, spec = counter({})
    learner, path = Learner(config, spec), Path(config, spec, 200)
    with started_actor(config, spec) as actor:
        path.insert(packets(actor, 60)[0])
    learner.train(path.draw())
    assert (len(learner.feed.state[0].held) > 0, learner.step.updates) == (True, 0)
