"""A run's config.yaml as the experiment that it was, whichever release wrote it."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from qfleet_core.archive import DamagedFileError
from qfleet_core.migrations import upgraded
from qfleet_core.saved_policy import SavedPolicy

_READING = {"centre_images", "frame_differences"}
"""Earlier releases applied these to an own network, but recorded them only in its policies."""


def completed(stored: Any, read_policy: Callable[..., SavedPolicy | None]) -> Any:
    match stored := upgraded(stored):
        case {"network": {"kind": str(kind)} as keys} if (
            ":" in kind and "centre_images" not in keys
        ):
            for which in ("latest", "best"):
                with suppress(DamagedFileError):
                    if policy := read_policy(which):
                        used = policy.info.network.model_dump(include=_READING)
                        # Without a stack there are no differences, and the key may not be named.
                        used["frame_differences"] &= policy.info.spec.stack > 1
                        return stored | {"network": used | keys}
    return stored
