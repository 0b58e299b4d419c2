import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from qfleet_core.config import Config
from qfleet_core.errors import DivergedError
from qfleet_core.records import CacheState, Priorities
from qfleet_replay import snapshots
from qfleet_replay.gate import Gate
from qfleet_replay.replay import Replay
from storing import ROOMY, numbered_packet, request


def configure(learner=None, stop=None, **replay):
    return Config(
        env={"id": "none"},
        actors={"envs_per_actor": 1},
        replay={"warmup_transitions": 0, "priority_exponent": 1} | replay,
        learner=learner or {},
        stop=stop or {},
    )


def test_a_priority_for_an_overwritten_slot_is_dropped_and_counted():
    replay = Replay(configure(capacity=4, prioritised=True), ROOMY)
    replay.insert(numbered_packet(0, [2, 2]))
    part = replay.draw(request([0.1, 0.9]))
    replay.insert(numbered_packet(4, [2]))
    replay.update_priorities(Priorities(0, part.replay_id, part.keys, np.array([1000.0, 5.0])))
    assert replay.stale_priorities == 1
    assert replay.mass == pytest.approx(1 + 5 + 1 + 1, abs=1e-4)


def test_a_priority_from_before_a_restart_is_dropped_and_counted():
    old, new = (Replay(configure(prioritised=True), ROOMY) for _ in "12")
    for replay in (old, new):
        replay.insert(numbered_packet(0, [4]))
    part = old.draw(request([0.5]))
    new.update_priorities(Priorities(0, part.replay_id, part.keys, np.array([1000.0])))
    assert (new.stale_priorities, round(new.mass)) == (1, 4)


def test_a_retried_packet_is_claimed_once():
    replay = Replay(configure(), ROOMY)
    claims = [replay.claim(numbered_packet(0, [1], sequence=n)) for n in (1, 1, 2, 1, 2, 5)]
    assert claims == [True, False, True, False, False, True]


def test_a_nan_priority_names_its_source_and_changes_nothing():
    replay = Replay(configure(prioritised=True), ROOMY)
    replay.insert(numbered_packet(0, [2]))
    part = replay.draw(request([0.1, 0.9]))
    with pytest.raises(DivergedError, match="an actor"):
        replay.insert(numbered_packet(2, [2], [1, np.nan]))
    with pytest.raises(DivergedError, match="the learner"):
        replay.update_priorities(Priorities(0, part.replay_id, part.keys, np.array([9, np.inf])))
    assert (replay.store.keys, len(replay.store.chunks), round(replay.mass)) == (range(2), 1, 2)


def test_a_snapshot_is_of_its_own_moment_however_late_it_is_packed(monkeypatch):
    monkeypatch.setattr(snapshots, "SEGMENT_BYTES", 200)
    config = configure(capacity=30, prioritised=True)
    replay, restored = Replay(config, ROOMY), Replay(config, ROOMY)
    replay.insert(numbered_packet(0, [4] * 9, np.arange(36)))
    files = snapshots.snapshot(replay, 0)
    replay.insert(numbered_packet(36, [5] * 8))
    files = list(files)
    for file in files:
        snapshots.load(restored, file.data)
    assert len(files) > 3
    assert restored.store.get(np.arange(6, 36))["reward"].tolist() == list(range(6, 36))
    assert restored.priorities.get_run(restored.store.keys).tolist() == list(
        np.arange(6, 36) + 1e-6
    )


@given(
    ratio=st.sampled_from([0.01, 0.7, 1, 16]),
    batch=st.integers(1, 600),
    prefetch=st.integers(1, 8),
    warmup=st.integers(0, 300),
    moves=st.lists(st.tuples(st.booleans(), st.integers(1, 900)), max_size=60),
)
def test_the_gate_never_shuts_both_sides_and_ends_exactly(ratio, batch, prefetch, warmup, moves):
    learner = {"batch_size": batch, "prefetch_batches": prefetch}
    gate = Gate(
        configure(learner, {"env_steps": 1000}, samples_per_insert=ratio, warmup_transitions=warmup)
    )
    moves, samples = iter(moves), 0
    while not gate.exhausted:
        assert gate.may_insert or gate.may_draw
        prefers_insert, size = next(moves, (False, 100))
        if gate.may_insert and (prefers_insert or not gate.may_draw):
            gate.admit(size, 0)
        else:
            samples += len(gate.grant([1.0], [None])[0].places)
        earned = ratio * max(0, gate.env_steps - warmup)
        assert 0 <= earned - samples < batch * prefetch + ratio * 900
    assert gate.env_steps == 1000
    assert samples == ratio * (1000 - warmup) // batch * batch


def test_a_restore_gives_no_credit_and_an_empty_replay_refills_first():
    gate = Gate(configure({"batch_size": 8}, warmup_transitions=100, samples_per_insert=8))
    gate.resume(env_steps=1_000_000, stored=5000, sampler_state=None)
    assert gate.limiter.credit == 0
    gate.resume(env_steps=1_000_000, stored=0, sampler_state=None)
    gate.admit(100, 0)
    assert not gate.may_draw
    gate.admit(1, 0)
    assert gate.limiter.batches_allowed == 1


def test_shards_whose_priorities_differ_100_to_1_are_sampled_as_one_replay():
    learner = {"batch_size": 64, "prefetch_batches": 200}
    config = configure(learner, prioritised=True, shards=3, samples_per_insert=100_000)
    gate, shards = Gate(config), [Replay(config, ROOMY, index) for index in range(3)]
    errors = np.array([100, 200, 300, 1, 2, 3, 4, 5])
    shards[0].insert(numbered_packet(0, [3], errors[:3]))
    shards[2].insert(numbered_packet(3, [5], errors[3:]))
    gate.admit(8, 0)
    counts = np.zeros(8)
    for _ in range(20):
        requests = gate.grant([shard.mass for shard in shards], [CacheState(range(0), 0)] * 3)
        parts = [shards[index].draw(each) for index, each in requests.items()]
        assert sorted(np.concatenate([part.places for part in parts])) == list(range(64 * 200))
        for part in parts:
            numbers = part.transitions["reward"].astype(int)
            np.testing.assert_allclose(part.probabilities, errors[numbers] / 615, rtol=1e-5)
            counts += np.bincount(numbers, minlength=8)
    assert chisquare(counts, errors / 615 * counts.sum()).pvalue > 0.01
