"""The self-test's worlds, the settings that they are trained with, and what each part shows."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from qfleet.worlds import Outcome, TableWorld
from qfleet_core.spec import Array

_GOLDEN_RATIO = (1 + 5**0.5) / 2
_CUES = 4
_MILLIONTH = 1e-6


def _goes(state: int, reward: float = 0.0) -> list[Outcome]:
    return [Outcome(1.0, state, reward)]


def _ends(state: int, reward: float = 0.0) -> list[Outcome]:
    return [Outcome(1.0, state, reward, terminated=True)]


class Endings(TableWorld):
    """Three parts that never meet, so that a fault shows in the part that it concerns."""

    def __init__(self) -> None:
        table = [
            # 0 never terminates: only the time limit ends it.
            [_goes(0, 1.0), _goes(0, 0.5)],
            # 1 terminates while showing 0, whose high value must not be counted.
            [_ends(0, 1.0), _ends(0, -1.0)],
            # 2 to 4 are a corridor with a prize at its end.
            [_goes(3), _ends(2)],
            [_goes(4), _ends(3)],
            [_ends(4, 5.0), _ends(4)],
        ]
        super().__init__(table, starts=[0, 1, 2, 2])


class Passenger(TableWorld):
    """Nothing depends on the action, so n-step returns are right under any exploration."""

    def __init__(self) -> None:
        outcomes = [
            # 0 to 3 are a ring that the time limit cuts, and 4 and 5 are shorter than a window.
            *(_goes((state + 1) % 4, reward) for state, reward in enumerate([3.0, 0.0, -1.0, 1.0])),
            _goes(5, 1.0),
            _ends(0, 2.0),
            # 6 is a lottery. Priorities favour its rare prize, and uncorrected they double Q.
            [Outcome(0.1, 6, 10.0, terminated=True), Outcome(0.9, 6, 0.0, terminated=True)],
        ]
        super().__init__([[each, each] for each in outcomes], starts=[0, 2, 4, 6, 6, 6, 6])
        self._draws: Counter[tuple[int, int]] = Counter()
        self._phase: float | None = None

    def luck(self, action: int) -> float:
        """Evenly spread draws, so that a short run sees the lottery's true odds."""
        if self._phase is None:
            self._phase = self.np_random.random()
        self._draws[self.state, action] += 1
        return (self._phase + self._draws[self.state, action] * _GOLDEN_RATIO) % 1


class Recall(TableWorld):
    """A corner of an image lights up, then goes dark. Each step has one right answer.

    The second answer needs the frame before. A wrong one ends the episode, and two right ones
    score 1.
    """

    def __init__(self) -> None:
        cues = range(_CUES)
        lit = [[_goes(_CUES + cue) if a == cue else _ends(cue) for a in cues] for cue in cues]
        dark = [[_ends(_CUES + cue, float(a == (cue + 1) % _CUES)) for a in cues] for cue in cues]
        super().__init__([*lit, *dark], starts=cues)
        self.observation_space = spaces.Box(0, 255, (8, 8), np.uint8)

    def observe(self, state: int) -> Array:
        corners: Array = 255 * (np.arange(_CUES) == state).reshape(2, 2)
        return corners.repeat(4, 0).repeat(4, 1).astype(np.uint8)

    def history(self, state: int) -> list[Any]:
        return [self.observe(each) for each in range(state % _CUES, state + 1, _CUES)]


class Instruments(TableWorld):
    """A ring of three states, whose rewards are millionths and whose gauges lie far from zero.

    Only the last gauge, which moves by thousandths, tells the first two states apart.
    """

    def __init__(self) -> None:
        table = [
            [_goes(1, _MILLIONTH), _ends(0, 2 * _MILLIONTH)],
            [_goes(2, -_MILLIONTH), _goes(0)],
            [_ends(2, 4 * _MILLIONTH), _goes(0, _MILLIONTH)],
        ]
        super().__init__(table, starts=range(3))
        self.observation_space = spaces.Box(-np.inf, np.inf, (3,))

    def observe(self, state: int) -> Array:
        return np.array([3e9, -1e7 + 1e5 * (state == 2), 50 + 1e-3 * state], np.float32)


@dataclass(frozen=True)
class Problem:
    world: Callable[[], TableWorld]
    settings: dict[str, Any]
    parts: dict[str, tuple[range, float]]
    """For each check, the states whose Q-values it compares, and the error that it allows."""
    greedy_score: float | None = None
    """What the actors score at the end, if the learner's weights have reached them."""
    unit: float = 1.0
    """Values are compared, and shown, as multiples of this."""

    @property
    def env_id(self) -> str:
        return f"{__name__}:Selftest{self.world.__name__}-v0"


GAMMA = 0.8
_STEPS = 6_000
SETTINGS = {
    "actors.envs_per_actor": 8,
    "exploration.epsilon": 1.0,
    "network.hidden": [32],
    "replay.capacity": _STEPS,
    "replay.warmup_transitions": 500,
    "replay.samples_per_insert": 24,
    "learner.gamma": GAMMA,
    "learner.loss": "squared",  # the Huber loss does not seek the mean of a skewed reward
    "learner.learning_rate": {"start": 0.01, "end": 0.0, "env_steps": _STEPS},
    "learner.target_period_updates": 10,
    "eval.episodes": 1,
    "eval.every_env_steps": 2 * _STEPS,
    "stop.env_steps": _STEPS,
    "metrics.port": None,
}
PROBLEMS = (
    Problem(
        Endings,
        {},
        {
            "time limits": (range(1), 0.1),
            "termination": (range(1, 2), 0.1),
            "discount": (range(2, 5), 0.1),
        },
    ),
    Problem(
        Passenger,
        {"learner.n_step": 3, "replay.prioritised": True, "replay.importance_exponent": 1.0},
        {"n-step returns": (range(6), 0.2), "prioritised sampling": (range(6, 7), 0.4)},
    ),
    Problem(
        Recall,
        {
            "env.frame_stack": 2,
            "exploration.epsilon": {"start": 1.0, "end": 0.0, "env_steps": _STEPS * 2 // 3},
            "network.kind": "cnn",
            "network.convolutions": [[16, 4, 4]],
            "learner.threads": 1,
            "learner.learning_rate.start": 0.005,
        },
        {"stacked pixels": (range(2 * _CUES), 0.1)},
        greedy_score=1.0,
    ),
    Problem(Instruments, {}, {"extreme units": (range(3), 0.1)}, unit=_MILLIONTH),
)

for _problem in PROBLEMS:
    _name = _problem.world.__name__
    gym.register(f"Selftest{_name}-v0", f"{__name__}:{_name}", max_episode_steps=5)
