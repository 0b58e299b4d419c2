"""An environment in a process of its own, for simulators that cannot share one."""

import math
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

import cloudpickle
import gymnasium as gym

from qfleet_actors.process_setup import ProcessSetup
from qfleet_actors.spool import Spool
from qfleet_actors.wrapping import Env, score_taker
from qfleet_core.errors import BadInputError
from qfleet_core.imports import explain
from qfleet_core.seeds import seed_globals

_CLOSING_SECONDS = 10.0
_START_PATIENCE = 5
"""Making the environment may take this many times as long as any other call."""
_INFO_IN_USE = ("action_mask", "lives", "frame_number")
_SERVE = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve()"


class SimulatorError(RuntimeError):
    """An environment in its own process has raised, died or got stuck."""


class IsolatedEnv(gym.Env[Any, Any]):
    """Begins to make the environment. Its spaces are known once `opened` has returned.

    `begin` sets a call going, so that several instances work at once. The next `reset` or `step`
    then only collects its result.
    """

    def __init__(self, make: Callable[[], Env], setup: ProcessSetup) -> None:
        self.connection, theirs = Pipe()
        self._spool = Spool()
        self._score: float | None = None
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-Puc", _SERVE, str(theirs.fileno()), *setup.import_paths],
                stdin=subprocess.PIPE,
                stdout=self._spool.file,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the trainer, which has a run to save
            )
        self._call: str | None = None
        self.begin("make", (make, setup))

    def opened(self) -> "IsolatedEnv":
        try:
            facts, self.reads_command_line = self._result("make")
        except BaseException:
            self.close()
            raise
        self.observation_space, self.action_space, self.metadata, self.render_mode = facts
        return self

    def begin(self, call: str, argument: Any = None) -> None:
        if self._call:  # begun for an evaluation that was given up
            self._result(self._call)
        self._call, self._begun_at = call, time.monotonic()
        with suppress(OSError):  # a death shows when the result is collected
            self.connection.send_bytes(cloudpickle.dumps((call, argument)))

    def ready(self, stuck_seconds: float = math.inf) -> bool:
        """Whether the result can be collected at once. Raises if the call has taken too long."""
        if self.connection.poll():
            return True
        patience = stuck_seconds * (_START_PATIENCE if self._call == "make" else 1)
        if (waited := time.monotonic() - self._begun_at) > patience:
            raise SimulatorError(f"the environment was stuck in {self._call} for {waited:.0f} s")
        return False

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self._result("reset", (seed, options))

    def step(self, action: Any) -> Any:
        outcome, self._score = self._result("step", action)
        return outcome

    def render(self) -> Any:
        return self._result("render")

    def take_score(self) -> float | None:
        return self._score

    def hang_up(self) -> None:
        """Lets the environment begin to close."""
        if not self.connection.closed:
            self.connection.close()
            self._begun_at = time.monotonic()

    def close(self) -> None:
        if self._spool.file.closed:
            return
        self.hang_up()
        assert self._process.stdin is not None
        self._process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(max(0.0, self._begun_at + _CLOSING_SECONDS - time.monotonic()))
        with suppress(OSError):  # with whatever the simulator has started
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        sys.stdout.write(self._spool.take())
        self._spool.file.close()

    def _result(self, call: str, argument: Any = None) -> Any:
        if self._call is None:
            self.begin(call, argument)
        try:
            result = self.connection.recv()
        except (EOFError, OSError):
            result = SimulatorError(f"the environment's process died in {call}")
        self._call = None
        if printed := self._spool.take():
            sys.stdout.write(printed)
        if isinstance(result, Exception):
            raise result
        return result


class _CommandLine(list[str]):
    """Notes whether anything looks beyond the program's name."""

    read = False

    def __getitem__(self, index: Any) -> Any:
        self.read |= index != 0
        return super().__getitem__(index)

    def __iter__(self) -> Any:
        self.read = True
        return super().__iter__()

    def __contains__(self, item: object) -> bool:
        return item in iter(self)


class _Host:
    """The calls, as the environment's own process carries them out."""

    env: Any = None

    def make(self, argument: tuple[Callable[[], Env], ProcessSetup]) -> Any:
        make, setup = argument
        setup.enter()
        sys.argv = command_line = _CommandLine(sys.argv)
        setup.define()
        self.env = env = make()
        self._take_score = score_taker(env)
        spaces = (getattr(env, name, None) for name in ("observation_space", "action_space"))
        return (*spaces, env.metadata, env.render_mode), command_line.read

    def reset(self, argument: tuple[int | None, dict[str, Any] | None]) -> Any:
        seed, options = argument
        if seed is not None:
            seed_globals(seed)
        start = self.env.reset(seed=seed, **({"options": options} if options else {}))
        if self._take_score:
            self._take_score()
        return _sendable(start)

    def step(self, action: Any) -> Any:
        return _sendable(self.env.step(action)), self._take_score and self._take_score()

    def render(self, _: None) -> Any:
        return self.env.render()


def _sendable(outcome: Any) -> Any:
    """An `info` may hold anything, such as the simulator's own handle. Only data is sent on."""
    match outcome:
        case (*rest, dict(info)):
            plain = (bool, int, float, str)
            kept = {
                key: value
                for key, value in info.items()
                if key in _INFO_IN_USE or isinstance(value, plain) or hasattr(value, "dtype")
            }
            return (*rest, kept)
    return outcome


def _die_with_parent() -> None:
    """Even inside a call that never returns. Only the parent holds standard input's pipe."""
    os.read(0, 1)
    time.sleep(_CLOSING_SECONDS)
    os.killpg(0, signal.SIGKILL)


def serve() -> None:
    connection, host = Connection(int(sys.argv[1])), _Host()
    os.set_inheritable(connection.fileno(), False)
    threading.Thread(target=_die_with_parent, daemon=True).start()
    with suppress(EOFError, OSError):
        while True:
            call, argument = connection.recv()
            try:
                reply = cloudpickle.dumps(getattr(host, call)(argument))
            except (BadInputError, NotImplementedError) as error:
                reply = cloudpickle.dumps(error)
            except (Exception, SystemExit) as error:
                reply = cloudpickle.dumps(SimulatorError(explain(error)))
            connection.send_bytes(reply)
    if host.env:
        host.env.close()
