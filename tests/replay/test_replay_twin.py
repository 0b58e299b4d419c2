"""The replay against a list that does everything the slow and obvious way."""

import itertools
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from qfleet_core.config import Config
from qfleet_core.records import CacheState, Priorities
from qfleet_replay import snapshots
from qfleet_replay.memory import table_bytes
from qfleet_replay.replay import Replay
from qfleet_replay.store import CHUNK_OVERHEAD_BYTES
from storing import numbered_packet, request

ALPHA = 0.5
errors = st.sampled_from([0.0, 1e-3, 1.0, 30.0, 1e4])


@dataclass
class Row:
    number: int
    chunk: bytes
    weight: float


class ReplayAndTwin(RuleBasedStateMachine):
    @initialize(
        capacity=st.integers(1, 37),
        prioritised=st.booleans(),
        room=st.sampled_from([700, 10**6]),
        slots=st.sampled_from([0, 1, 3, 100]),
    )
    def start(self, capacity, prioritised, room, slots):
        replay = {"capacity": capacity, "warmup_transitions": 0, "prioritised": prioritised}
        self.config = Config(
            env={"id": "none"},
            actors={"envs_per_actor": 1},
            replay=replay | {"priority_exponent": ALPHA},
        )
        self.room, self.budget = room, room + table_bytes(capacity, prioritised)
        self.replay = Replay(self.config, self.budget)
        self.rows, self.count, self.stale = [], 0, 0
        self.cache, self.cached = CacheState(range(0), slots), {}
        self.drawn, self.life, self.segments = [], 0, []

    def weight(self, error):
        return (error + 1e-6) ** ALPHA if self.config.prioritised else 1.0

    def chunk_bytes(self):
        return sum(len(chunk) + CHUNK_OVERHEAD_BYTES for chunk in {r.chunk for r in self.rows})

    @rule(
        chunks=st.lists(st.lists(errors, min_size=1, max_size=6), min_size=1, max_size=4),
        size=st.sampled_from([4, 90]),
        limit=st.none() | st.integers(1, 9),
    )
    def insert(self, chunks, size, limit):
        flat = list(itertools.chain(*chunks))
        packet = numbered_packet(self.count, list(map(len, chunks)), flat, frame_bytes=size)
        self.replay.insert(packet, limit)
        for position, error in zip(packet.transitions["chunk"][:limit], flat, strict=False):
            self.rows.append(Row(self.count, packet.chunks[position], self.weight(error)))
            self.count += 1
        self.rows = self.rows[-self.config.replay.capacity :]
        while self.chunk_bytes() > self.room:
            self.rows = [row for row in self.rows if row.chunk != self.rows[0].chunk]

    @precondition(lambda self: self.rows)
    @rule()
    def sample_the_middle_of_every_row(self):
        capacity = self.config.replay.capacity if self.config.prioritised else 10**9
        rows = sorted(self.rows, key=lambda row: row.number % capacity)
        weights = np.array([row.weight for row in rows])
        middles = (weights.cumsum() - weights / 2) / weights.sum()
        part = self.replay.draw(request(middles, self.cache))
        assert part.transitions["reward"].tolist() == [row.number for row in rows]
        if self.config.prioritised:
            np.testing.assert_allclose(part.probabilities, weights / weights.sum())

        self.cached |= enumerate(part.arrivals, part.held.stop - len(part.arrivals))
        self.cached = {number: self.cached[number] for number in part.held}
        self.cache = self.cache._replace(held=part.held)
        assert len(part.held) <= self.cache.slots
        assert not self.cached.keys() & part.misses.keys()
        reachable = self.cached | part.misses
        assert [reachable[n] for n in part.transitions["chunk"]] == [row.chunk for row in rows]
        self.drawn.append((part, self.life))

    @precondition(lambda self: self.drawn and self.config.prioritised)
    @rule(data=st.data())
    def update_priorities_late(self, data):
        part, life = data.draw(st.sampled_from(self.drawn))
        picks = data.draw(
            st.lists(st.tuples(st.integers(0, len(part.keys) - 1), errors), max_size=6)
        )
        at, new = np.array([i for i, _ in picks], int), np.array([e for _, e in picks])
        self.replay.update_priorities(Priorities(0, part.replay_id, part.keys[at], new))
        live = {row.number: row for row in self.rows if life == self.life}
        for number, error in zip(part.transitions["reward"][at].tolist(), new, strict=True):
            if number in live:
                live[number].weight = self.weight(error)
            else:
                self.stale += 1

    @rule(restart=st.booleans())
    def checkpoint(self, restart):
        saved_keys = self.segments[-1].keys.stop if self.segments else 0
        *new, state = snapshots.snapshot(self.replay, saved_keys)
        self.segments = [s for s in self.segments + new if s.keys.stop > state.keys.start]
        if restart:
            self.replay, self.life = Replay(self.config, self.budget), self.life + 1
            self.cache, self.cached = self.cache._replace(held=range(0)), {}
            for file in [*self.segments, state]:
                snapshots.load(self.replay, file.data)

    @invariant()
    def totals_agree(self):
        report = self.replay.report()
        assert (report.replay_size, report.stale_priorities) == (len(self.rows), self.stale)
        assert report.replay_bytes == self.budget - self.room + self.chunk_bytes() <= self.budget
        assert self.replay.mass == pytest.approx(sum(row.weight for row in self.rows))


TestReplayMatchesItsNaiveTwin = ReplayAndTwin.TestCase
TestReplayMatchesItsNaiveTwin.settings = settings(max_examples=120, stateful_step_count=30)
