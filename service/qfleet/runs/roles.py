"""The roles of a run, and all that the service treats differently between them."""

from typing import Literal, NamedTuple

Role = Literal["actor", "replay", "learner", "evaluator"]


class Traits(NamedTuple):
    plays: bool
    """It runs the user's environments, and can be replaced with nothing to restore."""
    device: Literal["actors", "learner"] | None
    """The section of the config that may give it a GPU."""
    several: bool = False
    at_home: bool = True
    """It belongs on the learner's node, and reserves no cores."""
    call_slots: int | None = None


ROLES: dict[Role, Traits] = {
    "learner": Traits(plays=False, device="learner"),
    # Calls that wait at the gate must never fill its slots.
    "replay": Traits(plays=False, device=None, several=True, call_slots=100_000),
    "actor": Traits(plays=True, device="actors", several=True, at_home=False),
    "evaluator": Traits(plays=True, device="actors"),
}
PLAYERS = {role for role, traits in ROLES.items() if traits.plays}
KEEPERS = [role for role in ROLES if role not in PLAYERS]
