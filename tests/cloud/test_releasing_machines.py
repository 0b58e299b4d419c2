"""deploy/release.sh, with stand-ins for every command that it runs."""

import fnmatch
import json
import re
import runpy
import shlex
import subprocess
import time
from contextlib import nullcontext
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from unittest import mock

import psutil
import pytest
import yaml
from ray.autoscaler._private.aws.config import DEFAULT_RAY_IAM_ROLE, DEFAULT_RAY_INSTANCE_PROFILE
from ray.scripts.scripts import cli
from ray_head import ROOT

from qfleet.cloud import jobs
from servers import free_port, http_server, silent_server

DEPLOY = ROOT / "deploy"
PAGE = (ROOT / "docs/cloud.md").read_text()
WORKERS, HEAD = "ray down -y --workers-only", "ray down -y"
SHUTDOWN = "sudo shutdown -h now"


def release(failing="", on_a_head=True):
    """The commands that it runs after its wait. Nothing but stand-ins is on its PATH."""
    home = Path.cwd()
    (calls := home / "calls").touch()
    for name in ("python", "ray", "sleep", "sudo"):
        Path(name).write_text(
            f'#!/bin/sh\necho {name} "$@" >>calls\n[ "$FAILING" != "{name} $3" ]\n'
        )
        Path(name).chmod(0o755)
    if on_a_head:
        Path("ray_bootstrap_key.pem").touch()
    env = {"PATH": str(home), "HOME": str(home), "FAILING": failing}
    subprocess.run(["/bin/sh", DEPLOY / "release.sh"], env=env)
    return calls.read_text().replace(f" {home}/ray_bootstrap_config.yaml", "").splitlines()[1:]


@pytest.mark.parametrize(
    ("case", "commands"),
    [
        ({}, ["ray stop", WORKERS, HEAD, SHUTDOWN]),
        ({"failing": "ray --workers-only"}, ["ray stop", *[WORKERS, "sleep 60"] * 5, SHUTDOWN]),
        ({"failing": "python "}, []),
        ({"on_a_head": False}, []),
    ],
)
def test_workers_go_before_the_head_and_only_after_the_wait(case, commands):
    assert release(**case) == commands


@pytest.fixture
def script():
    return runpy.run_path(str(DEPLOY / "wait_until_idle.py"))


@pytest.mark.parametrize("dashboard", ["gone", "hung"])
@pytest.mark.parametrize(
    ("process", "busy"),
    [
        ("/venv/bin/python -m qfleet train pong.yaml", True),
        ("/venv/bin/python /venv/bin/qfleet train pong.yaml", True),
        ("ray::JobSupervisor.run", True),
        ("/venv/bin/python /venv/bin/qfleet status train", False),
        ("python qfleet/deploy/wait_until_idle.py", False),
        ("", False),
    ],
)
def test_without_an_answer_from_ray_only_a_job_on_the_head_keeps_the_machines(
    script, monkeypatch, dashboard, process, busy
):
    monkeypatch.setattr(jobs, "_ANSWER_SECONDS", 0.05)
    running = [mock.Mock(info={"cmdline": process.split() or None})]
    monkeypatch.setattr(psutil, "process_iter", lambda _: running)
    gone = nullcontext(f"http://127.0.0.1:{free_port()}")
    with gone if dashboard == "gone" else silent_server() as address:
        assert script["has_a_job"](address) == busy


@pytest.mark.parametrize("option", ["--minutes=0", "--check"])
@pytest.mark.parametrize("code", [401, 403])
def test_a_refused_token_ends_the_wait_with_an_error(script, monkeypatch, capsys, option, code):
    class Refuser(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(code)

    with http_server(Refuser) as address:
        monkeypatch.setattr("sys.argv", ["wait_until_idle.py", option, f"--address={address}"])
        with pytest.raises(SystemExit, match="2"):
            script["main"]()
    assert "wants the cluster's token" in capsys.readouterr().err


def test_the_wait_outlasts_a_short_gap_between_jobs(script, monkeypatch):
    naps = []
    clock = mock.Mock(time, sleep=naps.append, monotonic=lambda: sum(naps))
    monkeypatch.setitem(script["wait_until_idle"].__globals__, "time", clock)
    script["wait_until_idle"](lambda: sum(naps) in (9, 18), idle_seconds=10)
    assert sum(naps) == 28


def test_ray_has_every_command_and_option_that_the_script_and_the_page_use():
    text = PAGE + (DEPLOY / "release.sh").read_text()
    lines = re.findall(r"(?:^ *|&& )ray ([^&#\n]+)", text, re.MULTILINE)
    assert len(lines) > 5
    for name, *arguments in map(shlex.split, lines):
        cli.commands[name].make_context(name, arguments)  # parses, and runs nothing


def test_the_aws_head_may_look_up_its_workers_image_and_its_own_profile():
    statements = json.loads((DEPLOY / "aws-head-policy.json").read_text())["Statement"]
    allowed = {each["Action"]: each["Resource"] for each in statements}
    config = yaml.safe_load((DEPLOY / "aws.yaml").read_text())
    image = config["available_node_types"]["cpu"]["node_config"]["ImageId"]
    parameter = image.replace("resolve:ssm:", "arn:aws:ssm:us-west-2::parameter")
    assert fnmatch.fnmatch(parameter, allowed["ssm:GetParameters"])
    assert allowed["iam:GetInstanceProfile"].endswith(f"/{DEFAULT_RAY_INSTANCE_PROFILE}")
    assert f"--role-name {DEFAULT_RAY_IAM_ROLE} " in PAGE
