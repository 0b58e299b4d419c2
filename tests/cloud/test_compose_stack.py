"""The Compose file's own commands as local processes, watched by a real Prometheus."""

import json
import re
import shutil
import subprocess
import sys
import urllib.parse
import urllib.request
from contextlib import suppress

import pytest
from ray_head import ROOT, Machine, unshared_ports
from ruamel.yaml import YAML

import qfleet
from qfleet.runs.status import METRICS
from running import SLEEPY
from servers import PASSWORD, free_port, program, wait_for

TRAIN = [
    "cartpole",
    *SLEEPY,
    "eval.every_env_steps=500",
    "learner.threads=1",
    "learner.batch_size=16",  # the gradient is first inspected after 500 updates
    "network.bins=21",
    "checkpoint.every_seconds=1",
    "cost.dollars_per_hour=36",
    "stop.dollars=100",
]
# A worker container's stand-in. `ray start --address` refuses a loopback-only cluster.
WORKER = """
import sys, time
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray.cluster_utils import Cluster
ports = dict(min_worker_port=0, max_worker_port=0, dashboard_agent_listen_port=int(sys.argv[2]))
head = RayParams(gcs_address=sys.argv[1])
cluster = Cluster()
cluster.head_node = Node(head, connect_only=True, shutdown_at_exit=False, spawn_reaper=False)
cluster.redis_address = cluster.webui_url = None
cluster.add_node(num_cpus=2, object_store_memory=100_000_000, wait=False, **ports)
time.sleep(3600)
"""


def panels():
    for file in sorted((ROOT / "deploy/grafana/dashboards").glob("*.json")):
        yield from json.loads(file.read_text())["panels"]


class Stack:
    """Reads the Compose file with loopback for hosts, free ports, and folders for volumes."""

    def __init__(self, machine):
        self.machine, home = machine, machine.home
        self.ports = {port: free_port() for port in (6379, 6380, 8265, 9090, 9465, 52365)}
        self._variables = {
            "RAY_AUTH_TOKEN": machine.token,
            "REDIS_PASSWORD": PASSWORD,
            "GRAFANA_PASSWORD": "unused",
            "TRAIN": " ".join(TRAIN),
        }
        self.services = YAML(typ="safe").load(ROOT / "docker-compose.yml")["services"]
        shutil.copytree(ROOT / "deploy/prometheus", home / "etc")
        config = home / "etc/prometheus.yml"
        config.write_text(self.local(config.read_text()).replace(": 5s", ": 1s"))

    def local(self, text):
        text = re.sub(r"\b(head|redis|discovery):(?=\d)", "127.0.0.1:", text)
        text = re.sub("|".join(map(str, self.ports)), lambda m: str(self.ports[int(m[0])]), text)
        text = text.replace("0.0.0.0", "127.0.0.1").replace("/etc/prometheus", "etc")
        text = re.sub(r"(^|=)/(runs|prometheus)", rf"\1{self.machine.home}/\2", text)
        text = re.sub("^/data$", ".", text)
        text = text.replace("--head", " ".join(["--head", *unshared_ports()]))
        variable = r"\$\{(\w+)(?::-([^}]*)|:\?[^}]*)?\}"
        return re.sub(variable, lambda match: self._variables.get(match[1], match[2]), text)

    def environment(self, name):
        return {k: self.local(v) for k, v in self.services[name].get("environment", {}).items()}

    def up(self, name, *entrypoint):
        line = [*entrypoint, *map(self.local, self.services[name]["command"])]
        return self.machine.start(name, line, **self.environment(name))

    def healthy(self, name):
        kind, *line = map(self.local, self.services[name]["healthcheck"]["test"])
        if line[0] == "wget":  # which the images have, and this machine need not
            with suppress(OSError), urllib.request.urlopen(line[-1]):
                return True
            return False
        env = self.machine.env | self.environment(name)
        result = subprocess.run(line, shell=kind == "CMD-SHELL", env=env, capture_output=True)
        return result.returncode == 0

    def query(self, expression):
        query = urllib.parse.urlencode({"query": expression})
        with urllib.request.urlopen(
            f"http://127.0.0.1:{self.ports[9090]}/api/v1/query?{query}"
        ) as r:
            return json.load(r)["data"]["result"]


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_prometheus_finds_the_stacks_run_and_every_panel_has_data():
    needed = ("promtool", "prometheus", "redis-server", "redis-cli")
    promtool, prometheus, *_ = map(program, needed)
    with Machine() as machine:
        stack = Stack(machine)
        stack.up("redis")
        wait_for(lambda: stack.healthy("redis"))
        head = stack.up("head")
        stack.up("discovery")
        stack.up("prometheus", prometheus)
        board = stack.environment("head")["QFLEET_REDIS"]

        def until(condition):
            def met():
                assert machine.all_running
                with suppress(qfleet.BadInputError):
                    return condition(status := qfleet.read_status("demo", redis=board)) and status

            return wait_for(met, 240)

        assert "2 are missing" in until(lambda status: status.missing).missing
        assert stack.healthy("head")
        assert not stack.healthy("worker")
        line = [sys.executable, "-c", WORKER, stack.local("head:6380"), stack.local("52365")]
        machine.start("worker", line, **stack.environment("worker"))
        status = until(lambda s: s.actors == 2 and s.evaluations and s.checkpoint_age_seconds)
        assert status.missing is None
        wait_for(lambda: all(map(stack.healthy, ("worker", "discovery", "prometheus"))))

        waiting = {
            target["expr"].replace("$run", "demo").replace("$__rate_interval", "1m")
            for panel in panels()
            for target in panel["targets"]
            if not panel["title"].startswith("GPU")
        }
        assert len(waiting) > 25

        def all_have_data():
            waiting.difference_update([each for each in waiting if stack.query(each)])
            return not waiting

        with suppress(AssertionError):
            wait_for(all_have_data, 90)
        assert waiting == set()

        (steps,) = stack.query("qfleet_env_steps_total")
        labels = {"instance": "demo", "run": "demo", "env": "worlds:Sleeping-v0", "job": "qfleet"}
        assert steps["metric"].items() >= labels.items()
        assert 0 < float(steps["value"][1]) <= until(bool).env_steps
        with urllib.request.urlopen(status.metrics_url) as page:
            lint = subprocess.run([promtool, "check", "metrics"], input=page.read())
        assert lint.returncode == 0
        wait_for(lambda: stack.query("qfleet_gradient_below_epsilon_ratio"), 90)
        names = {metric.name or field for field, metric in METRICS.items()}
        unknown = {f"qfleet_{name}" for name in names if "gpu" not in name} - {
            series["metric"]["__name__"].removesuffix("_total")
            for series in stack.query('{run="demo"}')
        }
        assert unknown == set()

        head.terminate()  # as `docker compose stop` does
        assert head.wait(120) == 143
        assert qfleet.read_status(machine.home / "runs/demo").state == "stopped"
        wait_for(lambda: not stack.query('up{run="demo"}'), 60)
