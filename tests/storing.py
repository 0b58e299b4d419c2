"""The data path by hand, from actors to batches, on an environment that can be audited."""

import numpy as np
import torch

from qfleet_core.chunks import TRANSITION
from qfleet_core.records import CacheState, Draw, Packet, Request
from qfleet_learner.feed import Feed
from qfleet_replay.gate import Gate
from qfleet_replay.replay import Replay

ROOMY = 10**9


def numbered_packet(first, lengths, errors=None, sequence=1, frame_bytes=4):
    """Chunks with these many transitions. Rewards count up from `first`, and name their chunk."""
    transitions = np.zeros(sum(lengths), TRANSITION)
    transitions["chunk"] = np.repeat(np.arange(len(lengths)), lengths)
    transitions["reward"] = first + np.arange(sum(lengths))
    starts = first + np.cumsum([0, *lengths[:-1]])
    chunks = [int(start).to_bytes(frame_bytes, "little") for start in starts]
    errors = np.ones(len(transitions)) if errors is None else np.asarray(errors, float)
    return Packet(7, sequence, 0, chunks, transitions, errors)


def request(fractions, cache=None):
    cache = cache or CacheState(range(0), 0)
    return Request(np.arange(len(fractions)), np.asarray(fractions, float), 1.0, cache)


class Path:
    """A gate, its shards and a feed."""

    def __init__(self, config, spec, slots, budget=ROOMY):
        self.gate, self.feed = Gate(config), Feed(config, spec, slots, torch.device("cpu"))
        self.shards = [Replay(config, budget, index) for index in range(config.shards)]

    def insert(self, packet, shard=None):
        shard = packet.sequence % len(self.shards) if shard is None else shard
        self.shards[shard].insert(packet, self.gate.admit(len(packet.transitions), 0))

    def draw(self):
        requests = self.gate.grant([shard.mass for shard in self.shards], self.feed.state)
        return Draw(0, [self.shards[index].draw(each) for index, each in requests.items()])

    def batches(self):
        while self.gate.may_draw:
            yield from self.feed.read(self.draw())


def counter_stacks(newest, stack):
    """What a Counter shows on the step whose frame is `newest`. [B, 3] -> [B, stack, 3]"""
    expected = np.repeat(newest[:, None], stack, 1)
    expected[..., 2] += np.arange(1 - stack, 1)
    expected[expected[..., 2] < 0] = 0
    return expected


def audit(batch, lengths, n_step, gamma):
    """Checks every byte of a batch from a Counter with these episode lengths and rewards of 1."""
    stacks, following = batch.observations.numpy(), batch.next_observations.numpy()
    newest = stacks[:, -1]
    assert (newest[:, 0] > 0).all()
    left = np.take(lengths, newest[:, 1].astype(int), mode="wrap") - newest[:, 2]
    assert (left > 0).all()
    steps = np.minimum(left, n_step)
    later = newest + np.outer(steps, [0, 0, 1]).astype(np.float32)
    assert stacks.tobytes() == counter_stacks(newest, stacks.shape[1]).tobytes()
    assert following.tobytes() == counter_stacks(later, stacks.shape[1]).tobytes()
    np.testing.assert_allclose(batch.rewards, (1 - gamma**steps) / (1 - gamma), rtol=1e-5)
    np.testing.assert_allclose(batch.discounts, (left > n_step) * gamma**steps, rtol=1e-5)
