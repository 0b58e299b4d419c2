"""A token-protected head with a declared GPU, the Jobs API, and Ray's real autoscaler."""

import json
import re
import runpy
import signal
import subprocess
import urllib.request
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from ray._private.ray_constants import WORKER_PROCESS_SETUP_HOOK_ENV_VAR
from ray_head import ROOT, Machine, unshared_ports

import qfleet
from servers import PASSWORD, free_port, wait_for

HEAD_ID = "f" * 51 + "00000"  # what Ray's one-machine node provider calls the head
CONFIG = """
preset: vector
env: {id: "laptop_only:Payer-v0"}
actors: {envs_per_actor: 2}
learner: {threads: 1}
replay: {warmup_transitions: 100, samples_per_insert: 1}
eval: {episodes: 1}
stop: {env_steps: null}
"""
MODULE = """
import time
import gymnasium as gym
from gymnasium import spaces

class Payer(gym.Env):
    observation_space, action_space = spaces.Discrete(2), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        time.sleep(0.002)
        return 0, PAY, True, False, {}

gym.register("Payer-v0", Payer)
"""


def start_head(machine):
    """Starts a head that may add one node of two CPUs, and gives its Jobs API."""
    gcs, api, store = free_port(), free_port(), 100_000_000
    head = {"resources": {"CPU": 1, "GPU": 1}, "node_config": {}, "max_workers": 0}
    worker = {"resources": {"CPU": 2, "object_store_memory": store}, "node_config": {}}
    # As "external", since Ray's wheel lacks the defaults that this provider's own type name loads.
    module = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"
    provider = {"type": "external", "module": module, "gcs_address": f"127.0.0.1:{gcs}"}
    flags = ("use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check")
    commands = ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray")
    scaling = {
        "cluster_name": "test",
        "max_workers": 1,
        "provider": provider | dict.fromkeys(flags, True),
        "head_node_type": "ray.head.default",
        "available_node_types": {"ray.head.default": head, "cpu": worker | {"max_workers": 1}},
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        "file_mounts_sync_continuously": False,
        "upscaling_speed": 1.0,
        "idle_timeout_minutes": 10,
    } | {f"{name}_commands": [] for name in (*commands, "worker_start_ray")}
    (machine.home / "scaling.yaml").write_text(json.dumps(scaling))
    line = ["ray", "start", "--head", f"--port={gcs}", f"--dashboard-port={api}", "--num-cpus=1"]
    line += ["--num-gpus=1", f"--object-store-memory={store}", *unshared_ports()]
    starting = machine.start(
        "head",
        [*line, f"--autoscaling-config={machine.home / 'scaling.yaml'}"],
        RAY_AUTH_TOKEN=machine.token,
        **{WORKER_PROCESS_SETUP_HOOK_ENV_VAR: "odd_learners.disown_the_gpu"},
        RAY_FAKE_CLUSTER="1",
        AUTOSCALER_UPDATE_INTERVAL_S="1",
        # The rest is what `ray up` sets on a head.
        RAY_enable_autoscaler_v2="1",
        RAY_NODE_TYPE_NAME="ray.head.default",
        RAY_CLOUD_INSTANCE_ID=HEAD_ID,
        RAY_OVERRIDE_NODE_ID_FOR_TESTING=HEAD_ID,
    )
    assert starting.wait(180) == 0
    return f"http://127.0.0.1:{api}"


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_run_is_submitted_scaled_stopped_edited_and_resumed(command, redis):
    Path("my run.yaml").write_text(CONFIG)
    Path("laptop_only.py").write_text(MODULE.replace("PAY", "3.0"))
    Path(".env").write_text("KEY=stays-here")
    with Machine() as machine:
        address, run = start_head(machine), str(machine.home / "run")
        laptop = machine.env | {"RAY_AUTH_TOKEN": machine.token, "QFLEET_REDIS": redis.url}
        line, said = ["submit", "my run.yaml", "--address", address, "--out", run], []

        def submit(*arguments, **env):
            result = command(*line, *arguments, env=laptop | env)
            said.append(result.stdout + result.stderr)
            return result

        def api(path):
            headers = {"Authorization": f"Bearer {machine.token}"}
            with urllib.request.urlopen(urllib.request.Request(address + path, None, headers)) as r:
                return json.load(r)

        def until(condition):
            def met():
                with suppress(qfleet.BadInputError):
                    if condition(status := qfleet.read_status("run", redis=redis.url)):
                        return status
                assert api(f"/api/jobs/{job}")["status"] in ("PENDING", "RUNNING"), api(
                    f"/api/jobs/{job}/logs"
                )
                return None

            return wait_for(met, 240)

        refused = submit(RAY_AUTH_TOKEN="wrong")
        assert refused.returncode == 2
        assert "wants the cluster's token" in refused.stderr

        too_big = submit("actors.count=4", "stop.seconds=1")
        assert too_big.returncode == 2, said[-1]
        assert "can never fit" in too_big.stdout
        assert not Path(run).exists()

        with subprocess.Popen(
            ["qfleet", *line],
            env=laptop,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            # Tests that run in the background would pass on a SIGINT that is ignored.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as following:
            said.append("")
            while "Running entrypoint" not in said[-1] and (text := following.stdout.readline()):
                said[-1] += text
            following.send_signal(signal.SIGINT)
            said[-1] += following.stdout.read()
        assert following.returncode == 130, said[-1]
        (job,) = re.findall(rf"ray job stop --address {address} ([\w-]+)", said[-1])
        script = ROOT / "deploy/wait_until_idle.py"
        idle = ["python", script, "--minutes=0", f"--address={address}"]
        waiting = machine.start("waiting", idle, RAY_AUTH_TOKEN=machine.token)
        uploaded, left_out = said[-1].split("Left out:")
        assert "laptop_only.py" in uploaded
        assert ".env" in left_out
        training = until(lambda status: status.updates)
        assert training.train_score == 3
        is_a_job = runpy.run_path(str(script))["is_a_job"]
        trainer = psutil.Process(training.trainer.pid)
        family = [trainer, *trainer.parents()[:2]]  # with Ray's supervisor and the raylet
        assert [is_a_job(process.cmdline()) for process in family] == [True, True, False]

        qfleet.scale("run", 2, redis=redis.url)
        processes = until(lambda status: status.actors == 2).processes
        rows = api("/api/v0/actors?limit=1000")["data"]["result"]["result"]
        nodes = {row["pid"]: row["node_id"] for row in rows if row["state"] == "ALIVE"}
        # The head has a free CPU, and yet both actors are on the node that was added for them.
        assert {(each.role, nodes[each.pid] == HEAD_ID) for each in processes} == {
            ("learner", True),
            ("replay", True),
            ("evaluator", True),
            ("actor", False),
        }
        qfleet.scale("run", 3, redis=redis.url)
        short = until(lambda status: "autoscaler's limits" in (status.missing or ""))
        assert (short.state, short.actors) == ("running", 2)
        qfleet.scale("run", 1, redis=redis.url)

        assert waiting.poll() is None
        qfleet.stop("run", redis=redis.url)
        assert waiting.wait(120) == 0
        assert api(f"/api/jobs/{job}")["status"] == "SUCCEEDED"
        stopped = qfleet.read_status(run)
        assert (stopped.state, stopped.last_eval_score) == ("stopped", 3)

        Path("laptop_only.py").write_text(MODULE.replace("PAY", "17.0"))
        resumed = submit(f"stop.env_steps={stopped.env_steps + 300}")
        assert resumed.returncode == 0, said[-1]
        assert f"Resuming at update {stopped.updates:,}" in resumed.stdout
        assert "Finished" in resumed.stdout
        ended = qfleet.read_status(run)
        assert (ended.train_score, ended.last_eval_score) == (17, 17)

        assert not list(machine.home.rglob(".env"))
        logs = [p for p in machine.home.glob("ray/session_latest/logs/**/*") if p.is_file()]
        assert any(job in path.name for path in logs)
        texts = {str(path): path.read_text(errors="replace") for path in logs}
        texts |= {"output": "".join(said), "jobs": json.dumps(api("/api/jobs/"))}
        assert [n for n, text in texts.items() if PASSWORD in text or machine.token in text] == []
