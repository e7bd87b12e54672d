"""The cache of layers that attend only to a sliding window of the latest tokens."""

from collections.abc import Iterable

from samesum.core.model.spec import CacheForm
from samesum.core.numerics.constants import KEY_BLOCK
from samesum.core.scheduling.kinds.kind import CacheKind
from samesum.core.scheduling.pages import Pages
from samesum.core.scheduling.sequence import Sequence
from samesum.core.scheduling.steps import Pool, Runner, pages_for

_FORM = CacheForm.WINDOW_PAGES


def pages_in_window(window: int) -> int:
    """Return the most pages that one token reads, if it sees `window` keys."""
    return pages_for(window - 1) + 1


class WindowPages(CacheKind):
    """A sequence takes pages as it goes, and gives each back once the window has passed it.

    A page that is given back keeps its tokens like any other, so a prefix can be shared while its last window is held.
    A sequence's table keeps an entry for each page that the window has passed. Those are never read.
    """

    def __init__(self, pool: Pool) -> None:
        self._window = pool.reach
        self._first_held: dict[int, int] = {}  # by a running sequence's id, the index of the first page that it holds
        self.pages = Pages()

    def _first_page_read(self, position: int) -> int:
        """Return the index of the first page that the token at this position reads."""
        return max(position + 1 - self._window, 0) // KEY_BLOCK

    def _first_page_after(self, sequence: Sequence, prefix_pages: int) -> int:
        """Return the index of the first page that the sequence reads, if it starts after a prefix of this length."""
        return self._first_page_read(sequence.start_after(prefix_pages))

    def resize(self, runner: Runner, capacity: int) -> None:
        self.pages.grow(min(runner.other_pools[_FORM].pages, capacity))

    def longest_prefix(self, sequence: Sequence, prefix: list[bytes]) -> int:
        longest = 0
        cached_from = 0  # the index after the latest page that is missing
        for length, key in enumerate(prefix, 1):
            if not self.pages.holding([key]):
                cached_from = length
            elif cached_from <= self._first_page_after(sequence, length):
                longest = length
        return longest

    def can_admit(self, sequence: Sequence, prefix: list[bytes], spare: int) -> bool:
        first = self._first_page_after(sequence, len(prefix))
        in_window = min(pages_for(len(sequence.tokens)) - first, pages_in_window(self._window))
        needed = self.pages.needed(in_window, self.pages.holding(prefix[first:]))
        return needed + spare <= self.pages.available

    def admit(self, sequence: Sequence, prefix: list[bytes]) -> None:
        first = self._first_page_after(sequence, len(prefix))
        shared = self.pages.holding(prefix[first:])
        self.pages.share(shared)
        sequence.set_other_pages(_FORM, (*[0] * first, *shared))  # the window hides the first, so any page will do
        self._first_held[sequence.id] = first

    def grow(self, sequence: Sequence, tokens: int) -> int:
        table = sequence.other_pages[_FORM]
        if sequence.scheduled + tokens <= len(table) * KEY_BLOCK:
            return tokens
        room = (len(table) + self.pages.available) * KEY_BLOCK - sequence.scheduled
        tokens = min(tokens, room)
        missing = pages_for(sequence.scheduled + tokens) - len(table)
        sequence.set_other_pages(_FORM, (*table, *(self.pages.take() for _ in range(missing))))
        return tokens

    def share(self, sequence: Sequence, indices: range) -> None:
        for index in indices:
            if index >= self._first_held[sequence.id]:
                self.pages.offer(sequence.other_pages[_FORM][index], sequence.keys[index])

    def free_unread(self, running: Iterable[Sequence]) -> None:
        for sequence in running:
            first_read = self._first_page_read(sequence.scheduled)
            first_held = self._first_held[sequence.id]
            if first_read > first_held:
                passed = sequence.other_pages[_FORM][first_held:first_read]
                self.pages.release(passed[::-1])  # reversed, so that the oldest is reused first
                self._first_held[sequence.id] = first_read

    def free(self, sequence: Sequence) -> None:
        first_held = self._first_held.pop(sequence.id)
        self.pages.release(sequence.other_pages[_FORM][first_held:])
        sequence.set_other_pages(_FORM, ())
