"""The cache of layers that attend only to a sliding window of the latest tokens."""

from collections.abc import Iterable

from samesum.core.numerics.constants import KEY_BLOCK
from samesum.core.scheduling.kinds.kind import CacheKind
from samesum.core.scheduling.pages import Pages
from samesum.core.scheduling.sequence import Sequence
from samesum.core.scheduling.steps import Runner, WindowCache, pages_for


class WindowPages(CacheKind):
    """A sequence takes pages as it goes, and gives each back once the window has passed it.

    A page that is given back keeps its tokens like any other, so a prefix can be shared while its last window is held.
    """

    def __init__(self, window: WindowCache) -> None:
        self._window = window
        self.pages = Pages()

    def _first_page_read(self, sequence: Sequence, prefix_pages: int) -> int:
        """Return the index of the first page that the sequence reads, if it starts after a prefix of this length."""
        return self._window.first_page(sequence.start_after(prefix_pages))

    def resize(self, runner: Runner, capacity: int) -> None:
        if runner.window_cache:
            self.pages.grow(min(runner.window_cache.pages, capacity))

    def longest_prefix(self, sequence: Sequence, prefix: list[bytes]) -> int:
        longest = 0
        cached_from = 0  # the index after the latest page that is missing
        for length, key in enumerate(prefix, 1):
            if not self.pages.holding([key]):
                cached_from = length
            elif cached_from <= self._first_page_read(sequence, length):
                longest = length
        return longest

    def can_admit(self, sequence: Sequence, prefix: list[bytes], spare: int) -> bool:
        first = self._first_page_read(sequence, len(prefix))
        in_window = min(pages_for(len(sequence.tokens)) - first, self._window.most_pages)
        needed = self.pages.needed(in_window, self.pages.holding(prefix[first:]))
        return needed + spare <= self.pages.available

    def admit(self, sequence: Sequence, prefix: list[bytes]) -> None:
        first = self._first_page_read(sequence, len(prefix))
        shared = self.pages.holding(prefix[first:])
        self.pages.share(shared)
        sequence.window_pages = (*[0] * first, *shared)  # the window hides the first ones, so any page will do
        sequence.first_window_page = first

    def grow(self, sequence: Sequence, tokens: int) -> int:
        held = len(sequence.window_pages)
        room = (held + self.pages.available) * KEY_BLOCK - sequence.scheduled
        tokens = min(tokens, room)
        if (missing := pages_for(sequence.scheduled + tokens) - held) > 0:
            sequence.window_pages += tuple(self.pages.take() for _ in range(missing))
        return tokens

    def share(self, sequence: Sequence, indices: range) -> None:
        for index in indices:
            if index >= sequence.first_window_page:
                self.pages.offer(sequence.window_pages[index], sequence.keys[index])

    def free_unread(self, running: Iterable[Sequence]) -> None:
        for sequence in running:
            first = self._window.first_page(sequence.scheduled)
            if first > sequence.first_window_page:
                passed = sequence.window_pages[sequence.first_window_page : first]
                self.pages.release(passed[::-1])  # reversed, so that the oldest is reused first
                sequence.first_window_page = first

    def free(self, sequence: Sequence) -> None:
        self.pages.release(sequence.window_pages[sequence.first_window_page :])
        sequence.window_pages = ()
        sequence.first_window_page = 0
