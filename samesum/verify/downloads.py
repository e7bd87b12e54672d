"""Limits what is downloaded only because someone else's results or run name it."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from samesum.core.errors import InputError
from samesum.core.model.source import checking_downloads

MOST_UNASKED_BYTES = 2 * 10**9
_LEAST_TOLD_BYTES = 10**6


def limited_downloads(chosen_model: str | None, tell: Callable[[str], object]) -> AbstractContextManager[None]:
    """Return a context that announces downloads, and refuses large ones of anything but the user's `chosen_model`."""
    unasked_bytes = 0

    def check(repository: str, size: int) -> None:
        nonlocal unasked_bytes
        if repository == chosen_model:
            return
        if unasked_bytes + size > MOST_UNASKED_BYTES:
            raise InputError(
                f"{repository} needs a download of {size / 1e9:.1f} GB, and verify fetches at most "
                f"{MOST_UNASKED_BYTES / 1e9:.0f} GB unasked; to allow it, give --model {repository}"
            )
        unasked_bytes += size
        if size >= _LEAST_TOLD_BYTES:
            tell(f"downloading {size / 1e6:,.0f} MB of {repository} from the Hugging Face hub")

    return checking_downloads(check)
