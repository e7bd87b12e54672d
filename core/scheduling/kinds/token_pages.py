"""The cache of layers that attend to every earlier token."""

from collections.abc import Iterable

from samesum.core.numerics.constants import KEY_BLOCK
from samesum.core.scheduling.kinds.kind import CacheKind
from samesum.core.scheduling.pages import Pages
from samesum.core.scheduling.sequence import Sequence
from samesum.core.scheduling.steps import Runner, pages_for


class TokenPages(CacheKind):
    """A sequence starts with pages for all its known tokens, takes one more at a time, and keeps them all."""

    def __init__(self, pages: Pages) -> None:
        self.pages = pages

    def resize(self, runner: Runner, capacity: int) -> None:
        self.pages.grow(capacity)

    def longest_prefix(self, sequence: Sequence, prefix: list[bytes]) -> int:
        return len(self.pages.holding(prefix))

    def can_admit(self, sequence: Sequence, prefix: list[bytes], spare: int) -> bool:
        needed = self.pages.needed(pages_for(len(sequence.tokens)), self.pages.holding(prefix))
        return needed + spare <= self.pages.available

    def admit(self, sequence: Sequence, prefix: list[bytes]) -> None:
        shared = self.pages.holding(prefix)
        self.pages.share(shared)
        missing = pages_for(len(sequence.tokens)) - len(shared)
        sequence.pages = (*shared, *(self.pages.take() for _ in range(missing)))

    def grow(self, sequence: Sequence, tokens: int) -> int:
        # `admit` took pages for the known tokens, so only a sequence that decodes can reach the end of its last page.
        if sequence.scheduled == len(sequence.pages) * KEY_BLOCK:
            if not self.pages.available:
                return 0
            sequence.pages += (self.pages.take(),)
        return tokens

    def share(self, sequence: Sequence, indices: range) -> None:
        for index in indices:
            self.pages.offer(sequence.pages[index], sequence.keys[index])

    def free_unread(self, running: Iterable[Sequence]) -> None:
        """Free nothing, because every new token reads all the pages before it."""

    def free(self, sequence: Sequence) -> None:
        self.pages.release(sequence.pages)
        sequence.pages = ()
