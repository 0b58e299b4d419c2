import asyncio
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path
from unittest import mock

import pytest
from ray.job_submission import JobInfo, JobStatus, JobSubmissionClient
from typer.testing import CliRunner

from qfleet import BadInputError, TrainingError
from qfleet.cli import app, load_commands
from qfleet.cloud import jobs, upload
from servers import PASSWORD, free_port, silent_server

PRIVATE_KEY = "-----BEGIN " + "PRIVATE KEY-----"


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def prepare(config="cartpole", overrides=(), out="/runs/a", redis=None, from_run=None):
    return jobs.prepare(config, overrides, out, redis, from_run)


def test_code_and_data_go_while_secrets_runs_and_environments_stay():
    sent = ["world.py", "secret_door.py", "maps/a.txt", "maps/keep.log", "tokenizer.json"]
    secrets = ["id_rsa", "tls.key", "prod.env", "maps/Credentials.json", "auth_token"]
    write(dict.fromkeys([*sent, *secrets], "x"))
    write(dict.fromkeys([".env", ".aws/a", "py/pyvenv.cfg", "a/leases/1", "b.log", "big/a"], ""))
    write({".gitignore": "*.log", ".rayignore": "big/", "maps/.gitignore": "!keep.log"})
    write({"account.json": json.dumps({"private_key": PRIVATE_KEY}), "k.py": "AKIA" + "A" * 16})
    Path("link.txt").symlink_to(".env")
    os.mkfifo("pipe")

    found = prepare().upload
    found.pack(archive := Path(".job.zip"), {})
    assert sorted(zipfile.ZipFile(archive).namelist()) == sorted(found.sizes) == sorted(sent)
    assert found.left_out == {
        **dict.fromkeys([*secrets, "account.json", "k.py"], "looks like a secret"),
        **dict.fromkeys([".env", ".aws/", ".gitignore", ".rayignore", "maps/.gitignore"], "hidden"),
        **dict.fromkeys(["b.log", "big/"], "in .gitignore or .rayignore"),
        "py/": "a virtual environment",
        "a/": "a run folder",
        "link.txt": "a link",
        "pipe": "not a plain file",
    }


def test_the_config_goes_even_if_ignored_and_brings_its_folder_from_elsewhere(monkeypatch):
    write({"a/.gitignore": "local/", "a/local/c.yaml": "preset: cartpole", "a/w.py": "", "b/x": ""})
    monkeypatch.chdir("a")
    assert set(prepare("local/c.yaml").upload.sizes) == {"local/c.yaml", "w.py"}
    monkeypatch.chdir("../b")
    job = prepare("../a/local/c.yaml")
    assert (set(job.upload.sizes), job.command[-1]) == ({"c.yaml"}, "./c.yaml")


def test_arguments_and_the_redis_url_reach_the_trainer_as_text():
    url, override = "redis://:pa$(touch x)ss@host", 'env.kwargs={"a": "$(touch x); \'"}'
    job = prepare(overrides=[override], out="/runs/a b", redis=url)
    assert "pa$" not in job.entrypoint + repr(job)
    job.upload.pack(Path("job.zip"), {".qfleet-redis": url})
    zipfile.ZipFile("job.zip").extractall()
    echo = "import os, sys; print(os.environ['QFLEET_REDIS'], *sys.argv[1:], sep='\\n')"
    write({"qfleet.py": echo})  # what `python -m qfleet` finds first
    env = {"PATH": f"{Path(sys.executable).parent}:{os.defpath}"}
    lines = subprocess.check_output(job.entrypoint, shell=True, env=env, text=True).splitlines()
    assert (lines[0], lines[-1]) == (url, override)
    assert "/runs/a b" in lines
    assert not Path("x").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"out": "runs/a"}, "--out runs/a would be inside"),
        ({"from_run": "~/b"}, "--from ~/b would be inside"),
        ({"overrides": ["actors.cuont=2"]}, "actors.count"),
    ],
)
def test_bad_input_is_refused_before_anything_is_sent(arguments, message):
    with pytest.raises(BadInputError, match=message):
        prepare(**arguments)


def test_too_much_is_refused_and_so_is_the_home_folder(monkeypatch):
    write({"a.txt": "x" * 6, "b.txt": "x" * 5})
    monkeypatch.setattr(upload, "MAX_BYTES", 10)
    with pytest.raises(BadInputError, match=r"such as a\.txt, in \.rayignore"):
        prepare()
    monkeypatch.setenv("HOME", str(Path.cwd()))
    with pytest.raises(BadInputError, match="is too much"):
        prepare()


def test_an_address_that_is_no_jobs_api_is_refused(monkeypatch):
    with pytest.raises(BadInputError, match="should be the cluster's Jobs API"):
        jobs.JobServer("auto")
    monkeypatch.setenv("RAY_ADDRESS", "http://127.0.0.1:1")
    address = f"http://127.0.0.1:{free_port()}"
    with pytest.raises(BadInputError, match=f"connect to Ray at address: {address}"):
        jobs.JobServer(address)


def test_a_cluster_that_never_answers_is_given_up(monkeypatch):
    monkeypatch.setattr(jobs, "_ANSWER_SECONDS", 0.1)
    with silent_server() as address, pytest.raises(BadInputError, match="timed out"):
        jobs.JobServer(address)


@pytest.fixture
def client(monkeypatch):
    """Stands in for Ray's client. test_submitting.py has a real one."""
    made = mock.create_autospec(JobSubmissionClient)
    monkeypatch.setattr(jobs, "job_client", made)
    made.return_value.submit_job.return_value = "job-7"
    made.return_value.tail_job_logs = mock.MagicMock()
    return made.return_value


def submit(*options):
    load_commands()
    line = ["submit", "cartpole", "--address=http://127.0.0.1:1", "--out=/runs/a", *options]
    return CliRunner().invoke(app, line, catch_exceptions=False, env={"QFLEET_REDIS": None})


def test_a_dry_run_lists_everything_and_sends_nothing(client):
    write({f"{n}.py": "x" for n in range(40)} | {"id_rsa": ""})
    result = submit("--dry-run", f"--redis=redis://:{PASSWORD}@host")
    assert result.exit_code == 0
    sent, kept = result.stdout.split("Left out:")
    assert all(f"  {n}.py  (1 bytes)" in sent for n in range(40))
    assert "--redis" in sent
    assert kept == "\n  id_rsa  (looks like a secret)\n"
    assert PASSWORD not in result.output
    assert client.method_calls == []


def test_detaching_prints_only_the_jobs_id(client):
    write({f"{n}.py": "x" for n in range(40)})
    result = submit("--detach")
    assert (result.exit_code, result.stdout) == (0, "job-7\n")
    assert "and 10 more" in result.stderr
    client.tail_job_logs.assert_not_called()


@pytest.mark.parametrize(
    ("status", "trainers_code", "code"),
    [("SUCCEEDED", 0, 0), ("FAILED", 2, 2), ("FAILED", -9, 137), ("STOPPED", None, 143)],
)
def test_only_a_job_that_succeeded_gives_exit_code_0(client, status, trainers_code, code):
    info = JobInfo(JobStatus(status), "", driver_exit_code=trainers_code)
    client.get_job_info.return_value = info
    assert submit().exit_code == code


def test_a_log_that_ends_before_its_job_is_no_success(client):
    client.get_job_info.return_value = JobInfo(JobStatus.RUNNING, "")
    with pytest.raises(TrainingError, match="job-7 may still be running"):
        submit()


def test_a_quiet_log_is_followed_for_as_long_as_the_cluster_answers(client, monkeypatch):
    async def quiet(_job):
        yield "started"
        await asyncio.Event().wait()

    monkeypatch.setattr(jobs, "_ASK_EVERY_SECONDS", 0.01)
    client.tail_job_logs = quiet
    client.get_job_info.side_effect = [JobInfo(JobStatus.RUNNING, ""), TimeoutError("timed out")]
    with pytest.raises(TrainingError, match=r"timed out.*job-7 may still be running"):
        submit()
