"""What the scheduler asks of every kind of cache."""

from collections.abc import Iterable
from typing import Protocol

from samesum.core.scheduling.pages import Pages
from samesum.core.scheduling.sequence import Sequence
from samesum.core.scheduling.steps import Runner


class CacheKind(Protocol):
    """Tracks which sequence holds which part of one kind of cache. The memory itself is the runner's.

    A `prefix` is a list of the keys of a sequence's first full pages, as `extend_keys` makes them. The scheduler asks
    the kinds in order, and each may shorten the prefix or the number of tokens that those before it allowed.
    """

    pages: Pages

    def resize(self, runner: Runner, capacity: int) -> None:
        """Take on the memory that the runner has reserved, now that the cache has `capacity` pages of tokens."""

    def longest_prefix(self, sequence: Sequence, prefix: list[bytes]) -> int:
        """Return the most pages of this prefix that a waiting sequence could skip, because they are cached."""

    def is_worth_waiting(self, sequence: Sequence, prefix: list[bytes]) -> bool:
        """Say whether a waiting sequence could skip more of this prefix once the step that is being chosen has run."""
        return False

    def can_admit(self, sequence: Sequence, prefix: list[bytes], spare: int) -> bool:
        """Say whether a waiting sequence can start after this cached prefix, and leave `spare` pages available."""

    def admit(self, sequence: Sequence, prefix: list[bytes]) -> None:
        """Give a waiting sequence the cached prefix, and what else it needs to start. Every kind has agreed to it."""

    def grow(self, sequence: Sequence, tokens: int) -> int:
        """Make room for up to `tokens` more tokens of a running sequence, and return how many fit, which may be 0."""

    def share(self, sequence: Sequence, indices: range) -> None:
        """Let other sequences use these pages of a sequence, which it has just filled."""

    def free_unread(self, running: Iterable[Sequence]) -> None:
        """Take back what these sequences will never read again. It is called before any of them grows for a step."""

    def free(self, sequence: Sequence) -> None:
        """Take back everything that a sequence holds."""
