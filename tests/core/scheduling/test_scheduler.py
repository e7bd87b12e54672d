"""The scheduler, on a stand-in for a model that reads its whole context from the pages."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samesum.core.model.presets import PRESETS
from samesum.core.model.spec import CacheForm
from samesum.core.numerics.constants import BEST_TOKEN, KEY_BLOCK, NO_TARGET
from samesum.core.scheduling.dealing import Dealer
from samesum.core.scheduling.demand import Demand, cache_size
from samesum.core.scheduling.kinds.window_pages import pages_in_window
from samesum.core.scheduling.memory import room_for_cache, step_bytes
from samesum.core.scheduling.requests import Request, Result
from samesum.core.scheduling.scheduler import Scheduler, serve
from samesum.core.scheduling.steps import CacheSize, Pool, StepByStep, StepOutput
from samesum.core.settings.settings import Settings


def total_after(total, token):
    return (31 * total + token) % 1009


class Hashing(StepByStep):
    """A slot holds a hash of its sequence so far. The logprob is the sum of those, and the best token that modulo 7."""

    def __init__(self, limits, window=None):
        self.limits, self.slots, self.steps = limits, {}, []
        self.window, self.window_slots = window, {}
        self.other_pools = {CacheForm.WINDOW_PAGES: window} if window else {}

    def check_windows(self, chunks, places):
        """A layer with a window must find there what one without has."""
        tables = [chunk.other_pages[CacheForm.WINDOW_PAGES] for chunk in chunks]
        assert max(map(max, tables)) < self.window.pages
        slots = [
            [(table[p // KEY_BLOCK], p % KEY_BLOCK) for p in range(chunk.stop)]
            for chunk, table in zip(chunks, tables, strict=True)
        ]
        for chunk, own, full in zip(chunks, slots, places, strict=True):
            self.window_slots |= {own[p]: self.slots[full[p]] for p in range(chunk.start, chunk.stop)}
        for chunk, own, full in zip(chunks, slots, places, strict=True):
            seen = range(max(chunk.start + 1 - self.window.reach, 0), chunk.stop)
            assert [self.window_slots[own[p]] for p in seen] == [self.slots[full[p]] for p in seen]

    def step(self, chunks):
        assert sum(len(chunk.tokens) for chunk in chunks) <= self.limits.max_num_batched_tokens
        assert 0 < len(chunks) <= self.limits.max_num_seqs
        self.steps.append(chunks)
        places = [[(chunk.pages[p // KEY_BLOCK], p % KEY_BLOCK) for p in range(chunk.stop)] for chunk in chunks]
        for chunk, own in zip(chunks, places, strict=True):  # as on a device, all writes come before all reads
            for position, token in enumerate(chunk.tokens, chunk.start):
                self.slots[own[position]] = total_after(position and self.slots[own[position - 1]], token)
        if self.window:
            self.check_windows(chunks, places)
        outputs = []
        for chunk, own in zip(chunks, places, strict=True):
            pairs = zip(chunk.targets, np.cumsum([self.slots[place] for place in own])[chunk.start :], strict=True)
            outputs += [(total % 7 if t == BEST_TOKEN else t, total) for t, total in pairs if t != NO_TARGET]
        tokens, totals = np.array(outputs, int).reshape(-1, 2).T
        return StepOutput(tokens, totals, totals % 7, *np.zeros((3, len(tokens), 0)))


def alone(request):
    result, tokens, state, total = Result(), list(request.prompt), 0, 0
    for position in range(request.inputs):
        total += (state := total_after(state, tokens[position]))
        tokens += [total % 7] * (position + 1 == len(tokens))
        if position + 1 >= request.first_target:
            result.tokens.append(tokens[position + 1])
            result.logprobs.append(total)
            if request.max_tokens and tokens[-1] in request.end_tokens:
                break
    return result


def scheduler_with(pages, window=None, **limits):
    (scheduler := Scheduler(Hashing(own := Settings(**limits), window), own)).reserve(CacheSize(pages, 0))
    return scheduler


def run(scheduler, requests, first=0):
    finished = {}
    for id, request in enumerate(requests, first):
        scheduler.add(id, request)
    while scheduler.unfinished:
        finished |= scheduler.step().finished
    assert finished == {id: alone(request) for id, request in enumerate(requests, first)}
    return list(finished)


LENGTHS = st.sampled_from([1, 2, 60, 63, 64, 65, 127, 128, 130])
PROMPTS = st.builds(
    lambda kind, shared, own: (kind,) * shared + (9,) * own, st.integers(1, 2), LENGTHS, st.integers(1, 2)
)
TO_CONTINUE = st.builds(Request, PROMPTS, st.sampled_from([1, 2, 9, 70]), st.sampled_from([(), (), (1,)]))
TO_SCORE = st.builds(lambda prompt, last: Request(prompt, context=max(len(prompt) - last, 1)), PROMPTS, LENGTHS)
EVENTS = st.lists(TO_CONTINUE | TO_CONTINUE | TO_SCORE | st.integers(0, 8), max_size=16)


WINDOWS = st.builds(
    lambda keys, spare: Pool(pages=pages_in_window(keys) + spare, reach=keys),
    st.sampled_from([1, 5, 64, 65, 66]),
    st.integers(0, 3),
)


def assert_each_gets_what_it_would_alone(scheduler, events, spare_steps=0):
    """Add the requests among the events, and run them. A number aborts that request, if any, after as many steps."""
    expected = {}
    finished = {}
    for id, event in enumerate(events):
        if isinstance(event, Request):
            scheduler.add(id, event)
            expected[id] = alone(event)
            continue
        for _ in range(event):
            finished |= scheduler.step().finished
        scheduler.abort(event)
        if event not in finished:
            expected.pop(event, None)
    for _ in range(spare_steps + sum(event.inputs + 1 for event in events if isinstance(event, Request))):
        finished |= scheduler.step().finished  # so the oldest gets at least a token in each step
    assert finished == expected and not scheduler.unfinished


@settings(max_examples=250)
@given(
    EVENTS, st.sampled_from([1, 7, 64, 200]), st.integers(1, 5), st.integers(4, 7), st.booleans(), st.none() | WINDOWS
)
def test_each_request_gets_what_it_would_alone_and_no_page_leaks(events, tokens, sequences, pages, sharing, window):
    limits = {"max_num_batched_tokens": tokens, "max_num_seqs": sequences, "enable_prefix_caching": sharing}
    scheduler = scheduler_with(pages, window, **limits)
    assert_each_gets_what_it_would_alone(scheduler, events)
    assert scheduler.pages.available == pages and (sharing or not scheduler.counts["cached"])
    assert not window or scheduler.kinds[1].pages.available == min(window.pages, pages)
    assert all(page < pages for step in scheduler.runner.steps for chunk in step for page in chunk.pages)


@pytest.mark.parametrize(("length", "again"), [(128, 1), (130, 2)])
def test_samples_that_arrive_together_share_their_prompt_in_one_step(length, again):
    run(scheduler := scheduler_with(20), [Request(tuple(range(length)), 3)] * 4)
    assert [len(chunk.tokens) for chunk in scheduler.runner.steps[0]] == [length, again, again, again]
    assert scheduler.counts["cached"] == 3 * (length - again)


def test_a_next_turn_finds_the_answer_cached_and_a_score_only_what_it_does_not_want():
    run(scheduler := scheduler_with(20), [first := Request(tuple(range(100)), 30)])
    history = (*first.prompt, *alone(first).tokens, 1, 2, 3)
    for id, (request, cached) in enumerate([(Request(history, 1), 128), (Request(history), 0)], 1):
        scheduler.counts.clear()
        run(scheduler, [request], id)
        assert scheduler.counts["cached"] == cached
    run(scheduler, [Request(history, context=70)], 3)
    assert scheduler.counts["cached"] == 64


def test_a_window_needs_no_more_pages_for_a_longer_context_and_its_prefix_is_still_shared():
    scheduler, first = scheduler_with(40, Pool(pages=6, reach=100)), Request(tuple(range(1000)), 300)
    run(scheduler, [first])
    run(scheduler, [Request((*first.prompt, *alone(first).tokens, 1), 2)], 1)
    assert scheduler.counts == {"cached": 1280}


def test_the_youngest_gives_way_and_all_end_in_their_order():
    requests = [Request((kind,) * 60, 100) for kind in range(6)]
    assert run(scheduler := scheduler_with(5), requests) == list(range(6))
    assert scheduler.counts["preemptions"] and max(map(len, scheduler.runner.steps)) == 3


def test_a_step_starts_before_the_one_before_it_is_waited_for():
    events, scheduler = [], scheduler_with(1)

    def start(chunks):
        events.append(chunks[0].tokens)
        output = StepByStep.start(scheduler.runner, chunks)()
        return lambda: events.append("wait") or output

    scheduler.runner.start = start
    run(scheduler, [Request((5, 6), 3)])
    assert events == [(5, 6), (~0,), "wait", (~0,), "wait", "wait"]


def test_a_step_looks_at_no_request_beyond_the_first_that_waits():
    looks = Counter()

    class Watched(Request):
        def __getattribute__(self, name):
            looks[id(self)] += 1
            return super().__getattribute__(name)

    scheduler = scheduler_with(9, max_num_seqs=2)
    for index in range(50):
        scheduler.add(index, Watched((index,), 9))
    looks.clear()
    scheduler.abort(30)
    for _ in range(5):
        scheduler.step()
    assert len(looks) == 2


def test_serve_gives_a_result_to_a_prompt_with_nothing_to_score():
    requests = [Request((3,)), Request((3, 4))]
    assert serve(Hashing(Settings()), requests, Settings()) == [Result(), alone(requests[1])]


def test_a_cache_follows_the_demand_and_on_a_gpu_its_memory():
    many, gpu = [Request((1,) * 1024, 257)] * 1000, Settings(device="cuda", gpu_memory_utilization=0.9)
    assert cache_size(many[:2], gpu) == (40, 1280, 2) and cache_size(many, gpu).pages == 256 * 20
    assert cache_size(many, Settings()).tokens == 65536 and Demand(gpu).size(idle=10**6).tokens == 65536
    spec, gib = PRESETS["llama-3.1-8b"], 1 << 30
    memory = {"total": 80 * gib, "held": 16 * gib}
    for free, sharing, room in [(64, 1, 56), (20, 1, 20), (48, 2, 20)]:
        assert room_for_cache(spec, gpu, free=free * gib, sharing=sharing, **memory) == room * gib - step_bytes(
            spec, gpu
        )
    assert not room_for_cache(spec, replace(gpu, gpu_memory_utilization=0.2), free=64 * gib, sharing=1, **memory)


def test_a_replica_gets_the_prompts_that_it_has_seen_unless_it_is_much_fuller():
    dealer, first, second = Dealer(2, shares_prefixes=True), Request((1,) * 128, 10), Request((2,) * 60, 10)
    assert [dealer.deal(request) for request in (first, first, second, first)] == [0, 0, 1, 0]
    dealer.ended(1, second, (3,) * 10)
    for _ in range(3):
        dealer.ended(0, first)
    assert dealer.deal(Request((*second.prompt, *(3,) * 12), 1)) == 1
    assert {dealer.deal(first) for _ in range(20)} == {0, 1}


def test_on_a_cpu_a_token_is_timed_at_the_end_of_its_own_step(monkeypatch):
    runner = Hashing(limits := Settings(device="cpu"))
    monkeypatch.setattr("time.perf_counter", lambda: len(runner.steps))
    [result] = serve(runner, [Request((1, 2), max_tokens=3)], limits)
    assert result.seconds == [1, 2, 3]
