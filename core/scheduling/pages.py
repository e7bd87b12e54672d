"""The pages of the KV cache: who uses them, and which tokens the full ones hold."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from itertools import takewhile

from samesum.core.numerics.constants import KEY_BLOCK


def extend_keys(keys: list[bytes], tokens: "array[int]", first_key: bytes = b"") -> list[bytes]:
    """Append the keys of the full pages that `keys` lacks, and return it.

    A key is a hash of a page's tokens, of all the tokens before them, and of `first_key`.
    """
    for page in range(len(keys), len(tokens) // KEY_BLOCK):
        previous_key = keys[-1] if keys else first_key
        page_tokens = tokens[page * KEY_BLOCK : (page + 1) * KEY_BLOCK].tobytes()
        keys.append(hashlib.blake2b(previous_key + page_tokens, digest_size=32).digest())
    return keys


class Pages:
    """A pool of numbered pages, each of which is in use, idle or empty.

    An idle page has no user, but keeps its tokens for a later sequence with the same prefix. When no empty page is
    left, the one that has been idle longest is reused.
    """

    def __init__(self) -> None:
        self.size = 0
        self._empty: list[int] = []  # taken from the end
        self._idle: OrderedDict[int, None] = OrderedDict()  # the longest idle first
        self._users: Counter[int] = Counter()
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        """Count the pages that can be taken."""
        return len(self._empty) + len(self._idle)

    @property
    def idle(self) -> int:
        """Count the pages that hold tokens, and have no user."""
        return len(self._idle)

    def grow(self, size: int) -> None:
        """Add empty pages until there are `size`. The pool never shrinks."""
        self._empty[:0] = reversed(range(self.size, size))
        self.size = max(self.size, size)

    def holding(self, keys: Iterable[bytes]) -> list[int]:
        """Return the pages that hold these keys, up to the first key that no page holds."""
        return [self._by_key[key] for key in takewhile(self._by_key.__contains__, keys)]

    def needed(self, count: int, shared: Sequence[int]) -> int:
        """Count the available pages that a sequence uses up to hold `count` pages, with `shared` among them."""
        return count - sum(page not in self._idle for page in shared)

    def share(self, pages: Iterable[int]) -> None:
        """Add a user to each of these pages."""
        for page in pages:
            self._idle.pop(page, None)
            self._users[page] += 1

    def take(self) -> int:
        """Give an available page its one user, and return it."""
        if self._empty:
            page = self._empty.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._by_key[self._keys.pop(page)]
        self._users[page] = 1
        return page

    def offer(self, page: int, key: bytes) -> None:
        """Let other sequences find a full page by its key, unless another page has that key already."""
        if self._by_key.setdefault(key, page) == page:
            self._keys[page] = key

    def forget(self, key: bytes) -> None:
        """Empty the page that holds this key, if there is one and it is idle."""
        page = self._by_key.get(key)
        if page is not None and page in self._idle:
            del self._idle[page]
            del self._by_key[key]
            del self._keys[page]
            self._empty.append(page)

    def release(self, pages: Sequence[int]) -> None:
        """Remove a user from each of a sequence's pages.

        The last ones will be reused first, because they are of no use without those before them.
        """
        for page in reversed(pages):
            self._users[page] -= 1
            if not self._users[page]:
                if page in self._keys:
                    self._idle[page] = None
                else:
                    self._empty.append(page)
