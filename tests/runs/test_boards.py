"""One contract, for the folder board and for Redis."""

import socket
import subprocess
import threading
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import qfleet
from qfleet.runs.boards import open_board
from qfleet.runs.boards import redis as redis_board
from qfleet.runs.folder import Command
from qfleet.runs.status import Status
from qfleet.training import courier
from qfleet_core.config_sections import EnvConfig, EvalConfig, NetworkConfig
from qfleet_core.records import Weights
from qfleet_core.saved_policy import PolicyInfo, SavedPolicy
from qfleet_core.spec import Spec
from servers import PASSWORD, free_port, program, redis_server, silent_server, wait_for


@pytest.fixture(
    params=["folder", pytest.param("s3", marks=pytest.mark.slow), "redis", "redis over TLS"]
)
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


def policy(version, size=3):
    spec = Spec((1,), "float32", 1, 2)
    info = PolicyInfo(
        env=EnvConfig(id="E-v0"), spec=spec, network=NetworkConfig(), eval=EvalConfig(), env_steps=3
    )
    return SavedPolicy(info, Weights.from_tensors(version, {"w": np.full(size, version)}))


def test_a_board_shows_each_run_its_own_newest_status_and_policies(opener):
    for version in (1, 2):
        opener("a").write_status(newest := running(updates=version))
        opener("a").write_policy("latest", policy(version))
    assert opener("a").status().model_dump(exclude={"run"}) == newest.model_dump(exclude={"run"})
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
    opener("a").write_status(running(time=time.time() - 100))
    opener("b").write_status(running(time=time.time() - 100, state="finished"))
    assert (opener("a").status().state, opener("b").status().state) == ("lost", "finished")


def test_two_live_runs_cannot_share_a_name(redis):
    board = open_board("a", redis.url)
    board.write_status(running(run="/one/a"))
    board.write_policy("best", policy(1))
    board.claim("/one/a", resuming=True)
    assert board.has_policy("best")
    with pytest.raises(qfleet.BadInputError, match="/one/a"):
        board.claim("/other/a", resuming=False)


def test_a_new_run_clears_what_an_earlier_one_left_under_its_name(redis):
    one, other = (open_board(f"/runs/{name}", redis.url) for name in ("one", "other"))
    for board in (one, other):
        board.write_policy("best", policy(1))
    one.claim("/runs/one", resuming=False)
    assert not one.has_policy("best")
    assert open_board("other", redis.url).has_policy("best")


@pytest.mark.slow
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


def test_with_redis_a_folder_that_is_here_is_read_and_a_namesake_never_stands_in(redis):
    open_board("a", redis.url).write_status(running(run="/elsewhere/a", updates=1))
    open_board("a").write_status(running(updates=2))
    shown = {"a": 1, "/elsewhere/a/": 1, "runs/a": 1, "./a": 2, Path("a").resolve(): 2}
    assert {run: qfleet.read_status(run, redis=redis.url).updates for run in shown} == shown
    for other in ("/other/a", "s3://bucket/a"):
        with pytest.raises(qfleet.BadInputError, match="/elsewhere/a"):
            qfleet.stop(other, redis=redis.url)


def test_all_that_redis_holds_expires_a_week_after_the_runs_last_status(redis):
    board = open_board("a", redis.url)
    board.write_status(running())
    board.write_policy("best", policy(1))
    board.send(Command(epoch=1))
    with board.server.client() as client:

        def days_left():
            return [round(client.ttl(key) / 86_400) for key in client.scan_iter()]

        assert days_left() == [7, 7, 7]
        for key in client.scan_iter():
            client.expire(key, 86_400)
        board.write_status(running())
        assert days_left() == [7, 7, 7]


def test_an_old_run_leaves_a_board_that_newer_ones_keep_alive(redis):
    old, recent = open_board("old", redis.url), open_board("recent", redis.url)
    for board, days in ((old, 7.1), (recent, 6.9)):
        board.write_status(running(state="finished", time=time.time() - days * 86_400))
        board.write_policy("best", policy(1))
    assert list(old.server.runs()) == ["recent"]
    with pytest.raises(qfleet.BadInputError, match="no run named old"):
        old.status()
    open_board("new", redis.url).claim("/runs/new", resuming=False)
    with old.server.client() as client:
        assert client.hkeys("qfleet:runs") == [b"recent"]
    assert (old.has_policy("best"), recent.has_policy("best")) == (False, True)


@contextmanager
def slow_link(port, bytes_per_second):
    """Gives a port that leads to the other one."""

    def carry(source, sink):
        with suppress(OSError), source:
            while data := source.recv(65_536):
                time.sleep(len(data) / bytes_per_second)
                sink.sendall(data)

    def accept():
        with suppress(OSError):
            while near := listener.accept()[0]:
                far = socket.create_connection(("127.0.0.1", port))
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=carry, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield listener.getsockname()[1]
        listener.shutdown(socket.SHUT_RDWR)


@pytest.mark.slow
def test_a_policy_may_take_longer_to_travel_than_redis_may_to_answer(redis, monkeypatch):
    monkeypatch.setattr(redis_board, "_ANSWER_SECONDS", 1)
    large = policy(1, size=3_000_000)
    with slow_link(redis.port, len(large.to_bytes()) / 1.5) as port:
        board = open_board("a", redis.url.replace(f":{redis.port}/", f":{port}/"))
        board.write_policy("best", large)
    assert open_board("a", redis.url).policy("best").weights.flat.sum() == 3_000_000


def test_a_frozen_redis_is_noticed_before_a_policy_is_given_its_time(monkeypatch):
    monkeypatch.setattr(redis_board, "_ANSWER_SECONDS", 0.1)
    monkeypatch.setattr(redis_board, "transfer_seconds", lambda size: 3600)
    with silent_server() as url, pytest.raises(OSError, match="Timeout"):
        open_board("a", url.replace("http", "redis")).write_policy("best", policy(1))


@pytest.fixture
def stuck(monkeypatch):
    """A courier amid a policy's delivery, with its board, its words, and what frees it."""
    for name in ("_HEARTBEAT_SECONDS", "_SLOW_SECONDS"):
        monkeypatch.setattr(courier, name, 0.01)
    said, freed = [], threading.Event()
    board = mock.Mock(**{"take_commands.return_value": []})
    board.write_policy.side_effect = lambda *_: freed.wait()
    with closing(courier.Courier(board, mock.Mock(epoch=1), said.append)) as carrier:
        carrier.post(running())
        carrier.post_policy("best", policy(1))
        wait_for(lambda: board.write_policy.called)
        yield carrier, board, said, freed
        freed.set()


def test_a_slow_policy_holds_up_only_the_final_status(stuck):
    carrier, board, _, freed = stuck
    board.write_status.reset_mock()
    board.take_commands.return_value = [stop := Command(epoch=1)]
    wait_for(lambda: board.write_status.called and stop in carrier.commands.copy())
    carrier.post(running(state="stopped"))
    beats = board.write_status.call_count
    wait_for(lambda: board.write_status.call_count > beats + 2)
    assert {call.args[0].state for call in board.write_status.call_args_list} == {"running"}
    freed.set()
    carrier.close()
    assert board.write_status.call_args.args[0].state == "stopped"


def test_a_board_that_hangs_is_named_and_in_the_end_given_up(stuck, monkeypatch):
    carrier, board, said, _ = stuck
    wait_for(lambda: carrier.post(running()) or said)
    monkeypatch.setattr(courier, "_CLOSING_SECONDS", 0.05)
    carrier.close()
    carrier.close()
    assert isinstance(carrier.failure, TimeoutError)
    assert [str(board) in words for words in said] == [True, True]
