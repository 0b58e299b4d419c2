"""Environments with the habits of real simulators. Whatever is played, an episode scores 5."""

import fcntl
import os
import random
import socket
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from gymnasium import spaces

from worlds import World

CLOCK = {"now": 0, "open": 0}


class SharedClock(World):
    """Every instance drives the one clock of its process."""

    def begin(self):
        CLOCK["now"] = 0

    def play(self, action):
        CLOCK["now"] += 1
        return 1.0, CLOCK["now"] >= 5


class NoisySharedClock(SharedClock):
    """No seed repeats its observations."""

    def observe(self):
        return np.random.default_rng().random(1, np.float32)


class Noisy(World):
    observe = NoisySharedClock.observe


class OneAtATime(World):
    """A second instance in the same process is refused."""

    def __init__(self):
        super().__init__()
        if CLOCK["open"]:
            raise RuntimeError("a simulation is already loaded")
        CLOCK["open"] = 1

    def close(self):
        CLOCK["open"] = 0


class OnceAProcess(World):
    """It cannot be started again, even after it was closed."""

    started = False

    def __init__(self):
        super().__init__()
        if OnceAProcess.started:
            raise RuntimeError("the engine cannot be restarted")
        OnceAProcess.started = True


class Singleton(OneAtATime):
    """A second instance ends the process, as compiled code does."""

    def __init__(self):
        if CLOCK["open"]:
            os._exit(134)
        super().__init__()


class Maze(World):
    """Each episode shows new walls, which no seed decides."""

    observation_space = spaces.MultiBinary(200)

    def __init__(self):
        super().__init__(limit=100)

    def begin(self):
        self.walls = np.random.default_rng().random(200) < np.linspace(0, 1, 200)

    def observe(self):
        return self.walls


class Diarist(World):
    """Writes to a file that it never closes."""

    def __init__(self):
        super().__init__()
        self.diary = Path("diary").open("w")  # noqa: SIM115
        self.diary.write("dear diary")


class Server(World):
    """Holds a port: the given one, or a free one. With `counted`, a process counts up from it."""

    made = 0

    def __init__(self, port=0, counted=False):
        super().__init__()
        self.socket = socket.create_server(("127.0.0.1", port + counted * Server.made))
        Server.made += 1

    def close(self):
        Server.made -= 1
        self.socket.close()


class Licensed(World):
    """A second instance anywhere waits until the first has closed."""

    def __init__(self, lock):
        super().__init__()
        self.file = Path(lock).open("w")  # noqa: SIM115
        fcntl.flock(self.file, fcntl.LOCK_EX)

    def close(self):
        self.file.close()


class Wanderer(World):
    """Reads a file from where it was started, and then keeps its state in a folder of its own."""

    def __init__(self, pay="pay.txt"):
        super().__init__()
        self.pay = float(Path(pay).read_text())
        os.chdir(tempfile.mkdtemp(dir=Path.cwd()))

    def begin(self):
        Path("state").write_text("0")

    def play(self, action):
        now = int(Path("state").read_text()) + 1
        Path("state").write_text(str(now))
        return self.pay, now >= 5


class SlowReset(World):
    """Each instance notes when its resets begin and end. Once `stuck` exists, none ends."""

    def __init__(self, seconds, log=os.devnull, stuck="stuck", limit=5):
        super().__init__(limit)
        self.seconds, self.log, self.stuck = seconds, Path(log), Path(stuck)

    def begin(self):
        began = time.monotonic()
        time.sleep(3600 if self.stuck.exists() else self.seconds)
        with self.log.open("a") as log:
            print(began, time.monotonic(), file=log)


class Dice(World):
    """Draws from every global generator."""

    def __init__(self, log=os.devnull):
        super().__init__()
        self.log = log

    def play(self, action):
        import torch  # here, so that the others' processes start quickly

        draws = (random.random(), np.random.rand(), torch.rand(()).item())  # noqa: NPY002
        with Path(self.log.format(pid=os.getpid())).open("a") as log:
            print(*draws, file=log)
        return sum(draws) * (1 + action), False


class Chatty(World):
    def __init__(self, filler=0):
        super().__init__()
        self.filler = "x" * filler
        print("simulator ready")

    def play(self, action):
        print("stepped", self.filler)
        print("a warning", file=sys.stderr)
        return 1.0, False

    def begin(self):
        os.write(1, b"from compiled code\n")


class Crashing(World):
    """Dies without a word to Python, once `crash` exists."""

    def play(self, action):
        if Path("crash").exists():
            print("out of licences")
            os._exit(1)
        return 1.0, False
