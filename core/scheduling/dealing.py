"""Which DP replica gets a request."""

from array import array
from collections import OrderedDict
from collections.abc import Sequence
from itertools import takewhile

from samesum.core.numerics.constants import KEY_BLOCK
from samesum.core.scheduling.pages import extend_keys
from samesum.core.scheduling.requests import Request

AFFINITY = 8  # tokens of load that a replica may have above another, for each token that it has seen before
REMEMBERED_PAGES = 1 << 15  # of each replica


class Dealer:
    """The replica with the fewest tokens gets it, unless another has seen its prefix and is not much fuller."""

    def __init__(self, replicas: int, *, shares_prefixes: bool) -> None:
        self._loads, self._looks = [0] * replicas, shares_prefixes and replicas > 1
        self._seen: list[OrderedDict[bytes, None]] = [OrderedDict() for _ in range(replicas)]

    def _keys(self, tokens: Sequence[int]) -> list[bytes]:
        return extend_keys([], array("i", tokens)) if self._looks else []

    def _remember(self, replica: int, keys: Sequence[bytes]) -> None:
        seen = self._seen[replica]
        for key in reversed(keys):
            seen[key] = seen.pop(key, None)
        while len(seen) > REMEMBERED_PAGES:
            seen.popitem(last=False)

    def deal(self, request: Request) -> int:
        keys = self._keys(request.prompt)
        usable = keys[: request.first_target // KEY_BLOCK]
        costs = [
            load - AFFINITY * KEY_BLOCK * len(list(takewhile(seen.__contains__, usable)))
            for load, seen in zip(self._loads, self._seen, strict=True)
        ]
        self._loads[replica := costs.index(min(costs))] += request.inputs
        self._remember(replica, keys)
        return replica

    def ended(self, replica: int, request: Request, new_tokens: Sequence[int] = ()) -> None:
        self._loads[replica] -= request.inputs
        if self._looks and request.max_tokens and new_tokens:
            self._remember(replica, self._keys((*request.prompt, *new_tokens)))


def deal(requests: Sequence[Request], replicas: int) -> list[list[int]]:
    """For each replica, the indices of its requests, by their loads alone."""
    dealer, shares = Dealer(replicas, shares_prefixes=False), [list[int]() for _ in range(replicas)]
    for index, request in enumerate(requests):
        shares[dealer.deal(request)].append(index)
    return shares
