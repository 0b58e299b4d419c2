"""Whether an environment's instances disturb one another, in one process or on one machine.

A seeded instance plays alone, and then again while a second one plays between its steps.
"""

import faulthandler
import os
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
import psutil

from qfleet_actors.envs import find_env, make_env, needs_process, open_env, staying_put
from qfleet_actors.exploration import epsilon_greedy
from qfleet_actors.players import Player
from qfleet_actors.wrapping import Env
from qfleet_core.config_sections import EnvConfig
from qfleet_core.encoding import forbidden
from qfleet_core.imports import imported_here
from qfleet_core.seeds import seed_globals
from qfleet_core.spec import Array, Spec

_STEPS, _LEAST_STEPS, _PLAY_SECONDS = 32, 6, 0.2
_CONFIRMATIONS = 12
_OTHER_SEED = 1000
_REHEARSAL_SECONDS = 1.0
_SLOW_START_SECONDS = 1.0
_BLOCKED_SECONDS = 10.0
"""A second instance is taken to be waiting for the first's lock after this, and five starts."""
_WELL_BEHAVED = ("gymnasium.", "ale_py.", "minatar.", "qfleet.")


class RandomPlay:
    """Allowed actions at random, which a seed repeats."""

    def __init__(self, env: Env, config: EnvConfig, spec: Spec) -> None:
        self._spec, self._frames = spec, np.zeros((1, *spec.frame_shape), spec.dtype)
        self.player, self.frame = Player(env, config, spec, self._frames, 0), self._frames[0, ...]

    def reset(self, seed: int) -> None:
        self._rng = np.random.default_rng(seed)
        self.player.reset(seed)

    def step(self) -> tuple[float, bool, bool]:
        q, barred = np.zeros((1, self._spec.actions)), forbidden(self._spec, self._frames)
        return self.player.step(int(epsilon_greedy(q, 1.0, self._rng, barred)[0]))


def needs(
    config: EnvConfig, spec: Spec, slow: bool, holds_port: bool, serial: bool
) -> tuple[bool, bool]:
    """Whether each instance needs a process, and whether even then there can be only one."""
    if not _is_in_doubt(config):
        return False, False
    # A script may have set things in the module, which a new process would not have. Speed alone
    # is no reason to lose those in a run that was asked to stay in this process.
    hurries = not serial or config.id.rpartition(":")[0] in imported_here
    steps, apart = 0 if slow and hurries else _STEPS, needs_process(config) or (slow and hurries)
    if not apart:
        trouble = _trouble(config, spec, steps)
        apart = trouble == "clash" or (trouble == "slow start" and hurries)
    if not (apart or holds_port):
        return False, False
    alone = _trouble(config.model_copy(update={"own_process": True}), spec, steps) == "clash"
    return apart or alone, alone


def listening_ports(config: EnvConfig) -> set[int]:
    """Those of this process and its children. A second instance elsewhere may want the same."""
    ports, own = set[int](), psutil.Process()
    for process in (own, *own.children(recursive=True)) if _is_in_doubt(config) else ():
        with suppress(psutil.Error):
            ports |= {each.laddr.port for each in process.net_connections() if not each.raddr}
    return ports


def _is_in_doubt(config: EnvConfig) -> bool:
    paths = [str(find_env(config.id).entry_point), *(wrapper.id for wrapper in config.wrappers)]
    return config.own_process is not False and not all(p.startswith(_WELL_BEHAVED) for p in paths)


def _trouble(config: EnvConfig, spec: Spec, steps: int) -> str | None:
    """A `clash`, a `slow start`, or nothing. With no steps, two are only made and reset."""
    with staying_put(config.id), ExitStack() as stack:

        def playing(env: Env) -> RandomPlay:
            stack.callback(_close_quietly, env)
            return RandomPlay(env, config, spec)

        started = time.monotonic()
        first = playing(open_env(config))
        start_seconds = time.monotonic() - started
        alone = _trace(first, steps, seconds=_PLAY_SECONDS)
        patience = 5 * (time.monotonic() - started)

        def join() -> RandomPlay:
            second = playing(make_env(config, seed=1))
            second.reset(_OTHER_SEED)
            return second

        if not needs_process(config) and _is_fatal(join, _REHEARSAL_SECONDS + patience):
            return "clash"
        again = _trace(first, len(alone)) if steps else alone
        try:
            with _limited_to(_BLOCKED_SECONDS + patience):
                second = join()
            if steps and _is_disturbed(first, second, alone, again):
                return "clash"
        except (Exception, SystemExit):
            return "clash"
    return "slow start" if start_seconds > _SLOW_START_SECONDS else None


def _is_disturbed(first: RandomPlay, second: RandomPlay, alone: Array, again: Array) -> bool:
    """Shared state changes a number in the same way every time. Unseeded chance does not."""
    beside, repeats = _trace(first, len(alone), second), (alone == again).all(0)
    changed = repeats & (beside != alone).any(0)
    for _ in range(_CONFIRMATIONS):
        if changed.any():
            changed &= (_trace(first, len(alone), second) == beside).all(0)
        if changed.any() and not repeats.all():  # what repeated may have done so by chance
            changed &= (_trace(first, len(alone)) == alone).all(0)
    return bool(changed.any())


def _is_fatal(join: Callable[[], RandomPlay], seconds: float) -> bool:
    """Whether a second instance ends its process, as compiled code may. A fork finds that out.

    A fork may hang for reasons of its own, so only a death counts.
    """

    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        pid = os.fork()
    if pid == 0:
        try:
            os.setsid()
            faulthandler.disable()
            for descriptor in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
            join().player.env.close()
        finally:
            os._exit(0)
    fork, code = psutil.Process(pid), None
    try:
        with suppress(psutil.TimeoutExpired):
            code = fork.wait(seconds)
    finally:
        with suppress(OSError):  # with whatever it has started
            os.killpg(pid, signal.SIGKILL)
        fork.wait(seconds)
    return bool(code)


def _trace(
    play: RandomPlay, steps: int, other: RandomPlay | None = None, seconds: float = np.inf
) -> Array:
    """Each step's reward, endings and frame. -> [steps, 3 + frame], or fewer after `seconds`"""
    rows, deadline = list[Array](), time.monotonic() + seconds
    play.reset(0)
    for step in range(steps):
        if step >= _LEAST_STEPS and time.monotonic() > deadline:
            break
        if other and (step in (0, 3) or any(other.step()[1:])):
            other.reset(_OTHER_SEED + step)
        seed_globals(step)  # sharing these is harmless, since their draws are only noise
        outcome = play.step()
        rows.append(np.concatenate([outcome, play.frame.ravel()], dtype=np.float32))
        if any(outcome[1:]):
            play.reset(1 + step)
    return np.array(rows)


def _close_quietly(env: Env) -> None:
    with suppress(Exception):  # two that share a simulation cannot both close it
        env.close()


@contextmanager
def _limited_to(seconds: float) -> Iterator[None]:
    """Raises TimeoutError inside the block, if this is the thread that signals can reach."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def give_up(*_: object) -> None:
        raise TimeoutError

    handler = signal.signal(signal.SIGALRM, give_up)
    timer = signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler)
