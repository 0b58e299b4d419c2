"""Everything that users call, apart from training itself, on a small and a large input.

    python benchmarks/commands.py [PART...] [--repeats 3]

Each command is timed whole, as a new process, so the seconds include its imports and its exit.
For `train` and `resume` they leave out the run's own training seconds, and what remains is start-up
and shut-down. The Atari policy is barely trained, which keeps its games short.
"""

import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import chdir, closing
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

import qfleet
from measuring import count, median_and_spread, options_parser, print_table, run_qfleet
from qfleet.capacity.plan import check_env
from qfleet.monitoring.history import History
from qfleet.runs.folder import RunFolder
from qfleet.settings.sources import load_config
from qfleet_actors.actor import Actor
from qfleet_actors.envs import make_env
from qfleet_core import config_text
from qfleet_core.networks import build_network
from qfleet_core.weights import get_weights

COURIER = Path(__file__).resolve().parents[1] / "examples/own_environment/config.yaml"
CARTPOLE = ["cartpole", "stop.env_steps=1000"]
ATARI = [
    "dqn",
    "env.id=ALE/SpaceInvaders-v5",
    "replay.capacity=50000",
    "replay.warmup_transitions=1000",
    "replay.samples_per_insert=0.1",
    "eval.episodes=1",
]
SHORT_ATARI = [*ATARI, "stop.env_steps=2000"]
WEEK_SECONDS = 7 * 86_400
GRID_SIDE = 200

Case = tuple[str, Callable[[], float]]
"""A label, and what measures it once."""
folders = (f"run-{number}" for number in itertools.count())


def seconds_of(*arguments: object) -> float:
    started = time.perf_counter()
    run_qfleet(*arguments)
    return time.perf_counter() - started


def command(*arguments: object) -> Callable[[], float]:
    return partial(seconds_of, *arguments)


def overhead_of(*arguments: str) -> float:
    """The seconds of `train` that are not training."""
    seconds = seconds_of("train", *arguments, "--out", run := next(folders))
    return seconds - qfleet.read_status(run).train_seconds


@cache
def cartpole_run() -> str:
    return qfleet.train("cartpole", out="cartpole", serial=True, progress=False).run


@cache
def atari_run() -> str:
    preset, *overrides = SHORT_ATARI
    return qfleet.train(preset, overrides, out="atari", serial=True, progress=False).run


@cache
def long_runs() -> str:
    """Five seeds of a week each, with every row that training would record and made-up scores."""
    for seed in range(5):
        folder, rng = RunFolder(f"week/seed-{seed}"), np.random.default_rng(seed)
        folder.write("config.yaml", config_text.dump(load_config("apex", {"seed": seed})).encode())
        history, status = History(folder, epoch=1), qfleet.read_status(atari_run())
        for row, seconds in enumerate(range(31, WEEK_SECONDS, 31), 1):
            score = 40 * (seconds / WEEK_SECONDS) ** 0.5 - 21 + rng.normal()
            fields = {
                "state": "running",
                "train_seconds": float(seconds),
                "env_steps": 10_000 * seconds,
                "evaluations": row // 10,
                "train_score": score - 1,
                "last_eval_score": score,
            }
            history.add(status.model_copy(update=fields))
            if row % 100 == 0:
                history.flush()
        history.flush()
        folder.write_status(status.model_copy(update=fields | {"state": "finished"}))
    return "week"


def start() -> Iterator[Case]:
    yield "`--help`", command("--help")
    yield "`status`", command("status", cartpole_run())
    yield "`check`, CartPole, timing for 2 × 0.5 s", command("check", "cartpole", "--seconds", 0.5)
    yield "`check`, Atari, timing for 2 × 0.5 s", command("check", *ATARI, "--seconds", 0.5)


def train() -> Iterator[Case]:
    for name, settings in (("CartPole", CARTPOLE), ("Atari", SHORT_ATARI)):
        yield f"`train` less training, {name}", partial(overhead_of, *settings)
        yield f"`train --serial` less training, {name}", partial(overhead_of, *settings, "--serial")


def resume() -> Iterator[Case]:
    """benchmarks/checkpoint.py resumes a million transitions."""

    def resumed() -> float:
        before = qfleet.read_status(run)
        more = f"stop.env_steps={before.env_steps + 1000}"
        seconds = seconds_of("train", *ATARI, more, "--out", run)
        return seconds - (qfleet.read_status(run).train_seconds - before.train_seconds)

    run_qfleet("train", *SHORT_ATARI, "--serial", "--out", run := next(folders))
    yield "`train` less training, Atari, resumed", resumed


def evaluate() -> Iterator[Case]:
    for name, run, episodes in (("CartPole", cartpole_run(), 1000), ("Atari", atari_run(), 30)):
        yield f"`eval`, {name}, 1 episode", command("eval", run, "--episodes", 1)
        yield f"`eval`, {name}, {episodes:,} episodes", command("eval", run, "--episodes", episodes)


def act() -> Iterator[Case]:
    def calls(run: str) -> float:
        policy = qfleet.load_policy(run)
        with qfleet.make_env(run) as env:
            observation, _ = env.reset(seed=0)
        started = time.perf_counter()
        for _ in range(1000):
            policy.act(observation)
        return time.perf_counter() - started

    yield "`load_policy(...).act` 1,000 times, CartPole", partial(calls, cartpole_run())
    yield "`load_policy(...).act` 1,000 times, Atari", partial(calls, atari_run())


def solve() -> Iterator[Case]:
    def q_learning(env_id: str) -> float:
        return seconds_of("solve", env_id, "--method", "q-learning", "--out", next(folders))

    rows = ["." * (GRID_SIDE - 1) + "+", *["." * GRID_SIDE] * (GRID_SIDE - 2)]
    layout = f"env.kwargs.layout={[*rows, 'S' + '.' * (GRID_SIDE - 1)]}"
    yield "`solve`, FrozenLake", command("solve", "FrozenLake-v1")
    yield (
        f"`solve`, a grid of {GRID_SIDE**2:,} states",
        command("solve", "qfleet.worlds:Grid4x3-v0", layout),
    )
    yield "`solve` by Q-learning, Taxi", partial(q_learning, "Taxi-v4")


def report() -> Iterator[Case]:
    yield "`report`, CartPole", command("report", cartpole_run())
    yield "`report`, 5 seeds of a week each", command("report", long_runs())


def export() -> Iterator[Case]:
    for name, run in (("CartPole", cartpole_run()), ("Atari", atari_run())):
        yield f"`export`, {name}", command("export", run, "--out", "policy.onnx")


def play() -> Iterator[Case]:
    for name, run in (("CartPole", cartpole_run()), ("Atari", atari_run())):
        yield f"`play --video`, {name}", command("play", run, "--video", "episode.mp4")


def rate(step: Callable[[], int], seconds: float = 0.4) -> float:
    step()
    steps, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds:
        steps += step()
    return steps / elapsed


def collection_row(name: str, preset: str, overrides: list[str], repeats: int) -> list[str]:
    """One environment playing at random, against an actor: its network, packets and all."""
    config = load_config(preset, overrides)
    spec, rng = check_env(config).spec, np.random.default_rng(0)
    with make_env(config.env) as env, closing(Actor(config, spec, 0)) as actor:
        actor.load(get_weights(build_network(config.network, spec), 0))
        _, info = env.reset(seed=0)

        def step_alone() -> int:
            nonlocal info
            for action in rng.integers(spec.actions, size=100).tolist():
                while spec.masked and not info["action_mask"][action]:
                    action = (action + 1) % spec.actions
                _, _, terminated, truncated, info = env.step(action + spec.first_action)
                if terminated or truncated:
                    _, info = env.reset()
            return 100

        def step_to_a_packet() -> int:
            return len(next(filter(None, iter(actor.step, ...))).transitions)

        alone, acting = zip(
            *((rate(step_alone), rate(step_to_a_packet)) for _ in range(repeats)), strict=True
        )
    share = statistics.median(acting) / statistics.median(alone)
    return [name, median_and_spread(alone), median_and_spread(acting), f"{share:.0%}"]


def print_collection(repeats: int) -> None:
    worlds = [
        ("CartPole", "cartpole", []),
        ("Acrobot", "acrobot", []),
        ("Taxi: Discrete, masks", "vector", ["env.id=Taxi-v4"]),
        ("Courier: Dict, masks", str(COURIER), []),
        *[("MinAtar Seaquest", "minatar", ["env.id=MinAtar/Seaquest-v1"])]
        * bool(find_spec("minatar")),
        ("Atari Q*bert", "dqn", ["env.id=ALE/Qbert-v5"]),
    ]
    print_table(
        ["Env steps a second, one core", "Environment alone", "One actor", "Share"],
        (collection_row(*world, repeats) for world in worlds),
    )


PARTS = {
    "start": start,
    "train": train,
    "resume": resume,
    "eval": evaluate,
    "act": act,
    "solve": solve,
    "report": report,
    "export": export,
    "play": play,
}


def main() -> None:
    names = [*PARTS, "collect"]
    parser = options_parser(__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(names)}")
    parser.add_argument("--repeats", type=count, default=3)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(names):
        parser.error(f"{unknown.pop()} should be one of {', '.join(names)}")
    wanted = options.parts or names
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        if timed := [PARTS[name] for name in wanted if name in PARTS]:
            print_table(
                ["Command", "Seconds"],
                (
                    [label, median_and_spread([once() for _ in range(options.repeats)], ".2f")]
                    for part in timed
                    for label, once in part()
                ),
            )
        if "collect" in wanted:
            print_collection(options.repeats)


if __name__ == "__main__":
    main()
