"""Batches requests into steps: first come, first served, with shared prefixes and long prompts cut into chunks.

Where the bits are promised, nothing here can change one. So a page may serve any sequence with its tokens, and a
sequence that had to give its pages up is simply computed again.
"""

import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection
from typing import NamedTuple

from samesum.core.numerics.constants import KEY_BLOCK
from samesum.core.scheduling.demand import cache_size
from samesum.core.scheduling.pages import Pages, extend_keys
from samesum.core.scheduling.requests import Request, Result
from samesum.core.scheduling.sequence import Sequence
from samesum.core.scheduling.steps import MAX_STEP_TOKENS, CacheSize, Chunk, Runner, StepOutput, pages_for
from samesum.core.scheduling.windows import Windows
from samesum.core.settings.settings import Settings
from samesum.core.text.decoding import Detokenizer


class StepNews(NamedTuple):
    tokens: int  # of the requests' `inputs`, those that were run for the first time, or made needless
    finished: dict[int, Result]  # by id


class _Started(NamedTuple):
    rows: list[tuple[Sequence, slice]]  # of the output
    wait: Callable[[], StepOutput]
    ended: float | None  # known on a CPU, which is done with a step once it has started it


class Scheduler:
    """For one DP replica. Each of its ranks has one, and makes the same calls.

    `counts` has the tokens that were `cached` when their request started, and the `preemptions`. Requests with stop
    texts need `detokenizer`.
    """

    def __init__(self, runner: Runner, settings: Settings) -> None:
        self.runner, self._settings = runner, settings
        self.counts: Counter[str] = Counter()
        self.detokenizer: Detokenizer | None = None
        self.clear()

    def clear(self) -> None:
        """Forgets all requests, and what the cache holds."""
        self.pages, self._progress = Pages(), 0
        self.windows: Windows | None = None
        self.unfinished: dict[int, Sequence] = {}
        self._waiting: OrderedDict[int, Sequence] = OrderedDict()
        self._running: dict[int, Sequence] = {}  # the oldest first, and each older than all that wait
        self._started: _Started | None = None

    def reserve(self, size: CacheSize) -> None:
        """Every request that is added must fit the cache by itself."""
        self.pages.grow(min(self.runner.reserve(size), size.pages))
        if cache := self.runner.window_cache:
            self.windows = self.windows or Windows(cache)
            self.windows.pages.grow(min(cache.pages, self.pages.size))

    def add(self, id: int, request: Request) -> None:
        """It must have inputs."""
        assert id not in self.unfinished and 0 < pages_for(request.inputs) <= self.pages.size
        self.unfinished[id] = self._waiting[id] = Sequence(id, request)

    def abort(self, id: int) -> None:
        """Does nothing to a request that has ended."""
        if sequence := self.unfinished.pop(id, None):
            self._waiting.pop(id, None)
            self._release(sequence)

    def step(self) -> StepNews:
        """Starts a step, and then takes in the one before it. So the device has work while the host does its own.

        A request that turns out to have stopped wastes one row.
        """
        chunks, before, self._started = self._schedule(), self._started, None
        scheduled = [self.unfinished[chunk.request] for chunk in chunks]
        if chunks:
            rows, stop = [], 0
            for sequence, chunk in zip(scheduled, chunks, strict=True):
                first, stop = stop, stop + chunk.outputs
                if stop > first:
                    rows.append((sequence, slice(first, stop)))
                    sequence.last_row = stop - 1
            wait = self.runner.start(chunks)
            self._started = _Started(rows, wait, time.perf_counter() if self._settings.device == "cpu" else None)
        finished = self._take_in(before) if before else {}
        for sequence in scheduled:
            if sequence.scheduled == sequence.request.inputs:
                self._release(sequence)
        tokens, self._progress = self._progress, 0
        return StepNews(tokens, finished)

    def _schedule(self) -> list[Chunk]:
        """Only the youngest running sequence can be in its prefill, so the others' rows come first."""
        chunks: list[Chunk] = []
        budget, preemptions = min(self._settings.max_num_batched_tokens, MAX_STEP_TOKENS), self.counts["preemptions"]
        if self.windows:
            for sequence in self._running.values():
                self.windows.slide(sequence)
        for sequence in list(self._running.values()):
            if budget and sequence.id in self._running and self._has_room(sequence):
                chunks.append(self._next_chunk(sequence, budget))
                budget -= len(chunks[-1].tokens)
        if not self._waiting or self.counts["preemptions"] > preemptions:
            return chunks
        spare = sum(sequence.will_grow for sequence in self._running.values())  # or a start would soon be undone
        while budget and self._waiting and len(self._running) < self._settings.max_num_seqs:
            if chunks and chunks[-1].stop < len(self.unfinished[chunks[-1].request].tokens):
                break  # the windows' pages have cut a prompt short
            if not self._admit(sequence := next(iter(self._waiting.values())), spare):
                break
            chunks.append(self._next_chunk(sequence, budget))
            budget, spare = budget - len(chunks[-1].tokens), spare + sequence.will_grow
        return chunks

    def _has_room(self, sequence: Sequence) -> bool:
        """For one more token. The youngest give way, so the oldest always goes on."""
        while True:
            if sequence.scheduled == len(sequence.pages) * KEY_BLOCK and self.pages.available:
                sequence.pages += (self.pages.take(),)
            if sequence.scheduled < len(sequence.pages) * KEY_BLOCK and (
                not self.windows or self.windows.room(sequence)
            ):
                return True
            self._release(youngest := next(reversed(self._running.values())))
            self._waiting[youngest.id] = youngest
            self._waiting.move_to_end(youngest.id, last=False)
            self.counts["preemptions"] += 1
            if youngest is sequence:
                return False

    def _admit(self, sequence: Sequence, spare: int) -> bool:
        """With pages for its known tokens. A row that has a target is computed even if its page is shared."""
        keys = extend_keys(sequence.keys, sequence.tokens) if self._settings.shares_prefixes else []
        shared, count = self.pages.holding(keys[: sequence.next_target // KEY_BLOCK]), pages_for(len(sequence.tokens))
        if self.windows:
            shared = shared[: self.windows.longest_prefix(sequence, keys[: len(shared)])]
        if self.pages.needed(count, shared) + spare > self.pages.available:
            return False
        if self.windows and not self.windows.admit(sequence, keys[: len(shared)], spare):
            return False
        self.pages.share(shared)
        sequence.pages = (*shared, *(self.pages.take() for _ in range(count - len(shared))))
        sequence.offered, sequence.scheduled = len(shared), sequence.start_after(len(shared))
        if not sequence.furthest:
            self.counts["cached"] += sequence.scheduled
        self._running[sequence.id] = self._waiting.pop(sequence.id)
        return True

    def _next_chunk(self, sequence: Sequence, budget: int) -> Chunk:
        """Later chunks of the same step may already read the pages that this one fills."""
        if self.windows:
            budget = min(budget, self.windows.room(sequence), max(len(sequence.tokens) - sequence.scheduled, 1))
            self.windows.extend(sequence, budget)
        chunk = sequence.next_chunk(budget)
        self._advance(sequence, sequence.scheduled)
        self._offer(sequence)
        return chunk

    def _advance(self, sequence: Sequence, tokens: int) -> None:
        if tokens > sequence.furthest:
            self._progress, sequence.furthest = self._progress + tokens - sequence.furthest, tokens

    def _offer(self, sequence: Sequence) -> None:
        full = min(sequence.scheduled, len(sequence.tokens)) // KEY_BLOCK
        if full > sequence.offered and self._settings.shares_prefixes:
            keys = extend_keys(sequence.keys, sequence.tokens)
            for index in range(sequence.offered, full):
                self.pages.offer(sequence.pages[index], keys[index])
                if self.windows:
                    self.windows.offer(sequence, index)
            sequence.offered = full

    def _release(self, sequence: Sequence) -> None:
        """A step that has started may still use the pages: the device runs the steps in order."""
        if self._running.pop(sequence.id, None):
            self._offer(sequence)
            self.pages.release(sequence.pages)
            sequence.pages, sequence.scheduled = (), 0
            if self.windows:
                self.windows.release(sequence)

    def _take_in(self, started: _Started) -> dict[int, Result]:
        output, now, finished = started.wait(), started.ended or time.perf_counter(), {}
        tokens, logprobs, best = (values.tolist() for values in (output.tokens, output.logprobs, output.best))
        for sequence, rows in started.rows:
            if self.unfinished.get(sequence.id) is not sequence:
                continue
            request, result = sequence.request, sequence.result
            result.tokens += tokens[rows]
            result.logprobs += logprobs[rows]
            result.best += best[rows]
            result.seconds.append(now - sequence.arrived)
            if request.top_logprobs is not None:
                sequence.note_top(output.top_tokens[rows.start].tolist(), output.top_logprobs[rows.start].tolist())
            is_whole = request.first_target + len(result.tokens) > request.inputs
            if request.max_tokens and not is_whole:
                sequence.tokens.append(result.tokens[-1])
                is_whole = sequence.stops_after(result.tokens[-1], self.detokenizer)
            if is_whole:
                finished[sequence.id] = result
                self._advance(sequence, request.inputs)
                self.abort(sequence.id)
        return finished


def serve(
    runner: Runner,
    requests: Collection[Request],
    settings: Settings,
    after_step: Callable[[StepNews], object] | None = None,
) -> list[Result]:
    """Runs these alone, from an empty cache. A request's id is its index.

    On ranks, the runner must have reserved `cache_size(requests, settings)`.
    """
    (scheduler := Scheduler(runner, settings)).reserve(cache_size(requests, settings))
    results = {index: Result() for index in range(len(requests))}
    for index, request in enumerate(requests):
        if request.inputs:
            scheduler.add(index, request)
    while scheduler.unfinished:
        results |= (news := scheduler.step()).finished
        if after_step:
            after_step(news)
    runner.finish()
    return list(results.values())
