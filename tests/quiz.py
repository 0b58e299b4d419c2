"""A world whose every frame can be checked, and a `qfleet` whose learner checks them all.

Run as a program, this is the `qfleet` command. Its learners append to the file that QUIZ_AUDITS
names their process id, and whether a draw was right or wrong.
"""

import os
import time
from pathlib import Path

import numpy as np
from gymnasium import spaces

import worlds
from qfleet.fleets.on_ray.shells import LearnerShell

LENGTH, STACK, GAMMA = 6, 3, 0.5


def frames(names, steps, rules):
    """(cue, rule, step, name in three bytes, check byte), or zeros before the episode."""
    mixed = (names * 2654435761 + steps * 40503 * (names | 1)) >> 9
    fields = [(mixed & 1) * 255, rules * 255, steps + 1, names, names >> 8, names >> 16, mixed >> 1]
    columns = np.stack(np.broadcast_arrays(*fields), -1) & 255
    return (columns * np.expand_dims(steps >= 0, -1)).astype(np.uint8)


def rewards(cues, rules, actions):
    return np.where(rules, 1.0 * (actions != cues), 0.25 * (actions == cues))


@worlds.world
class Quiz(worlds.World):
    """Copying the cue pays a little. Once the file `switch` exists, only the opposite pays, more.

    So a score near LENGTH must be learned from experience gathered after that. Until then each
    step sleeps for `seconds`.
    """

    observation_space = spaces.Box(0, 255, (7,), np.uint8)

    def __init__(self, switch, seconds=0):
        super().__init__(limit=None)
        self.switch, self.seconds = Path(switch), seconds

    def begin(self):
        self.name, self.rule = self.np_random.integers(2**24), int(self.switch.exists())

    def play(self, action):
        if self.seconds and not self.rule:
            time.sleep(self.seconds)
        cue = frames(self.name, np.int64(self.steps - 1), self.rule)[0] // 255
        return float(rewards(cue, self.rule, action)), self.steps == LENGTH

    def observe(self):
        return frames(self.name, np.int64(self.steps), self.rule)


def audit(batch):
    newest = batch.observations.numpy()[:, -1].astype(np.int64)
    cues, rules, steps = newest[:, 0] // 255, newest[:, 1] // 255, newest[:, 2] - 1
    names = newest[:, 3] | newest[:, 4] << 8 | newest[:, 5] << 16
    assert ((steps >= 0) & (steps < LENGTH)).all()
    for stacks, ahead in ((batch.observations, 0), (batch.next_observations, 1)):
        times = steps[:, None] + ahead + np.arange(1 - STACK, 1)
        assert stacks.numpy().tobytes() == frames(names[:, None], times, rules[:, None]).tobytes()
    assert (batch.rewards.numpy() == rewards(cues, rules, batch.actions.numpy())).all()
    assert (batch.discounts.numpy() == GAMMA * (steps < LENGTH - 1)).all()


class AuditedLearnerShell(LearnerShell):
    record = None

    def start(self, *arguments):
        super().start(*arguments)
        feed = self._learner.feed
        feed.read = lambda draw, read=feed.read: self.audited(read(draw))

    def audited(self, batches):
        with Path(self.record).open("a") as record:
            for batch in batches:
                try:
                    audit(batch)
                except AssertionError:
                    print(os.getpid(), "wrong", file=record, flush=True)
                yield batch
            print(os.getpid(), "right", file=record)


if __name__ == "__main__":
    import hasty
    import quiz
    from qfleet.cli import main
    from qfleet.fleets.on_ray import fleet, roll_call

    record = {"record": os.environ["QUIZ_AUDITS"]}
    fleet.LearnerShell = type("LearnerShell", (quiz.AuditedLearnerShell,), record)
    if os.getenv("QUIZ_BRIEF"):
        roll_call.FROZEN_SECONDS = 4.0
        hasty.main()
    else:
        main()
