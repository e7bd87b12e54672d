"""The host's table of requests. A request is in it from its arrival until its result is taken, or it is aborted."""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from threading import Lock

from samesum.core.adapters.adapter import Adapter
from samesum.core.adapters.versions import AdapterVersion
from samesum.core.scheduling.dealing import Dealer
from samesum.core.scheduling.demand import Demand
from samesum.core.scheduling.messages import NewTokens, Occupancy, SchedulerUpdate, TurnReport
from samesum.core.scheduling.requests import Request, Result, WeightSpan
from samesum.core.scheduling.slots import AdapterSlots
from samesum.core.scheduling.steps import CacheSize
from samesum.core.settings.settings import Settings

OnTokens = Callable[[int, NewTokens], object]  # gets a request's index among those added with it, and its new tokens
_LOCK_SECONDS = 1.0  # that `abandon` waits for the table


@dataclass(slots=True)
class Entry:
    """All that the host knows of one request."""

    id: int
    first_id: int  # of the requests that were added with it. A submission is known by this id
    request: Request
    is_submitted: bool  # no call waits for it, so its result is handed out by `first_ended_submitted`
    on_tokens: OnTokens | None
    replica: int = 0
    result: Result | None = None  # once it has ended
    so_far: Result | None = None  # until then, the tokens that the host has heard of, if any

    def result_now(self) -> Result:
        """Return the request's result, or if it is unfinished, the result that aborting it now gives."""
        return self.result or replace(self.so_far or Result(), is_aborted=True)


class Backlog:
    """Holds the requests, and works out what the replicas must be told of them.

    A request with an adapter is held back until that adapter has a slot. Any thread may add and remove requests, also
    while the ranks work.
    """

    def __init__(self, replicas: int, settings: Settings) -> None:
        self._lock = Lock()
        self._entries: dict[int, Entry] = {}
        self._next_id = 0
        self.unfinished_count = 0
        self.weight_version = 0  # at which the model's weights last changed
        self._abandoned: deque[int] = deque()  # ids that are yet to be removed

        # These spare a search of the table. A dict with no values is an ordered set.
        self._submissions: dict[int, dict[int, None]] = {}  # the ids that are left of each, by its first id
        self._ended_submitted: OrderedDict[int, None] = OrderedDict()

        # These make the next update.
        self._unsent: dict[int, None] = {}
        self._aborted: list[int] = []
        self._afresh = True

        self._slots = AdapterSlots(settings.max_loras)
        self._dealer = Dealer(replicas, shares_prefixes=settings.shares_prefixes)
        self._demands = [Demand(settings) for _ in range(replicas)]
        self._idle_pages = [0] * replicas
        self._occupancies = [Occupancy()] * replicas

    def add(self, requests: Sequence[Request], *, submitted: bool = False, on_tokens: OnTokens | None = None) -> range:
        """Send each request to a replica with the next update, and return their ids.

        `on_tokens` hears of each new token once, during the turn that computes it.
        """
        with self._lock:
            ids = range(self._next_id, self._next_id + len(requests))
            self._next_id = ids.stop
            for id, request in zip(ids, requests, strict=True):
                entry = Entry(id, ids.start, request, submitted, on_tokens)
                if request.inputs:
                    entry.replica = self._dealer.deal(request)
                    self._demands[entry.replica].add(request)
                    self.unfinished_count += 1
                self._entries[id] = entry
                if submitted:
                    self._submissions.setdefault(ids.start, {})[id] = None
                if request.inputs:
                    self._unsent[id] = None
                else:
                    self._store_result(entry, Result())
            return ids

    def _add_weight_versions(self, entry: Entry, result: Result) -> None:
        """Note that the tokens of a result that have no version yet came from the request's present weights."""
        request = entry.request
        spans = result.weight_spans
        known = len(result.weight_versions)
        is_as_before = bool(spans) and (spans[-1].version, spans[-1].adapter) == (self.weight_version, request.adapter)
        if not is_as_before and known < len(result.tokens):
            spans.append(WeightSpan(known, self.weight_version, request.adapter and request.adapter.without_values()))
        if request.max_tokens:
            version = max(self.weight_version, request.adapter.weight_version if request.adapter else 0)
            result.weight_versions += [version] * (len(result.tokens) - len(result.weight_versions))

    def _store_result(self, entry: Entry, result: Result) -> None:
        if entry.so_far:
            result.weight_versions = entry.so_far.weight_versions
            result.weight_spans = entry.so_far.weight_spans if entry.request.max_tokens else []
        self._add_weight_versions(entry, result)
        entry.result = result
        entry.so_far = None
        if entry.is_submitted:
            self._ended_submitted[entry.id] = None

    def _unload_replica(self, entry: Entry, new_tokens: Sequence[int] = ()) -> None:
        """Stop counting a request as work of its replica."""
        self.unfinished_count -= 1
        self._demands[entry.replica].remove(entry.request)
        self._dealer.ended(entry.replica, entry.request, new_tokens)
        if entry.request.adapter:
            self._slots.leave(entry.id, entry.request.adapter)

    def remove(self, ids: Iterable[int]) -> None:
        """Forget these requests and their results. Those that are unfinished are aborted."""
        with self._lock:
            for id in ids:
                if id in self._entries:
                    self._remove(self._entries[id])

    def abandon(self, ids: Iterable[int]) -> None:
        """Do what `remove` does, for a finaliser. The garbage collector may run that in a thread that has the lock.

        In that case the requests leave with the next update.
        """
        self._abandoned.extend(ids)
        if self._lock.acquire(timeout=_LOCK_SECONDS):
            try:
                self._remove_abandoned()
            finally:
                self._lock.release()

    def _remove_abandoned(self) -> None:
        while self._abandoned:
            if entry := self._entries.get(self._abandoned.popleft()):
                self._remove(entry)

    def abort(self, ids: Iterable[int]) -> None:
        """End those of these requests that are unfinished. They stay in the table, with what they have generated."""
        with self._lock:
            for entry in filter(None, map(self._entries.get, ids)):
                if entry.result is None:
                    self._withdraw(entry)
                    self._store_result(entry, entry.result_now())

    def _remove(self, entry: Entry) -> None:
        if entry.is_submitted:
            # In this order it can be repeated after an interruption, since the request is still listed as ended.
            ids_left = self._submissions.get(entry.first_id, {})
            ids_left.pop(entry.id, None)
            if not ids_left:
                self._submissions.pop(entry.first_id, None)
            self._ended_submitted.pop(entry.id, None)
        del self._entries[entry.id]
        if entry.result is None:
            self._withdraw(entry)

    def _withdraw(self, entry: Entry) -> None:
        """Take an unfinished request away from its replica, or see that it is never sent."""
        adapter = entry.request.adapter
        was_sent = entry.id not in self._unsent and not (adapter and self._slots.is_waiting(entry.id, adapter))
        self._unsent.pop(entry.id, None)
        self._unload_replica(entry)
        if was_sent:
            self._aborted.append(entry.id)

    def results(self, ids: Iterable[int]) -> list[Result]:
        """Return the results of those of these requests that have ended."""
        with self._lock:
            results = (self._entries[id].result for id in ids)
            return [result for result in results if result is not None]

    def tokens_after(self, id: int, start: int) -> NewTokens:
        """Return what the host knows of a request's result after its first `start` tokens."""
        with self._lock:
            entry = self._entries[id]
            return NewTokens.after(start, entry.result or entry.so_far or Result(), has_ended=bool(entry.result))

    @property
    def has_work(self) -> bool:
        """Say whether a turn would do anything: run a request, or free the pages of an aborted one."""
        return bool(self.unfinished_count or self._aborted)

    @property
    def occupancy(self) -> Occupancy:
        """Add up what the replicas last reported. Requests that they have not heard of count as waiting."""
        total = Occupancy(*map(sum, zip(*self._occupancies, strict=True)))
        unfinished = self.unfinished_count
        running = min(total.running, unfinished)
        return total._replace(running=running, waiting=unfinished - running)

    def unfinished_among(self, ids: Iterable[int]) -> set[int]:
        """Return those of these ids whose requests are in the table, and have not ended."""
        with self._lock:
            return {entry.id for entry in filter(None, map(self._entries.get, ids)) if entry.result is None}

    def from_first_unfinished(self, ids: range) -> range:
        """Return what is left of these ids without those at their start whose requests have ended."""
        with self._lock:
            return range(next((id for id in ids if self._entries[id].result is None), ids.stop), ids.stop)

    @property
    def has_submissions(self) -> bool:
        return bool(self._submissions)

    def submission(self, first_id: int) -> list[Entry]:
        """Return the requests that are left of a submission."""
        with self._lock:
            return [self._entries[id] for id in self._submissions.get(first_id, ())]

    def first_ended_submitted(self) -> Entry | None:
        """Return the submitted request that ended first, if any has. It stays in the table."""
        with self._lock:
            return next((self._entries[id] for id in self._ended_submitted), None)

    def keep_learned_slot(self) -> None:
        """Leave the slot of the adapter that is being learned to the learners. Call this before any request."""
        self._slots.keep_learned_slot()

    @property
    def waits_for_slots(self) -> bool:
        """Say whether the latest update held any request back, because its adapter has no slot yet."""
        return self._slots.has_waiting

    def start_afresh(self, *, keeps_adapters: bool = False) -> None:
        """Note that the schedulers are gone, or their caches stale. Call this only between turns.

        Unfinished requests are computed again, and go on from the tokens that the host has heard of.
        With `keeps_adapters`, the runners' slots are known to be as they were.
        """
        with self._lock:
            self._slots.forget_requests()
            if not keeps_adapters:
                self._slots.forget_adapters()
            self._afresh = True
            self._unsent = {id: None for id, entry in self._entries.items() if entry.result is None}
            self._aborted = []
            self._idle_pages = [0] * len(self._idle_pages)
            self._occupancies = [Occupancy(pages=occupancy.pages) for occupancy in self._occupancies]

    def replace_adapter(self, adapter: AdapterVersion) -> bool:
        """Give this version to the unfinished requests for an adapter of its name, and say whether there were any.

        If so, call `start_afresh` before the next turn.
        """
        with self._lock:
            entries = [
                entry
                for entry in self._entries.values()
                if entry.result is None and entry.request.adapter and entry.request.adapter.name == adapter.name
            ]
            for entry in entries:
                entry.request = replace(entry.request, adapter=adapter)
            return bool(entries)

    def pending_changes(self) -> object:
        """Return what the next update will be made from, for a launcher's processes to compare."""
        with self._lock:
            unsent = (self._entries[id] for id in self._unsent)
            return [(entry.id, entry.replica, entry.request) for entry in unsent], list(self._aborted)

    def _take_startable(self) -> dict[int, Request]:
        """Return the requests that can go to the replicas now, by id, and let the other new ones wait for a slot."""
        startable: dict[int, Request] = {}
        for id in self._unsent:
            request = self._entries[id].request
            if request.adapter:
                self._slots.wait(id, request.adapter)
            else:
                startable[id] = request
        if not self._slots.has_waiting:
            return startable
        for id, adapter in self._slots.let_in().items():
            startable[id] = replace(self._entries[id].request, adapter=adapter)
        return dict(sorted(startable.items()))

    def take_unsent_adapters(self) -> dict[int, Adapter]:
        """Return the adapters that the latest update gave slots to, by slot. The ranks need them before it."""
        with self._lock:
            return self._slots.take_unsent()

    def take_update(self) -> SchedulerUpdate:
        """Return what the schedulers have not heard of yet, and count it as sent."""
        with self._lock:
            self._remove_abandoned()
            added: list[dict[int, Request]] = [{} for _ in self._demands]
            streamed = set()
            earlier = {}
            startable = self._take_startable()
            for id, request in startable.items():
                entry = self._entries[id]
                added[entry.replica][id] = request
                if entry.on_tokens:
                    streamed.add(id)
                if entry.so_far and request.max_tokens:
                    earlier[id] = entry.so_far
            sizes = [demand.size(idle) for demand, idle in zip(self._demands, self._idle_pages, strict=True)]
            largest = CacheSize(*map(max, zip(*sizes, strict=True)))
            size = largest if startable else CacheSize(0, 0)
            update = SchedulerUpdate(self._afresh, size, added, self._aborted, streamed, earlier)
            self._afresh = False
            self._unsent = {}
            self._aborted = []
            return update

    def _store_ended(self, entry: Entry, result: Result) -> None:
        self._store_result(entry, result)
        self._unload_replica(entry, result.tokens)

    def _store_tokens(self, entry: Entry, new_tokens: NewTokens) -> NewTokens:
        """Add to an unfinished request's tokens, and return those that are new. A score that is rerun repeats some."""
        so_far = entry.so_far = entry.so_far or Result()
        known = len(so_far.tokens)
        if repeated := known - new_tokens.start:
            _, tokens, logprobs, top, result = new_tokens
            new_tokens = NewTokens(known, tokens[repeated:], logprobs[repeated:], top[repeated:], result)
        if new_tokens.result:
            self._store_ended(entry, new_tokens.result)
        else:
            so_far.tokens += new_tokens.tokens
            so_far.logprobs += new_tokens.logprobs
            so_far.top += new_tokens.top
            self._add_weight_versions(entry, so_far)
        return new_tokens

    def hear_tokens(self, new_tokens: Mapping[int, NewTokens]) -> None:
        """Store new tokens by their requests' ids, and pass them on to the listeners."""
        with self._lock:
            entries = filter(None, map(self._entries.get, new_tokens))
            stored = [(entry, self._store_tokens(entry, new_tokens[entry.id])) for entry in entries if not entry.result]
        for entry, unheard in stored:  # with no lock, so that a listener may add and remove requests
            if entry.on_tokens and unheard.tokens:
                entry.on_tokens(entry.id - entry.first_id, unheard)

    def hear_report(self, replica: int, report: TurnReport) -> None:
        """Store the results of a replica's turn, except those of requests that were removed meanwhile."""
        self.hear_tokens(report.new_tokens or {})
        with self._lock:
            self._idle_pages[replica] = report.idle_pages
        self.hear_results(report.finished, {replica: report.occupancy})

    def hear_results(self, results: Mapping[int, Result], occupancies: Mapping[int, Occupancy]) -> None:
        """Store results by their requests' ids, and the occupancies that they leave by replica."""
        with self._lock:
            for replica, occupancy in occupancies.items():
                self._occupancies[replica] = occupancy
            for id, result in results.items():
                entry = self._entries.get(id)
                if entry and entry.result is None:
                    self._store_ended(entry, result)
