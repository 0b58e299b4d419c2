"""A full prioritised Atari replay on one core, from sampling to updated priorities, beside cpprb.

    taskset -c 0 python benchmarks/replay.py [--peers PYTHON] [--transitions N] [--games GAME ...]

The work is the `apex` preset's: batches of 512, n = 3, both uint8 stacks, importance weights, and a
new priority for each sample. Each row runs in a new process, and its memory is that process's
growth, cache and batch included. qfleet's replay is filled with copies of one recording of random
play, each at its own address. It draws four batches a call; cpprb draws one or four, whichever is
faster. Ratios are to cpprb's fastest row for speed and to its smallest for memory.
"""

import itertools
import multiprocessing
import pickle
from statistics import median
from typing import NamedTuple

import numpy as np
import torch

from data_path import random_packets
from measuring import (
    add_peers_option,
    count,
    median_and_spread,
    options_parser,
    print_table,
    run_peer,
)
from peers.replay_meter import rates, resident_bytes
from qfleet.capacity.plan import check_env
from qfleet.settings.sources import load_config
from qfleet_core.records import Draw, Priorities
from qfleet_learner.feed import Feed
from qfleet_replay.gate import Gate
from qfleet_replay.replay import Replay

GAMES = ["Pong", "Seaquest", "MsPacman", "Qbert"]
CACHES = {"whole": 1.0, "10%": 0.1, "none": 0.0}
RECORDED_TRANSITIONS = 4000
CPPRB_STORAGE = {
    "plain": {"stack_last": False, "options": {}},
    "plain, stack last": {"stack_last": True, "options": {}},
    "`stack_compress`": {"stack_last": True, "options": {"stack_compress": ["obs", "next_obs"]}},
    # With `next_of` the next stack is the next row's, so cpprb cannot give n-step transitions.
    "`next_of` (n = 1)": {"stack_last": False, "options": {"next_of": "obs"}, "n_step": 1},
    "both (n = 1)": {
        "stack_last": True,
        "options": {"next_of": "obs", "stack_compress": "obs"},
        "n_step": 1,
    },
}


class Result(NamedTuple):
    rates: list[float]
    resident_bytes: int
    tuned_rates: list[float] | None = None
    """cpprb's, once malloc is told to keep freed memory."""


def apex(game: str, transitions: int):
    replay = {"capacity": transitions, "warmup_transitions": 0}
    return load_config("apex", {"env.id": f"ALE/{game}-v5", "replay": replay})


def filled_replay(config, recording: list[bytes]) -> tuple[Gate, Replay]:
    """A full replay of copies of some pickled packets, with priorities that vary."""
    gate, replay, rng = Gate(config), Replay(config, 10**12), np.random.default_rng(0)
    packets = map(pickle.loads, itertools.cycle(recording))
    while gate.env_steps < config.replay.capacity:
        packet = next(packets)
        packet.priorities[:] = rng.exponential(size=len(packet.priorities))
        replay.insert(packet, gate.admit(len(packet.transitions), 0))
    return gate, replay


def measure_qfleet(config, spec, recording: list[bytes], cached: float, timing: dict) -> Result:
    torch.set_num_threads(1)
    before, rng = resident_bytes(), np.random.default_rng(1)
    gate, replay = filled_replay(config, recording)
    slots = round(cached * len(replay.store.chunks))
    feed = Feed(config, spec, slots, torch.device("cpu"))

    def sample() -> int:
        gate.limiter.inserted(config.slack_samples)  # as if actors had earned the next draw
        part = replay.draw(gate.grant([replay.mass], feed.state)[0])
        samples = sum(len(batch.weights) for batch in feed.read(Draw(0, [part])))
        errors = rng.exponential(size=samples)
        replay.update_priorities(Priorities(0, part.replay_id, part.keys, errors))
        return samples

    while len(feed.state[0].held) < slots:
        sample()
    return Result(rates(sample, **timing), resident_bytes() - before)


def measure_cpprb(python: str, config, storage: dict, timing: dict) -> Result:
    replay, learner = config.replay, config.learner
    shared = {"transitions": replay.capacity, "alpha": replay.priority_exponent}
    result = run_peer(
        python,
        "cpprb_replay.py",
        storage=shared | {"n_step": learner.n_step} | storage,
        beta=replay.importance_exponent.at(0),
        call_sizes=[learner.batch_size, learner.batch_size * learner.prefetch_batches],
        **timing,
    )
    return Result(**result)


def copy_rates(config, timing: dict) -> list[float]:
    """The memory's own limit: one sequential copy of as many bytes as a batch's stacks hold."""
    size = config.learner.batch_size
    batches = np.ones((32, 2, size, config.env.frame_stack, 84, 84), np.uint8)
    sources, target = itertools.cycle(batches), np.empty_like(batches[0])

    def copy() -> int:
        target[:] = next(sources)
        return size

    return rates(copy, **timing)


def megabytes(result: Result) -> str:
    return f"{result.resident_bytes / 1e6:,.0f}"


def ratios(ours: Result, theirs: list[Result]) -> list[str]:
    if not theirs:
        return ["not measured"] * 3
    speed = median(ours.rates)
    return [
        f"{speed / max(median(each.rates) for each in theirs):.2f}",
        f"{speed / max(median(each.tuned_rates) for each in theirs):.2f}",
        f"{ours.resident_bytes / min(each.resident_bytes for each in theirs):.3f}",
    ]


def qfleet_rows(games: list[str], transitions: int, timing: dict, theirs: list[Result]):
    for game in games:
        config = apex(game, transitions)
        spec = check_env(config).spec
        recording = list(map(pickle.dumps, random_packets(config, RECORDED_TRANSITIONS)))
        for cache, share in CACHES.items():
            with multiprocessing.get_context("spawn").Pool(1) as process:
                ours = process.apply(measure_qfleet, (config, spec, recording, share, timing))
            figures = median_and_spread(ours.rates), megabytes(ours), *ratios(ours, theirs)
            yield game, cache, *figures


def main() -> None:
    parser = options_parser(__doc__)
    add_peers_option(parser)
    parser.add_argument("--transitions", type=count, default=100_000, help="the replay's capacity")
    parser.add_argument("--games", nargs="+", default=GAMES, metavar="GAME")
    parser.add_argument("--seconds", type=float, default=0.5, help="the length of each timing")
    parser.add_argument("--repeats", type=count, default=5)
    options = parser.parse_args()
    timing = {"seconds": options.seconds, "repeats": options.repeats}
    config = apex(options.games[0], options.transitions)
    torch.set_num_threads(1)

    theirs = {}
    if options.peers:
        for name, storage in CPPRB_STORAGE.items():
            theirs[name] = measure_cpprb(options.peers, config, storage, timing)
        print_table(
            ["cpprb", "Samples a second", "With malloc tuned", "MB"],
            (
                (name, *map(median_and_spread, (each.rates, each.tuned_rates)), megabytes(each))
                for name, each in theirs.items()
            ),
        )
    print_table(
        ["qfleet", "Cache", "Samples a second", "MB", "× cpprb", "× tuned cpprb", "× its memory"],
        qfleet_rows(options.games, options.transitions, timing, list(theirs.values())),
    )
    limit = median_and_spread(copy_rates(config, timing))
    print(f"One sequential copy of each batch's bytes, and nothing else: {limit} samples a second")


if __name__ == "__main__":
    main()
