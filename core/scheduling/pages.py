"""The pages of the KV cache: who uses them, and which tokens the full ones hold."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from itertools import takewhile

from samesum.core.numerics.constants import KEY_BLOCK


def extend_keys(keys: list[bytes], tokens: "array[int]") -> list[bytes]:
    """Adds those of the full pages that `keys` lacks. A key stands for a page's tokens and for all before them."""
    for page in range(len(keys), len(tokens) // KEY_BLOCK):
        own = tokens[page * KEY_BLOCK : (page + 1) * KEY_BLOCK].tobytes()
        keys.append(hashlib.blake2b(keys[-1] + own if keys else own, digest_size=32).digest())
    return keys


class Pages:
    """A page that nobody uses keeps its tokens until there is no empty one left. Then the longest unused goes first."""

    def __init__(self) -> None:
        self.size = 0
        self._empty: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._users: Counter[int] = Counter()
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._idle)

    @property
    def idle(self) -> int:
        """Those that hold tokens, and have no user."""
        return len(self._idle)

    def grow(self, size: int) -> None:
        self._empty[:0] = reversed(range(self.size, size))
        self.size = max(self.size, size)

    def holding(self, keys: Iterable[bytes]) -> list[int]:
        """The pages with the first of these keys, up to one that is missing."""
        return [self._by_key[key] for key in takewhile(self._by_key.__contains__, keys)]

    def needed(self, count: int, shared: Sequence[int]) -> int:
        """How many of the available pages it takes to hold `count`, with these among them."""
        return count - sum(page not in self._idle for page in shared)

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._idle.pop(page, None)
            self._users[page] += 1

    def take(self) -> int:
        if self._empty:
            page = self._empty.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._by_key[self._keys.pop(page)]
        self._users[page] = 1
        return page

    def offer(self, page: int, key: bytes) -> None:
        """Others may share the page from now on."""
        if self._by_key.setdefault(key, page) == page:
            self._keys[page] = key

    def release(self, pages: Sequence[int]) -> None:
        """A sequence's last pages are the first to be reused: they are of no use without those before them."""
        for page in reversed(pages):
            self._users[page] -= 1
            if not self._users[page]:
                if page in self._keys:
                    self._idle[page] = None
                else:
                    self._empty.append(page)
