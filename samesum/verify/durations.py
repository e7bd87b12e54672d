"""Says beforehand how long prefills will take."""

from collections.abc import Sequence

from samesum.core.scheduling.requests import Request
from samesum.loaded import LoadedModel


def seconds_for(model: LoadedModel, prefills: Sequence[Request]) -> float | None:
    """Estimate the time that this machine takes for these requests."""
    return None


def in_words(seconds: float) -> str:
    """Round a duration, and give it a unit."""
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{max(seconds, 1):.0f} s"
