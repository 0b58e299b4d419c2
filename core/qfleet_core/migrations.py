"""Reading settings that an earlier format stored, before some of today's keys existed."""

from typing import Any

_FORMAT_1: dict[str, dict[str, object]] = {
    "env": {"conventions": 1, "scores": "wrapped"},
    "network": {"standardise_observations": False, "scale_values": False},
}
"""What format 1 did, in the keys that it lacked. Keys whose defaults say the same are left out."""


def upgraded(stored: Any) -> Any:
    """A stored config, or a policy's description, with its meaning unchanged by new defaults."""
    match stored:
        case {"env": dict(env), "network": dict()} if "conventions" not in env:
            return stored | {name: keys | stored[name] for name, keys in _FORMAT_1.items()}
    return stored
