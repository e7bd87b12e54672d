"""Batches requests into steps: first come, first served, with shared prefixes and long prompts cut into chunks.

Where the bits are promised, nothing here can change one. So a page may serve any sequence with its tokens, and a
sequence that had to give its pages up is simply computed again.
"""

import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from samesum.core.notes import tell
from samesum.core.numerics.constants import KEY_BLOCK
from samesum.core.scheduling.constraints import GrammarMasks
from samesum.core.scheduling.demand import cache_size
from samesum.core.scheduling.kinds import CacheKind, cache_kinds
from samesum.core.scheduling.messages import NewTokens, Occupancy, SchedulerUpdate, StepNews, Turn
from samesum.core.scheduling.pages import Pages
from samesum.core.scheduling.requests import Request, Result
from samesum.core.scheduling.sequence import Sequence
from samesum.core.scheduling.slots import AdapterSlots
from samesum.core.scheduling.steps import MAX_STEP_TOKENS, CacheSize, Chunk, Runner, StepOutput, pages_for
from samesum.core.settings.settings import Settings
from samesum.core.text.decoding import Detokenizer


class _StartedStep(NamedTuple):
    """A step whose output has not been read yet."""

    rows: list[tuple[Sequence, slice]]  # each sequence that has targets, with its rows in the output
    wait: Callable[[], StepOutput]
    end_time: float | None  # known on a CPU, which is done with a step once it has started it
    has_grammar: bool  # one of its tokens decides a mask of the next step


class Scheduler:
    """Schedules the steps of one DP replica. Each of the replica's ranks has a scheduler, and makes the same calls.

    `counts` has the tokens that were `cached` when their request started, and the `preemptions`. Requests with stop
    texts or a grammar need `detokenizer`.
    """

    def __init__(self, runner: Runner, settings: Settings) -> None:
        self.runner = runner
        self._settings = settings
        self.counts: Counter[str] = Counter()
        self.detokenizer: Detokenizer | None = None
        self.clear()

    def clear(self) -> None:
        """Forget all requests, and what the cache holds."""
        self.pages = Pages()  # for every token, so they measure the cache's capacity
        self.kinds: list[CacheKind] = []
        self.unfinished: dict[int, Sequence] = {}
        self._waiting: OrderedDict[int, Sequence] = OrderedDict()
        self._running: dict[int, Sequence] = {}  # in the order in which they started
        self._started: _StartedStep | None = None
        self._progress = 0  # tokens since the last step's news

    def reserve(self, size: CacheSize) -> None:
        """Grow the cache toward `size`, as far as the runner's memory allows."""
        capacity = max(min(self.runner.reserve(size), size.pages), self.pages.size)
        self.kinds = self.kinds or cache_kinds(self.runner, self.pages, self._settings)
        for kind in self.kinds:
            kind.resize(self.runner, capacity)

    def add(self, id: int, request: Request, *, streamed: bool = False, earlier: Result | None = None) -> None:
        """Queue a request, which must have inputs and fit the cache by itself.

        If it is `streamed`, each step's news has its new tokens. It goes on from what it has generated `earlier`.
        """
        assert id not in self.unfinished and 0 < pages_for(request.inputs) <= self.pages.size
        sequence = Sequence(id, request, streamed=streamed)
        if request.constraints and request.constraints.grammar is not None:
            assert self.detokenizer
            sequence.grammar_masks = GrammarMasks(request.constraints, self.detokenizer)
        self.unfinished[id] = self._waiting[id] = sequence
        if earlier:
            sequence.go_on_from(earlier, self.detokenizer)

    @property
    def occupancy(self) -> Occupancy:
        """Count the requests and the pages."""
        waiting = len(self._waiting)
        pages = self.pages.size
        return Occupancy(len(self.unfinished) - waiting, waiting, pages - self.pages.available, pages)

    def take_new_tokens(self) -> dict[int, NewTokens]:
        """Return what the requests in the step that is running have generated since the host last heard of them."""
        sequences = [sequence for sequence, _ in self._started.rows] if self._started else []
        return {
            sequence.id: sequence.take_new_tokens()
            for sequence in sequences
            if sequence.request.max_tokens and sequence.told < len(sequence.result.tokens)
            if sequence.id in self.unfinished
        }

    def abort(self, id: int) -> None:
        """Drop a request and free its cache, unless it has already ended."""
        if sequence := self.unfinished.pop(id, None):
            self._waiting.pop(id, None)
            self._release(sequence)

    def run(
        self,
        turn: Turn,
        replica: int = 0,
        *,
        tells_news: bool = True,
        is_interrupted: Callable[[], bool] = lambda: False,
    ) -> dict[int, Result]:
        """Run this replica's part of a turn, and return the results of the requests that ended in it, by id.

        Only one rank of a replica `tells_news` to the host. `is_interrupted` must give all its ranks the same answer.
        """
        self.detokenizer = turn.detokenizer or self.detokenizer
        self._apply(turn.update, replica)
        is_only_replica = len(turn.update.added) == 1
        is_short = turn.is_short or not turn.awaited
        awaited_left = 0 if is_short else sum(id in self.unfinished for id in turn.awaited)
        finished: dict[int, Result] = {}
        steps = 0
        while self.unfinished and (steps < turn.most_steps if is_short else awaited_left > 0):
            news = self.step()
            steps += 1
            finished |= news.finished
            awaited_left -= sum(id in turn.awaited for id in news.finished)
            if tells_news:
                self._tell_what_was_asked(turn, news, replica)
            if turn.steps_between_looks and steps % turn.steps_between_looks == 0 and is_interrupted():
                break
            if finished and is_only_replica and is_short:
                break
        self.runner.finish()
        return finished

    def _tell_what_was_asked(self, turn: Turn, news: StepNews, replica: int) -> None:
        """Send the host those parts of a step's news that it asked for, if there are any."""
        if turn.tell_results:
            awaited = {id: result for id, result in news.finished.items() if id in turn.awaited}
            tell(news._replace(finished=awaited, occupancies={replica: self.occupancy}))
        elif turn.tell_progress or news.new_tokens:
            tell(news._replace(finished={}))

    def _apply(self, update: SchedulerUpdate, replica: int) -> None:
        if update.afresh:
            self.clear()
        self.reserve(update.size)
        for id in update.aborted:
            self.abort(id)
        earlier = update.earlier or {}
        for id, request in update.added[replica].items():
            self.add(id, request, streamed=id in update.streamed, earlier=earlier.get(id))

    def step(self) -> StepNews:
        """Start a step, and then read the output of the one before, so the device has work while the host does its own.

        A request that turns out to have stopped wastes one row. A grammar's mask depends on the token before, so a step
        that gives such a token is read before the next one is scheduled.
        """
        previous = self._started
        self._started = None
        finished: dict[int, Result] = {}
        new_tokens: dict[int, NewTokens] = {}
        if previous and previous.has_grammar:
            finished, new_tokens = self._read_output(previous)
            previous = None
        chunks = self._schedule()
        sequences = [self.unfinished[chunk.request] for chunk in chunks]
        if chunks:
            self._started = self._start(sequences, chunks)
        if previous:
            finished, new_tokens = self._read_output(previous)
        for sequence in sequences:
            if sequence.scheduled == sequence.request.inputs:
                self._release(sequence)
        news = StepNews(self._progress, finished, new_tokens)
        self._progress = 0
        return news

    def _start(self, sequences: list[Sequence], chunks: list[Chunk]) -> _StartedStep:
        rows = []
        stop = 0
        for sequence, chunk in zip(sequences, chunks, strict=True):
            if outputs := chunk.outputs:
                rows.append((sequence, slice(stop, stop + outputs)))
                stop += outputs
                sequence.last_row = stop - 1
        wait = self.runner.start(chunks)
        end_time = time.perf_counter() if self._settings.device == "cpu" else None
        return _StartedStep(rows, wait, end_time, has_grammar=any(sequence.grammar_masks for sequence, _ in rows))

    def _schedule(self) -> list[Chunk]:
        """Choose the next step's chunks: first of the running sequences, and then of those that can start.

        Only the youngest running sequence can be in its prefill, so the decode rows come first.
        """
        chunks: list[Chunk] = []
        budget = min(self._settings.max_num_batched_tokens, MAX_STEP_TOKENS)
        earlier_preemptions = self.counts["preemptions"]
        for kind in self.kinds:
            kind.free_unread(self._running.values())
        for sequence in list(self._running.values()):
            while budget and sequence.id in self._running:
                if tokens := self._grow(sequence, budget):
                    chunks.append(self._next_chunk(sequence, tokens))
                    budget -= tokens
                    break
                self._preempt_youngest()
        if not self._waiting or self.counts["preemptions"] > earlier_preemptions:
            return chunks

        # Keep a page for each sequence that will need one, or a start would soon be undone by a preemption.
        spare = sum(sequence.will_grow for sequence in self._running.values())
        passed_over = 0  # they wait a step for a longer prefix, and keep their places
        while budget and passed_over < min(len(self._waiting), self._settings.max_num_seqs - len(self._running)):
            if chunks and chunks[-1].stop < len(self.unfinished[chunks[-1].request].tokens):
                break  # the cache has cut that prompt short
            sequence = next(islice(self._waiting.values(), passed_over, None))
            prefix = self._wanted_prefix(sequence)
            if any(kind.is_worth_waiting(sequence, prefix) for kind in self.kinds):
                passed_over += 1
                continue
            if not self._admit(sequence, prefix, spare):
                break
            tokens = self._grow(sequence, budget)
            chunks.append(self._next_chunk(sequence, tokens))
            budget -= tokens
            spare += sequence.will_grow
        return chunks

    def _grow(self, sequence: Sequence, budget: int) -> int:
        """Make room in the cache for a sequence's next tokens, up to `budget`, and return how many fit."""
        known = len(sequence.tokens) - sequence.scheduled
        tokens = min(known, budget) if known > 1 else 1  # with none known, the running step is about to give one
        for kind in self.kinds:
            tokens = kind.grow(sequence, tokens)
            if not tokens:
                break
        return tokens

    def _preempt_youngest(self) -> None:
        """Free the cache of the youngest running sequence, and let it wait again. So the oldest always goes on."""
        youngest = next(reversed(self._running.values()))
        self._release(youngest)
        self._waiting[youngest.id] = youngest
        self._waiting.move_to_end(youngest.id, last=False)
        self.counts["preemptions"] += 1

    def _wanted_prefix(self, sequence: Sequence) -> list[bytes]:
        """Return the keys of the pages that a waiting sequence may take from the cache."""
        keys = sequence.extend_keys() if self._settings.shares_prefixes else []
        return keys[: sequence.next_target // KEY_BLOCK]

    def _cached_part(self, sequence: Sequence, prefix: list[bytes]) -> list[bytes]:
        """Return the longest start of a prefix that every kind of cache has.

        A kind may have a prefix and lack a shorter one, so those before a kind that shortens it are asked again.
        """
        for index, kind in enumerate(self.kinds):
            longest = kind.longest_prefix(sequence, prefix)
            if index and longest < len(prefix):
                return self._cached_part(sequence, prefix[:longest]) if longest else []
            prefix = prefix[:longest]
        return prefix

    def _admit(self, sequence: Sequence, prefix: list[bytes], spare: int) -> bool:
        """Start a waiting sequence after what is cached of `prefix`, if every kind of cache has room. Say if it did.

        A row that has a target is computed even if its page is shared.
        """
        prefix = self._cached_part(sequence, prefix)
        if not all(kind.can_admit(sequence, prefix, spare) for kind in self.kinds):
            return False
        for kind in self.kinds:
            kind.admit(sequence, prefix)
        sequence.offered = len(prefix)
        sequence.scheduled = sequence.start_after(len(prefix))
        if not sequence.furthest:
            self.counts["cached"] += sequence.scheduled
        self._running[sequence.id] = self._waiting.pop(sequence.id)
        return True

    def _next_chunk(self, sequence: Sequence, tokens: int) -> Chunk:
        """Schedule a sequence's next tokens. Later chunks of the same step may already read the pages they fill."""
        chunk = sequence.next_chunk(tokens)
        self._count_progress(sequence, sequence.scheduled)
        self._share_full_pages(sequence)
        return chunk

    def _count_progress(self, sequence: Sequence, position: int) -> None:
        """Count the tokens up to this position as done, unless they were counted before a preemption."""
        if position > sequence.furthest:
            self._progress += position - sequence.furthest
            sequence.furthest = position

    def _share_full_pages(self, sequence: Sequence) -> None:
        full_pages = min(sequence.scheduled, len(sequence.tokens)) // KEY_BLOCK
        if full_pages > sequence.offered and self._settings.shares_prefixes:
            sequence.extend_keys()
            for kind in self.kinds:
                kind.share(sequence, range(sequence.offered, full_pages))
            sequence.offered = full_pages

    def _release(self, sequence: Sequence) -> None:
        """Free a running sequence's cache. A started step may still use it, since the device runs steps in order."""
        if self._running.pop(sequence.id, None):
            self._share_full_pages(sequence)
            for kind in self.kinds:
                kind.free(sequence)
            sequence.scheduled = 0

    def _read_output(self, started: _StartedStep) -> tuple[dict[int, Result], dict[int, NewTokens]]:
        """Wait for a step, and add its output to the results. Return those that ended, and the streamed tokens."""
        output = started.wait()
        now = started.end_time or time.perf_counter()
        tokens, logprobs, best = (values.tolist() for values in (output.tokens, output.logprobs, output.best))
        finished: dict[int, Result] = {}
        new_tokens: dict[int, NewTokens] = {}
        for sequence, rows in started.rows:
            if self.unfinished.get(sequence.id) is not sequence:
                continue  # it has stopped or was aborted since the step started
            request = sequence.request
            result = sequence.result
            result.tokens += tokens[rows]
            result.logprobs += logprobs[rows]
            result.best += best[rows]
            result.seconds.append(now - sequence.arrived)
            if request.top_logprobs is not None:
                sequence.note_top(output.top_tokens[rows].tolist(), output.top_logprobs[rows].tolist())
            if output.entropies.size and request.wants_entropies:
                result.entropies += output.entropies[rows, 0].tolist()
            has_ended = request.first_target + len(result.tokens) > request.inputs
            if request.max_tokens and not has_ended:
                sequence.tokens.append(result.tokens[-1])
                has_ended = sequence.stops_after(result.tokens[-1], self.detokenizer)
            if sequence.streamed:
                new_tokens[sequence.id] = sequence.take_new_tokens(has_ended=has_ended)
            if has_ended:
                finished[sequence.id] = result
                self._count_progress(sequence, request.inputs)
                self.abort(sequence.id)
        return finished, new_tokens


def serve(
    runner: Runner, requests: Collection[Request], settings: Settings, *, tell_progress: bool = False
) -> list[Result]:
    """Run these requests alone in one turn, from an empty cache, and return their results. An id is an index.

    On ranks, the runner must have reserved `cache_size(requests, settings)`. The requests may have up to `max_loras`
    adapters, which take the slots in the order in which they appear.
    """
    added = {index: request for index, request in enumerate(requests) if request.inputs}
    slots = AdapterSlots(settings.max_loras)
    for index, request in added.items():
        if request.adapter:
            slots.wait(index, request.adapter)
    added |= {index: replace(added[index], adapter=adapter) for index, adapter in slots.let_in().items()}
    assert not slots.has_waiting
    for slot, terms in slots.take_unsent().items():
        runner.set_adapter(slot, terms)
    update = SchedulerUpdate(afresh=False, size=cache_size(requests, settings), added=[added])
    finished = Scheduler(runner, settings).run(Turn(update, awaited=added.keys(), tell_progress=tell_progress))
    return [finished[index] if index in added else Result() for index in range(len(requests))]
