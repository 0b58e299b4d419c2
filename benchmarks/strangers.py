"""Environments that qfleet was not tuned on, beside Stable-Baselines3, all at their defaults.

python benchmarks/strangers.py --peers .peers/bin/python --out strangers

Both Pythons need benchmarks/peers/environments.txt. Each trainer gets the same training time, and
each policy the same 30 fresh episodes. qfleet's is the one that `qfleet.load_policy` gives, at half
the time and at the end. Every run's result is kept in --out, and the same command does the rest.
"""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import mean

import qfleet
from measuring import add_peers_option, count, kept, options_parser, print_table, run_peer
from peers import third_party

PEER_ALGORITHMS = ("DQN", "PPO")


def train_qfleet(env: str, seed: int, seconds: float) -> dict:
    env_id, kwargs = third_party.ENVS[env]
    settings = {"env.kwargs": kwargs, "seed": seed}
    settings |= {"stop": {"seconds": seconds, "env_steps": None, "score": None}}
    settings |= {"env.omit": ["mission"]} if third_party.has_mission(env) else {}
    policies = {}

    def keep(status: qfleet.Status) -> None:
        if seconds / 2 - 5 < status.train_seconds <= seconds / 2:
            policies["half_score"] = qfleet.load_policy(status.run)

    with tempfile.TemporaryDirectory() as run:
        status = qfleet.train(env_id, settings, out=run, callback=keep, progress=False)
        policies["score"] = qfleet.load_policy(run)
    world = third_party.make(env)
    scores = {name: third_party.score(world, p.act, p.reset) for name, p in policies.items()}
    return scores | {"env_steps": status.env_steps}


def cell(runs: list[dict], key: str = "score") -> str:
    scores = [run[key] for run in runs]
    return f"{mean(scores):.4g} ({', '.join(f'{score:.3g}' for score in scores)})"


def rows(options, trainers: dict) -> Iterator[list[str]]:
    for env in options.envs:
        runs = {
            name: [
                kept(
                    options.out / f"{env}-{name}-{options.seconds:g}s-{seed}.json",
                    partial(train, env=env, seed=seed, seconds=options.seconds),
                )
                for seed in range(options.seeds)
            ]
            for name, train in trainers.items()
        }
        ours = runs.pop("qfleet")
        row = [env, *map(cell, runs.values()), cell(ours, "half_score"), cell(ours)]
        if runs:
            better = max(mean(run["score"] for run in each) for each in runs.values())
            row.append("yes" if mean(run["half_score"] for run in ours) >= better else "no")
        yield row


def main() -> None:
    parser = options_parser(__doc__)
    add_peers_option(parser)
    names = list(third_party.ENVS)
    parser.add_argument("--envs", nargs="+", choices=names, default=names, help="which (all)")
    parser.add_argument("--seeds", type=count, default=3, help="how many seeds, from 0 (3)")
    parser.add_argument("--seconds", type=count, default=120, help="training time a run (120)")
    parser.add_argument("--out", type=Path, required=True, help="the folder for results")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)

    peers = {
        name: partial(run_peer, options.peers, "sb3_strangers.py", algorithm=name)
        for name in (PEER_ALGORITHMS if options.peers else ())
    }
    header = ["Environment", *(f"SB3 {name}" for name in peers), "qfleet, half time", "qfleet"]
    header += ["Better peer reached in half the time"] * bool(peers)
    print_table(header, rows(options, peers | {"qfleet": train_qfleet}))


if __name__ == "__main__":
    main()
