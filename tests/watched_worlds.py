"""Environments that let a test see into the processes that run them."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from gymnasium import spaces

import worlds


@worlds.world
class Simulator(worlds.World):
    """Has a child process. Leaves a file in `folder` for as long as it is open."""

    def __init__(self, folder):
        super().__init__()
        self.child = subprocess.Popen(["sleep", "600"])
        self.marker = Path(folder, str(self.child.pid))
        self.marker.touch()

    def close(self):
        self.child.kill()
        self.child.wait()
        self.marker.unlink(missing_ok=True)


@worlds.world
class Jamming(worlds.World):
    """One step blocks for ever each time that the file `trigger` appears."""

    def __init__(self, trigger):
        super().__init__()
        self.trigger = Path(trigger)

    def play(self, action):
        try:
            self.trigger.unlink()
        except FileNotFoundError:
            return 1.0, False
        time.sleep(3600)
        return 1.0, False


@worlds.world
class Chatty(worlds.World):
    def play(self, action):
        print("step " * 200, file=sys.stdout)
        return 1.0, False


@worlds.world
class Tattling(worlds.Echo):
    """Appends each action to a file named after its process."""

    def __init__(self, folder):
        super().__init__()
        self.log = Path(folder, str(os.getpid()))

    def play(self, action):
        with self.log.open("a") as log:
            log.write(str(action))
        return super().play(action)


@worlds.world
class Dragging(worlds.World):
    """Slow for as long as the file `trigger` exists."""

    def __init__(self, trigger):
        super().__init__()
        self.trigger = Path(trigger)

    def play(self, action):
        if self.trigger.exists():
            time.sleep(0.02)
        return 1.0, False


@worlds.world
class Static(worlds.World):
    """Blank for its first 50 steps, which is all that a launch sees, and then pure noise."""

    observation_space = spaces.Box(0, 255, (400,), np.uint8)

    def __init__(self):
        super().__init__(limit=1000)

    def observe(self):
        return self.np_random.integers(256 if self.steps > 50 else 1, size=400, dtype=np.uint8)


@worlds.world
class Crashing(worlds.World):
    """In an actor, it takes its process down after some shifts and before the first packet."""

    def __init__(self, spared):
        super().__init__(limit=None)
        self.doomed = os.getpid() != spared

    def play(self, action):
        if self.doomed:
            time.sleep(0.05)
            if self.steps == 25:
                os._exit(1)
        return 0.0, False


@worlds.world
class Lottery(worlds.World):
    """One step that pays a random amount, whatever the action."""

    def play(self, action):
        return float(self.np_random.random()), True
