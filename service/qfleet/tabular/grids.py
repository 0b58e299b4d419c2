"""Drawing values and a policy on the map of a grid world."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from gymnasium.envs.toy_text import CliffWalkingEnv, FrozenLakeEnv, TaxiEnv

from qfleet.worlds import SlipperyGrid
from qfleet_actors.wrapping import Env
from qfleet_core.spec import Array

_MAX_SIDE = 40


class _Map(NamedTuple):
    title: str
    states: Array
    """[rows, columns]"""
    marks: Array
    """[rows, columns] What to show in place of an action, or an empty string."""
    arrows: str
    """One symbol an action."""


def draw(env: Env, values: Array, policy: Array) -> str | None:
    """Each cell's best action and value, or None if the world is no grid that fits a page."""
    pictures = []
    for title, states, marks, arrows in _maps(env.unwrapped):
        if max(states.shape) > _MAX_SIDE:
            return None
        decimals = 3 if abs(values[states]).max() < 10 else 1
        numbers = np.char.mod(f"%.{decimals}f", values[states].round(decimals) + 0.0)
        # No episode plays on from these cells, whatever the table says of them.
        numbers[np.isin(marks, list("#HGC"))] = ""
        symbols = np.where(marks == "", np.array(list(arrows))[policy[states]], marks)
        cells = np.char.add(symbols, np.char.rjust(numbers, np.char.str_len(numbers).max() + 1))
        pictures.append("\n".join([title, *("   ".join(row).rstrip() for row in cells)]))
    return "\n\n".join(pictures) or None


def _maps(world: object) -> Iterator[_Map]:
    def whole(legend: str, cells: Array, marked: str, arrows: str) -> _Map:
        marks = np.where(np.isin(cells, list(marked)), cells, "")
        return _Map(legend, np.arange(cells.size).reshape(cells.shape), marks, arrows)

    if isinstance(world, SlipperyGrid):
        cells = np.array([list(row) for row in world.layout])
        yield whole("#: wall, + and -: exits", cells, "#+-", "↑→↓←")
    elif isinstance(world, FrozenLakeEnv):
        yield whole("H: hole, G: goal", np.array(world.desc, str), "HG", "←↓→↑")
    elif isinstance(world, CliffWalkingEnv):
        cells = np.full(world.shape, "")
        cells[-1, 1:-1], cells[-1, -1] = "C", "G"
        yield whole("C: cliff, G: goal", cells, "CG", "↑→↓←")
    elif isinstance(world, TaxiEnv):
        red, blue, aboard = 0, 3, 4
        for title, passenger in (
            ("The passenger waits at red (top left), bound for blue. P: pick up", red),
            ("The passenger is aboard, bound for blue. D: drop off", aboard),
        ):
            states = np.vectorize(world.encode)(*np.indices((5, 5)), passenger, blue)
            yield _Map(title, states, np.full((5, 5), ""), "↓↑→←PD")
