"""Small worlds whose transition tables are known, so that they can be solved exactly."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium as gym
from gymnasium import spaces


class Outcome(NamedTuple):
    """One entry of `P[state][action]`, as in Gymnasium's toy-text worlds."""

    chance: float
    state: int
    reward: float
    terminated: bool = False


Table = Sequence[Sequence[Sequence[Outcome]]]


class TableWorld(gym.Env[Any, Any]):
    """Plays out a transition table, from any one of the `starts`."""

    def __init__(self, table: Table, starts: Sequence[int]) -> None:
        self.P, self._starts = table, starts
        self.observation_space = spaces.Discrete(len(table))
        self.action_space = spaces.Discrete(len(table[0]))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.state = self._starts[int(self.np_random.integers(len(self._starts)))]
        return self.observe(self.state), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        luck = self.luck(action)
        for outcome in self.P[self.state][action]:
            if (luck := luck - outcome.chance) < 0:
                break
        self.state = outcome.state
        return self.observe(self.state), outcome.reward, outcome.terminated, False, {}

    def observe(self, state: int) -> Any:
        return state

    def history(self, state: int) -> list[Any]:
        """Observations that tell an agent that it is in `state`, oldest first."""
        return [self.observe(state)]

    def luck(self, action: int) -> float:
        """A number from 0 to 1 that picks the action's outcome."""
        return self.np_random.random()


class SlipperyGrid(TableWorld):
    """The 4×3 world of Russell and Norvig's Artificial Intelligence, or any other `layout`.

    `#` is a wall and `S` a start. In `+` and `-`, every action pays ±1 and ends the episode. Any
    other step pays `step_reward`, and with the chance `slip` goes to one side or the other.
    Cells are numbered row by row, walls included. The actions are up, right, down and left.
    """

    MOVES = ((-1, 0), (0, 1), (1, 0), (0, -1))

    def __init__(
        self,
        layout: Sequence[str] = ("...+", ".#.-", "S..."),
        step_reward: float = -0.04,
        slip: float = 0.2,
    ) -> None:
        cells = "".join(layout)
        if len(set(map(len, layout))) != 1 or "S" not in cells or set(cells) - set(".#S+-"):
            raise ValueError("layout should be rows of one length, made of . # + - and an S")
        if not 0 <= slip <= 1:
            raise ValueError("slip should be from 0 to 1")
        self.layout, height, width = layout, len(layout), len(layout[0])

        def moved(state: int, direction: int) -> int:
            down, right = self.MOVES[direction]
            row, column = state // width + down, state % width + right
            free = 0 <= row < height and 0 <= column < width and layout[row][column] != "#"
            return row * width + column if free else state

        def actions(state: int) -> list[list[Outcome]]:
            if (prize := {"+": 1.0, "-": -1.0, "#": 0.0}.get(cells[state])) is not None:
                return [[Outcome(1.0, state, prize, terminated=True)]] * 4
            ahead = [moved(state, direction) for direction in range(4)]
            turns = ((0, 1 - slip), (-1, slip / 2), (1, slip / 2))
            return [
                [Outcome(chance, ahead[(action + turn) % 4], step_reward) for turn, chance in turns]
                for action in range(4)
            ]

        starts = [state for state, cell in enumerate(cells) if cell == "S"]
        super().__init__([actions(state) for state in range(len(cells))], starts)


gym.register("Grid4x3-v0", f"{__name__}:SlipperyGrid", max_episode_steps=100)
