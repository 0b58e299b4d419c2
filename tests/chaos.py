"""Kills the roles of a run on a three-node Ray cluster, and then has it learn something new.

The test suite strikes once in each way. For the long version, with a table of recovery times:

    python tests/chaos.py --kills 100
"""

import argparse
import os
import random
import signal
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import psutil

from qfleet.on_ray.session import LOCAL_SWITCHES

os.environ.update(LOCAL_SWITCHES)

import qfleet
import quiz
from qfleet.boards.redis import RedisServer
from running import Trainer, cluster, pids
from servers import PASSWORD, redis_server, wait_for

ROLES = ["actor", "evaluator", "replay", "learner"]
PASS_MARK = 0.95 * quiz.LENGTH
SETTINGS = [
    "env.id=quiz:Quiz-v0",
    f"env.frame_stack={quiz.STACK}",
    "actors.count=2",
    "actors.envs_per_actor=4",
    "exploration.epsilon=0.5",
    "network.hidden=[32]",
    "replay.capacity=4000",
    "replay.warmup_transitions=200",
    "replay.samples_per_insert=8",
    "replay.prioritised=true",
    "replay.shards=2",
    f"learner.gamma={quiz.GAMMA}",
    "learner.n_step=1",
    "learner.batch_size=64",
    "learner.learning_rate=5e-3",
    "learner.cache_gb=2e-5",  # holds about half the replay, so both hits and misses are audited
    "eval.episodes=10",
    "eval.every_env_steps=1000",
    "checkpoint.every_seconds=2",
    "stop.env_steps=null",
    f"stop.score={PASS_MARK}",
]


def whole(status):
    return not status.recovering and len(status.processes) == 6


class Havoc:
    """Each strike returns once the run is whole again and training, with the seconds it took."""

    def __init__(self, trainer, nodes, redis):
        self.trainer, self.nodes, self.redis = trainer, nodes, redis
        self.rng, self.learners = random.Random(0), set()

    def training(self, condition=lambda status: True):
        then = self.trainer.until(lambda status: not status.recovering and condition(status))
        now = self.trainer.until(
            lambda status: status.updates > then.updates and status.env_steps > then.env_steps
        )
        self.learners.update(pids(now, "learner"))
        return now

    def kill(self, role):
        victim = self.rng.choice(pids(self.trainer.until(whole), role))
        os.kill(victim, signal.SIGKILL)
        struck = time.time()
        status = self.training(lambda status: whole(status) and victim not in pids(status, role))
        if role in ("learner", "replay"):
            assert status.restored_updates
            assert status.replay_size > 200
        return status.time - struck

    def remove_node(self):
        """A worker node goes, and a new one comes later. It is the learner's, if that is on one."""
        before = self.trainer.until(whole)
        workers = {n.all_processes["raylet"][0].process.pid: n for n in self.nodes.worker_nodes}
        victims = pids(before, "learner") + pids(before, "actor")
        victim = next(pid for pid in victims if psutil.Process(pid).ppid() in workers)
        raylet = psutil.Process(victim).ppid()
        for process in psutil.Process(raylet).children(recursive=True):
            process.kill()
        struck = time.time()
        self.nodes.remove_node(workers[raylet], allow_graceful=False)
        status = self.training(
            lambda s: s.actors == 1 and s.missing and victim not in [p.pid for p in s.processes]
        )
        assert "1 are missing" in status.missing
        self.nodes.add_node(num_cpus=1)
        self.training(lambda status: whole(status) and status.missing is None)
        return status.time - struck

    def restart_redis(self):
        self.redis.kill()
        self.training()
        self.training()
        self.redis.start()
        struck = time.time()
        wait_for(lambda: "run" in RedisServer(self.redis.url).runs())
        recovered = time.time()
        assert qfleet.load_policy("run", "latest", redis=self.redis.url).updates
        return recovered - struck


def survive(strikes):
    """Gives the recovery times of each kind of strike."""
    switch, audits = Path("switch").resolve(), Path("audits").resolve()
    seconds = defaultdict(list)
    with (
        redis_server() as redis,
        cluster({"num_cpus": 0}, {"num_cpus": 1}, {"num_cpus": 1}) as nodes,
    ):
        arguments = ["vector", *SETTINGS, f"env.kwargs.switch={switch}"]
        arguments += ["--address", nodes.address, "--redis", redis.url]
        env = os.environ | {"QUIZ_AUDITS": str(audits)}
        with Trainer("run", *arguments, program=[quiz.__file__], env=env) as trainer:
            havoc = Havoc(trainer, nodes, redis)
            havoc.training(lambda status: status.checkpoint_age_seconds and status.updates > 50)
            havoc.training(lambda s: s.checkpoint_age_seconds < s.train_seconds - 3)
            others = {"node": havoc.remove_node, "redis": havoc.restart_redis}
            for strike in strikes:
                seconds[strike].append(others[strike]() if strike in others else havoc.kill(strike))
                print(f"{strike}: {seconds[strike][-1]:.1f} s", flush=True)
            assert havoc.training().eval_score < PASS_MARK / 2
            switch.touch()
            assert trainer.exit_code() == 0, trainer.output

    status = qfleet.read_status("run")
    assert status.state == "finished"
    assert qfleet.evaluate("run", episodes=100).mean >= 0.9 * quiz.LENGTH
    for role in ROLES:
        assert status.restarts.get(role, 0) >= strikes.count(role)
    verdicts = [line.split() for line in audits.read_text().splitlines()]
    assert {verdict for _, verdict in verdicts} == {"right"}
    assert {int(pid) for pid, _ in verdicts} >= havoc.learners
    kept = [path.read_bytes() for path in Path("run").rglob("*") if path.is_file()]
    assert not any(PASSWORD.encode() in data for data in [*kept, trainer.output.encode()])
    return seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    plan = random.Random(0).choices(
        [*ROLES, "redis", "node"], [4, 2, 4, 4, 1, 1], k=parser.parse_args().kills
    )
    os.environ["PYTHONPATH"] = str(Path(__file__).parent.resolve())
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        recoveries = survive(plan)
    print("| Killed | Times | Median (s) | Longest (s) |\n|---|---|---|---|")
    for kind, times in sorted(recoveries.items()):
        print(f"| {kind} | {len(times)} | {statistics.median(times):.1f} | {max(times):.1f} |")
