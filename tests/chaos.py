"""Kills and freezes the parts of a run on a three-node Ray cluster, then has it learn a new rule.

The test suite strikes once in most ways. For the long version, with a table of recovery times:

    python tests/chaos.py --kills 100
"""

import argparse
import os
import random
import signal
import statistics
import tempfile
import threading
import time
from collections import defaultdict
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import psutil

from qfleet.fleets.on_ray.session import LOCAL_SWITCHES

os.environ.update(LOCAL_SWITCHES)

import qfleet
import quiz
from qfleet.runs.boards.redis import RedisServer
from running import Trainer, alive, cluster, pids
from servers import PASSWORD, redis_server, wait_for

LONGEST_STALL_SECONDS = 60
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


def pid_of(node, name):
    return node.all_processes[name][0].process.pid


class Watch(threading.Thread):
    """Reads the status all the time, as a user's script would."""

    def __init__(self):
        super().__init__(daemon=True)
        self.longest_stall, self.over = 0.0, threading.Event()

    def run(self):
        counts, since = None, time.monotonic()
        while not self.over.wait(0.25):
            with suppress(qfleet.BadInputError):
                status = qfleet.read_status("run")
                if status.state != "running" or (status.env_steps, status.updates) != counts:
                    counts, since = (status.env_steps, status.updates), time.monotonic()
                self.longest_stall = max(self.longest_stall, time.monotonic() - since)


class Havoc:
    """Each strike returns once the run is whole again and training, with the seconds it took."""

    def __init__(self, redis, arguments, env, agents=True):
        self.redis, self.arguments, self.env, self.agents = redis, arguments, env, agents
        self.rng, self.learners, self.output = random.Random(0), set(), ""
        self.stack = ExitStack()
        self.strikes = {
            **{role: partial(self.hit, role, signal.SIGKILL) for role in ROLES},
            **{f"frozen {role}": partial(self.hit, role, signal.SIGSTOP) for role in ROLES},
            "redis": self.restart_redis,
            "node": partial(self.hit_node, signal.SIGKILL, whole_node=True),
            "frozen node": partial(self.hit_node, signal.SIGSTOP, whole_node=True),
            "raylet": partial(self.hit_node, signal.SIGKILL),
            "frozen raylet": partial(self.hit_node, signal.SIGSTOP),
            "head's raylet": partial(self.hit_head, "raylet", signal.SIGKILL),
            "frozen head's raylet": partial(self.hit_head, "raylet", signal.SIGSTOP),
            "GCS": partial(self.hit_head, "gcs_server", signal.SIGKILL),
            "frozen GCS": partial(self.hit_head, "gcs_server", signal.SIGSTOP),
        }

    def launch(self):
        nodes = {"num_cpus": 0}, {"num_cpus": 1}, {"num_cpus": 1}
        self.nodes = self.stack.enter_context(cluster(*nodes, agents=self.agents))
        line = [*self.arguments, "--address", self.nodes.address]
        trainer = Trainer("run", *line, program=[quiz.__file__], env=self.env)
        self.trainer = self.stack.enter_context(trainer)
        self.training(lambda status: status.checkpoint_age_seconds and status.updates > 50)
        return self.training(lambda s: whole(s) and s.checkpoint_age_seconds < s.train_seconds - 3)

    def training(self, condition=lambda status: True):
        then = self.trainer.until(lambda status: not status.recovering and condition(status))
        now = self.trainer.until(
            lambda status: status.updates > then.updates and status.env_steps > then.env_steps
        )
        assert now.replay_size <= now.env_steps
        self.learners.update(pids(now, "learner"))
        return now

    def hit(self, role, number):
        before = self.trainer.until(whole)
        victim = psutil.Process(self.rng.choice(pids(before, role)))
        victim.send_signal(number)
        struck = time.time()
        if number == signal.SIGSTOP:
            shown = self.trainer.until(
                lambda s: any(p.silent and p.pid == victim.pid for p in s.processes)
            )
            assert role != "actor" or shown.actors < 2 == shown.actors + shown.actors_silent
        status = self.training(lambda s: whole(s) and victim.pid not in pids(s, role))
        assert status.restarts[role] > before.restarts.get(role, 0)
        if role in ("learner", "replay"):
            assert status.restored_updates
            assert status.replay_size > 200
        wait_for(lambda: not alive(victim))
        return status.time - struck

    def hit_node(self, number, whole_node=False):
        """A worker node goes, and a new one comes later. It is the learner's, if that is on one."""
        before = self.trainer.until(whole)
        workers = {pid_of(node, "raylet"): node for node in self.nodes.worker_nodes}
        victims = pids(before, "learner") + pids(before, "actor")
        victim = next(pid for pid in victims if psutil.Process(pid).ppid() in workers)
        raylet = psutil.Process(psutil.Process(victim).ppid())
        family = [raylet, *raylet.children(recursive=True)]
        signal_all(family if whole_node else [raylet], number)
        struck = time.time()
        status = self.training(
            lambda s: s.actors == 1 and s.missing and victim not in [p.pid for p in s.processes]
        )
        self.trainer.until(lambda status: "1 are missing" in (status.missing or ""))
        signal_all(family, signal.SIGKILL)
        self.nodes.remove_node(workers[raylet.pid], allow_graceful=False)
        self.nodes.add_node(num_cpus=1)
        self.training(lambda status: whole(status) and status.missing is None)
        return status.time - struck

    def hit_head(self, name, number):
        """The trainer must end with exit code 1. Then this starts it again, as schedulers do."""
        before = self.trainer.until(whole)
        os.kill(pid_of(self.nodes.head_node, name), number)
        struck = time.time()
        assert self.trainer.exit_code() == 1, self.trainer.output
        ended, failed = time.time(), qfleet.read_status("run")
        # Ray itself ends a process that happens to read from a dead raylet's object store.
        if (name, number, failed.state) != ("raylet", signal.SIGKILL, "lost"):
            assert failed.state == "failed"
            assert {"raylet": "raylet", "gcs_server": "GCS"}[name] in failed.reason
        self.output += self.trainer.output
        self.stack.close()
        # The learner and the replay are on a worker, so they can still be saved.
        assert self.launch().restored_updates >= before.updates * (name == "gcs_server")
        return ended - struck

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


def signal_all(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def survive(strikes, brief=False):
    """Gives the recovery times of each kind of strike, and the longest stall.

    `brief` spares the machine: the world is slow, Ray has no agents, and a freeze is seen sooner.
    """
    switch, audits = Path("switch").resolve(), Path("audits").resolve()
    seconds, watch = defaultdict(list), Watch()
    with redis_server() as redis:
        arguments = ["vector", *SETTINGS, f"env.kwargs.switch={switch}", "--redis", redis.url]
        arguments += ["env.kwargs.seconds=0.008"] * brief
        env = os.environ | {"QUIZ_AUDITS": str(audits), "QUIZ_BRIEF": "1" * brief}
        havoc = Havoc(redis, arguments, env, agents=not brief)
        try:
            havoc.launch()
            watch.start()
            for strike in strikes:
                seconds[strike].append(havoc.strikes[strike]())
                print(f"{strike}: {seconds[strike][-1]:.1f} s", flush=True)
                assert watch.longest_stall < LONGEST_STALL_SECONDS
            assert havoc.training().eval_score < PASS_MARK / 2
            switch.touch()
            assert havoc.trainer.exit_code() == 0, havoc.trainer.output
        finally:
            watch.over.set()
            havoc.stack.close()

    status = qfleet.read_status("run")
    assert status.state == "finished"
    assert qfleet.evaluate("run", episodes=100).mean >= 0.9 * quiz.LENGTH
    verdicts = [line.split() for line in audits.read_text().splitlines()]
    assert {verdict for _, verdict in verdicts} == {"right"}
    assert {int(pid) for pid, _ in verdicts} >= havoc.learners
    kept = [path.read_bytes() for path in Path("run").rglob("*") if path.is_file()]
    said = (havoc.output + havoc.trainer.output).encode()
    assert not any(PASSWORD.encode() in data for data in [*kept, said])
    return seconds, watch.longest_stall


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100, help="how many strikes (100)")
    parser.add_argument("--only", nargs="+", help="these strikes, in this order")
    options, rng = parser.parse_args(), random.Random(0)
    # Every kind twice, and the rest among those that are over in seconds.
    plan = 2 * list(Havoc(None, None, None).strikes)
    plan += rng.choices([*ROLES, "redis"], [4, 2, 4, 4, 1], k=options.kills - len(plan))
    os.environ["PYTHONPATH"] = os.pathsep.join(
        filter(None, [str(Path(__file__).parent.resolve()), os.getenv("PYTHONPATH")])
    )
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        recoveries, stall = survive(options.only or rng.sample(plan, options.kills))
    print("| Strike | Times | Median (s) | Longest (s) |\n|---|--:|--:|--:|")
    for kind, times in sorted(recoveries.items()):
        print(f"| {kind} | {len(times)} | {statistics.median(times):.1f} | {max(times):.1f} |")
    print(f"The longest stall while `running`: {stall:.1f} s")
