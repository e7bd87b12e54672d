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
    """Sends each request to the least loaded replica, or to one that has seen its prefix and is not much fuller.

    A replica's load is the number of input tokens of its unfinished requests.
    """

    def __init__(self, replicas: int, *, shares_prefixes: bool) -> None:
        self._loads = [0] * replicas
        self._follows_prefixes = shares_prefixes and replicas > 1
        # For each replica, the keys of the pages that it has seen. Those to forget first come first.
        self._seen: list[OrderedDict[bytes, None]] = [OrderedDict() for _ in range(replicas)]

    def _page_keys(self, request: Request, new_tokens: Sequence[int] = ()) -> list[bytes]:
        if not self._follows_prefixes:
            return []
        return extend_keys([], array("i", (*request.prompt, *new_tokens)), request.key_before_prompt)

    def _remember(self, replica: int, keys: Sequence[bytes]) -> None:
        seen = self._seen[replica]
        for key in reversed(keys):  # a later page is of no use without the earlier ones, so it is forgotten first
            seen[key] = None
            seen.move_to_end(key)
        while len(seen) > REMEMBERED_PAGES:
            seen.popitem(last=False)

    def deal(self, request: Request) -> int:
        """Choose a replica for a request, and add the request to its load."""
        keys = self._page_keys(request)
        shareable = keys[: request.first_target // KEY_BLOCK]
        costs = []
        for load, seen in zip(self._loads, self._seen, strict=True):
            seen_pages = len(list(takewhile(seen.__contains__, shareable)))
            costs.append(load - AFFINITY * KEY_BLOCK * seen_pages)
        replica = costs.index(min(costs))
        self._loads[replica] += request.inputs
        self._remember(replica, keys)
        return replica

    def ended(self, replica: int, request: Request, new_tokens: Sequence[int] = ()) -> None:
        """Take a request off its replica's load, and remember that the replica has seen its new tokens too."""
        self._loads[replica] -= request.inputs
        if self._follows_prefixes and request.max_tokens and new_tokens:
            self._remember(replica, self._page_keys(request, new_tokens))


def deal(requests: Sequence[Request], replicas: int) -> list[list[int]]:
    """Divide requests among the replicas by their loads alone, and return the indices of each replica's requests."""
    dealer = Dealer(replicas, shares_prefixes=False)
    indices: list[list[int]] = [[] for _ in range(replicas)]
    for index, request in enumerate(requests):
        indices[dealer.deal(request)].append(index)
    return indices
