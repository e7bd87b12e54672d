"""The scheduler's pages for layers with a window. A sequence gives each back once the window has passed it."""

from collections.abc import Sequence as Items

from samesum.core.numerics.constants import KEY_BLOCK
from samesum.core.scheduling.pages import Pages
from samesum.core.scheduling.sequence import Sequence
from samesum.core.scheduling.steps import WindowCache, pages_for


class Windows:
    """A page that is given back keeps its tokens as any other, so a prefix is shared while its last window is held."""

    def __init__(self, cache: WindowCache) -> None:
        self._cache, self.pages = cache, Pages()

    def _first_read(self, sequence: Sequence, shared: int) -> int:
        return self._cache.first_page(sequence.start_after(shared))

    def longest_prefix(self, sequence: Sequence, keys: Items[bytes]) -> int:
        """The most of these pages that it could start after."""
        longest = first = 0
        for count, key in enumerate(keys, 1):
            if not self.pages.holding([key]):
                first = count
            elif first <= self._first_read(sequence, count):
                longest = count
        return longest

    def admit(self, sequence: Sequence, keys: Items[bytes], spare: int) -> bool:
        """After the pages with these keys, if there is room for its window. Else nothing changes."""
        shared = self.pages.holding(keys[(first := self._first_read(sequence, len(keys))) :])
        count = min(pages_for(len(sequence.tokens)) - first, self._cache.most_pages)
        if self.pages.needed(count, shared) + spare > self.pages.available:
            return False
        self.pages.share(shared)
        sequence.window_pages, sequence.behind = (*[0] * first, *shared), first
        return True

    def slide(self, sequence: Sequence) -> None:
        """Before any page is taken for a step."""
        if (first := self._cache.first_page(sequence.scheduled)) > sequence.behind:
            self.pages.release(sequence.window_pages[sequence.behind : first][::-1])
            sequence.behind = first

    def room(self, sequence: Sequence) -> int:
        """The tokens that it could take next."""
        return (len(sequence.window_pages) + self.pages.available) * KEY_BLOCK - sequence.scheduled

    def extend(self, sequence: Sequence, tokens: int) -> None:
        if (missing := pages_for(sequence.scheduled + tokens) - len(sequence.window_pages)) > 0:
            sequence.window_pages += tuple(self.pages.take() for _ in range(missing))

    def offer(self, sequence: Sequence, index: int) -> None:
        if index >= sequence.behind:
            self.pages.offer(sequence.window_pages[index], sequence.keys[index])

    def release(self, sequence: Sequence) -> None:
        self.pages.release(sequence.window_pages[sequence.behind :])
        sequence.window_pages, sequence.behind = (), 0
