"""The unfinished requests, as the process that takes them in knows them."""

from collections import OrderedDict
from collections.abc import Container, Iterable, Mapping, Sequence
from threading import Lock
from typing import NamedTuple

from samesum.core.scheduling.dealing import Dealer
from samesum.core.scheduling.demand import Demand
from samesum.core.scheduling.requests import Request, Result
from samesum.core.scheduling.steps import CacheSize
from samesum.core.settings.settings import Settings


class SchedulerUpdate(NamedTuple):
    """What the replicas' schedulers have not heard of yet."""

    afresh: bool  # they must first forget what they know
    size: CacheSize
    added: list[dict[int, Request]]  # by replica
    aborted: list[int]


class Backlog:
    """Any thread may add and abort, also while the ranks work. `done` has the results that nobody has taken yet."""

    def __init__(self, replicas: int, settings: Settings) -> None:
        self._lock, self._dealer = Lock(), Dealer(replicas, shares_prefixes=settings.shares_prefixes)
        self._demands, self._idle_pages = [Demand(settings) for _ in range(replicas)], [0] * replicas
        self.unfinished: dict[int, tuple[int, Request]] = {}  # by id, with its replica
        self.done: OrderedDict[int, Result] = OrderedDict()
        self._unsent: dict[int, None] = {}
        self._aborted: list[int] = []
        self._issued, self._afresh = 0, True

    def add(self, requests: Sequence[Request]) -> range:
        with self._lock:
            ids = range(self._issued, self._issued + len(requests))
            self._issued = ids.stop
            for id, request in zip(ids, requests, strict=True):
                if request.inputs:
                    self.unfinished[id], self._unsent[id] = (replica := self._dealer.deal(request), request), None
                    self._demands[replica].add(request)
                else:
                    self.done[id] = Result()
            return ids

    def _end(self, id: int, tokens: Sequence[int] = ()) -> None:
        replica, request = self.unfinished.pop(id)
        self._demands[replica].remove(request)
        self._dealer.ended(replica, request, tokens)

    def abort(self, ids: Iterable[int]) -> None:
        """Also drops their results."""
        with self._lock:
            for id in ids:
                self.done.pop(id, None)
                if id in self.unfinished:
                    self._end(id)
                    if id in self._unsent:
                        del self._unsent[id]
                    else:
                        self._aborted.append(id)

    def first_done(self, ids: Container[int]) -> int | None:
        with self._lock:
            return next((id for id in self.done if id in ids), None)

    def start_afresh(self) -> None:
        """The schedulers are gone, or their caches stale. Unfinished requests run again, and get the same bits."""
        with self._lock:
            self._afresh, self._unsent, self._aborted = True, dict.fromkeys(self.unfinished), []
            self._idle_pages = [0] * len(self._idle_pages)

    def news(self) -> object:
        """What the next `orders` will be made from."""
        with self._lock:
            return [(id, self.unfinished[id]) for id in self._unsent], list(self._aborted)

    def orders(self) -> SchedulerUpdate:
        with self._lock:
            added: list[dict[int, Request]] = [{} for _ in self._demands]
            for id in self._unsent:
                replica, request = self.unfinished[id]
                added[replica][id] = request
            sizes = [demand.size(idle) for demand, idle in zip(self._demands, self._idle_pages, strict=True)]
            size = CacheSize(*map(max, zip(*sizes, strict=True))) if self._unsent else CacheSize(0, 0)
            orders = SchedulerUpdate(self._afresh, size, added, self._aborted)
            self._afresh, self._unsent, self._aborted = False, {}, []
            return orders

    def hear(self, replica: int, finished: Mapping[int, Result], idle_pages: int) -> None:
        with self._lock:
            self._idle_pages[replica] = idle_pages
            for id, result in finished.items():
                if id in self.unfinished:
                    self._end(id, result.tokens)
                    self.done[id] = result
