"""One contract, for the folder board and for Redis."""

import subprocess
import time

import numpy as np
import pytest

import qfleet
from qfleet.boards import Command, open_board
from qfleet.status import Status
from qfleet_core.config import EnvConfig, EvalConfig, NetworkConfig
from qfleet_core.records import Weights
from qfleet_core.saved_policy import PolicyInfo, SavedPolicy
from qfleet_core.spec import Spec
from servers import PASSWORD, free_port, program, redis_server


@pytest.fixture(params=["folder", "s3", "redis", "redis over TLS"])
def opener(request, tmp_path):
    """Opens a run's board anew, as another process would."""
    if request.param == "folder":
        yield open_board
    elif request.param == "s3":
        bucket = request.getfixturevalue("bucket")
        yield lambda name: open_board(f"{bucket}/{tmp_path.name}/{name}")
    else:
        files = [tmp_path / "certificate", tmp_path / "key"] if "TLS" in request.param else []
        if files:
            line = [program("openssl"), "req", "-x509", "-newkey", "ec", "-nodes", "-subj", "/CN=t"]
            line += [
                "-pkeyopt",
                "ec_paramgen_curve:P-256",
                "-addext",
                "subjectAltName=IP:127.0.0.1",
            ]
            subprocess.run([*line, "-out", files[0], "-keyout", files[1]], check=True)
        with redis_server(*files) as server:
            yield lambda name: open_board(name, server.url)


def running(**fields):
    return Status(
        **{"state": "running", "run": "a", "env_id": "E-v0", "time": time.time()} | fields
    )


def policy(version):
    spec = Spec((1,), "float32", 1, 2)
    info = PolicyInfo(
        env=EnvConfig(id="E-v0"), spec=spec, network=NetworkConfig(), eval=EvalConfig(), env_steps=3
    )
    return SavedPolicy(info, Weights.from_tensors(version, {"w": np.full(3, version)}))


def test_a_board_shows_each_run_its_own_newest_status_and_policies(opener):
    for version in (1, 2):
        opener("a").post_status(newest := running(updates=version))
        opener("a").post_policy("latest", policy(version))
    assert opener("a").status() == newest
    assert opener("a").policy("latest").weights.flat.tolist() == [2, 2, 2]
    assert (opener("a").has_policy("latest"), opener("a").has_policy("best")) == (True, False)
    assert opener("a").policy("best") is opener("b").policy("latest") is None
    with pytest.raises(qfleet.BadInputError):
        opener("b").status()


def test_commands_arrive_once_in_order_and_only_at_their_run(opener):
    commands = [Command(actors=5, epoch=1), Command(actors=2, epoch=1), Command(epoch=1)]
    for command in commands:
        opener("a").send(command)
    assert opener("b").take_commands() == []
    assert opener("a").take_commands() == commands
    assert opener("a").take_commands() == []


def test_a_run_that_fell_silent_is_lost_but_a_finished_one_is_not(opener):
    opener("a").post_status(running(time=time.time() - 100))
    opener("b").post_status(running(time=0, state="finished"))
    assert (opener("a").status().state, opener("b").status().state) == ("lost", "finished")


def test_two_live_runs_cannot_share_a_name(redis):
    board = open_board("a", redis.url)
    board.post_status(running(run="/one/a"))
    board.post_policy("best", policy(1))
    board.claim("/one/a", resuming=True)
    assert board.has_policy("best")
    with pytest.raises(qfleet.BadInputError, match="/one/a"):
        board.claim("/other/a", resuming=False)


def test_a_new_run_clears_what_an_earlier_one_left_under_its_name(redis):
    one, other = (open_board(f"/runs/{name}", redis.url) for name in ("one", "other"))
    for board in (one, other):
        board.post_policy("best", policy(1))
    one.claim("/runs/one", resuming=False)
    assert not one.has_policy("best")
    assert open_board("other", redis.url).has_policy("best")


def test_no_error_shows_the_password(redis, command):
    for url in (
        f"redis://:{PASSWORD}@127.0.0.1:{free_port()}",
        f"redis://:{PASSWORD}-wrong@127.0.0.1:{redis.port}",
        f"redis://:{PASSWORD}/x@127.0.0.1:{redis.port}",
        f"http://:{PASSWORD}@127.0.0.1",
    ):
        result = command("runs", "--redis", url)
        assert result.returncode == 2
        assert PASSWORD not in result.stderr
        assert "Traceback" not in result.stderr
