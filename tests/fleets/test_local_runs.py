"""The real command on a private Ray, as a user starts it and as the world ends it."""

import ipaddress
import json
import os
import signal
import socket
import urllib.request
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

import qfleet
from qfleet_core import archive
from running import ENDLESS, HASTY, Trainer, pids
from servers import PASSWORD


def is_loopback(address):
    ip = ipaddress.ip_address(address.ip)
    return (getattr(ip, "ipv4_mapped", None) or ip).is_loopback


def simulators(folder):
    folder.mkdir(exist_ok=True)
    return ["vector", *ENDLESS, "env.id=watched_worlds:Simulator-v0", f"env.kwargs.folder={folder}"]


def test_cartpole_is_learned_on_loopback_with_no_outside_request_and_no_set_up(command, tmp_path):
    """The product must set Ray's switches itself, so this trainer gets none of them.

    Any HTTP request that it made all the same would end at the test's own proxy.
    """
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        env = {k: v for k, v in os.environ.items() if not k.upper().startswith(("RAY_", "NO_"))}
        env |= dict.fromkeys(["HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"], url)
        with Trainer("run", "cartpole", env=env | {"HOME": str(tmp_path)}) as trainer:
            status = trainer.until(lambda status: status.state == "running")
            sockets, names = [], set()
            for process in trainer.family():
                with suppress(psutil.NoSuchProcess):
                    sockets += process.net_connections()
                    names.add(" ".join(process.cmdline()[:3]))
            assert trainer.exit_code() == 0, trainer.output
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()

    assert sum(each.status == "LISTEN" for each in sockets) >= 7
    assert all(is_loopback(end) for each in sockets for end in (each.laddr, each.raddr) if end)
    assert any("raylet" in name for name in names)
    assert not [name for name in names if "Agent" in name or "monitor.py" in name]
    assert not (tmp_path / "ray_bootstrap_config.yaml").exists()
    assert len({process.pid for process in status.processes}) == 4
    assert json.loads(command("eval", "run", "--episodes", 100, "--json").stdout)["mean"] >= 475
    final = json.loads(command("status", "run", "--json").stdout)
    assert (final["state"], final["processes"]) == ("finished", [])


@pytest.mark.slow
def test_signals_save_the_run_kill_9_loses_little_and_nothing_is_left_behind(tmp_path):
    arguments = [*simulators(tmp_path / "open"), "checkpoint.every_seconds=1000"]
    with Trainer("run", *arguments, program=HASTY) as trainer:
        shown = trainer.until(lambda status: status.updates)
        assert list((tmp_path / "open").iterdir())
        os.killpg(trainer.process.pid, signal.SIGINT)  # as a terminal sends Ctrl-C
        assert trainer.exit_code() == 130, trainer.output
    stopped = qfleet.read_status("run")
    assert stopped.state == "stopped"
    assert qfleet.load_policy("run", "latest").updates == stopped.updates >= shown.updates
    assert not list((tmp_path / "open").iterdir())
    assert "Traceback" not in trainer.output
    assert "To resume" in trainer.output

    with Trainer("run", *arguments, program=HASTY) as trainer:
        resumed = trainer.until(lambda status: status.updates > stopped.updates)
        assert resumed.restored_updates == stopped.updates
        assert resumed.replay_size >= stopped.replay_size
        trainer.process.terminate()
        assert trainer.exit_code() == 143, trainer.output
    assert not list((tmp_path / "open").iterdir())
    paths = sorted(Path("run/checkpoints").glob("*manifest*"))
    before, model_first, whole = (archive.unpack(p.read_bytes(), "")[0] for p in paths)
    assert before["updates"] < model_first["updates"] == whole["updates"]
    assert before["shards"] == model_first["shards"] != whole["shards"]

    with Trainer("run", *arguments, program=HASTY) as trainer:
        resumed = trainer.until(lambda status: status.updates > whole["updates"])
        assert resumed.restored_updates == whole["updates"]
        assert any(process.name() == "sleep" for process in trainer.family())
        trainer.process.kill()
        assert trainer.exit_code() == -signal.SIGKILL
    assert qfleet.read_status("run").state == "lost"


@pytest.mark.slow
def test_a_run_whose_raylet_dies_ends_with_exit_code_1_and_leaves_nothing():
    with Trainer("run", "cartpole", *ENDLESS, "eval.episodes=0") as trainer:
        trainer.until(lambda status: status.updates)
        next(each for each in trainer.family() if each.name() == "raylet").kill()
        assert trainer.exit_code() == 1, trainer.output
    assert not qfleet.read_status("run").live


@pytest.mark.slow
def test_a_run_is_watched_and_steered_with_only_a_redis_url_and_its_name(redis, command, tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()

    def remotely(*arguments):
        result = command(*arguments, "--redis", redis.url, cwd=elsewhere)
        assert result.returncode == 0, result.stderr
        return result.stdout

    arguments = ["vector", *ENDLESS, "env.id=watched_worlds:Chatty-v0", "--redis", redis.url]
    arguments.append("replay.samples_per_insert=1")
    with Trainer("runs/trial", *arguments, program=HASTY) as trainer:
        status = trainer.until(lambda status: status.updates)
        assert remotely("runs").split()[:2] == ["trial", "running"]
        assert json.loads(remotely("status", "trial", "--json"))["updates"] >= status.updates
        assert json.loads(remotely("eval", "trial", "--policy", "latest", "--json"))["mean"] == 5
        remotely("scale", "trial", 2)
        assert command("scale", "runs/trial", 4000).returncode == 2
        status = trainer.until(lambda status: status.actors == 2 and status.env_steps > 25_000)

        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        families = text_string_to_metric_families(opener.open(status.metrics_url).read().decode())
        values = {sample.name: sample.value for family in families for sample in family.samples}
        assert values["qfleet_env_steps_total"] >= status.env_steps

        # By now the first actor has printed more than Ray's logs may keep.
        line = " ".join(psutil.Process(psutil.Process(pids(status, "actor")[0]).ppid()).cmdline())
        logs = Path(line.split("--log_dir=")[1].split()[0])
        remotely("stop", "trial")
        assert trainer.exit_code() == 0
    files = [path for path in logs.rglob("*") if path.is_file()]
    assert 0 < max(path.stat().st_size for path in files) < 9 * 2**20
    assert not any(PASSWORD.encode() in path.read_bytes() for path in files)
    assert json.loads(remotely("status", "trial", "--json"))["state"] == "stopped"
    assert trainer.output.count("\n") < 200  # the launch check's few steps, and none of the actors'
