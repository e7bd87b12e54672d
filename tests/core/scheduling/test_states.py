"""The cache of recurrent states, on a stand-in for a model whose states must agree with its pages."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samesum.check.schedules import LENGTHS as CHECKED_LENGTHS
from samesum.core.adapters.versions import AdapterVersion
from samesum.core.model.spec import CacheForm
from samesum.core.numerics.constants import KEY_BLOCK
from samesum.core.scheduling.batches import Mix, batch_arrays, split_chunks
from samesum.core.scheduling.requests import Request
from samesum.core.scheduling.scheduler import Scheduler
from samesum.core.scheduling.steps import NO_SLOT, CacheSize, Chunk, Pool, StateSlots, pages_for
from samesum.core.settings.settings import Settings
from tests.core.scheduling.test_scheduler import (
    EVENTS,
    WINDOWS,
    Hashing,
    alone,
    assert_each_gets_what_it_would_alone,
    run,
    total_after,
)


class Recurrent(Hashing):
    """A state is the hash of its sequence so far. It follows the arrays of a step that is split in two halves."""

    def __init__(self, limits, slots, window=None):
        super().__init__(limits, window)
        self.other_pools = {CacheForm.STATES: Pool(slots, 1), **self.other_pools}
        self.states = [None] * slots

    def step(self, chunks):
        output = super().step(chunks)
        rows = sum(len(chunk.tokens) for chunk in chunks)
        for half in filter(None, split_chunks(chunks, rows // 2)):
            self._advance(half)
        return output

    def _advance(self, chunks):
        rows = sum(len(chunk.tokens) for chunk in chunks)
        pages = max(len(chunk.pages) for chunk in chunks)
        table = batch_arrays(chunks, rows, pages, padding_apart=False, states=True).state_slots.tolist()
        written = [slot for _, *slots, _ in table for slot in slots if slot != NO_SLOT]
        assert len(set(written)) == len(written)
        assert not any(source in written for source, target, *_ in table if source != target)
        for chunk, (source, target, snapshot, snapshot_rows) in zip(chunks, table, strict=True):
            state = 0 if source == NO_SLOT else self.states[source]
            for row, token in enumerate(chunk.tokens):
                page, offset = divmod(chunk.start + row, KEY_BLOCK)
                state = total_after(state, token)
                assert state == self.slots[chunk.pages[page], offset]
                if row + 1 == snapshot_rows:
                    self.states[snapshot] = state
            self.states[target] = state


def scheduler_with(pages, slots, window=None, **limits):
    limits = Settings(**limits)
    scheduler = Scheduler(Recurrent(limits, slots, window), limits)
    scheduler.reserve(CacheSize(pages, 0))
    return scheduler


def chunk_sizes(scheduler):
    return [[len(chunk.tokens) for chunk in step] for step in scheduler.runner.steps]


@settings(max_examples=150)
@given(
    events=EVENTS,
    tokens=st.sampled_from([7, 64, 200, 1000]),
    sequences=st.integers(1, 5),
    pages=st.integers(4, 12),
    slots=st.integers(1, 8),
    sharing=st.sampled_from([True, True, False]),
    window=st.none() | WINDOWS,
)
def test_each_request_has_its_own_state_and_no_slot_leaks(events, tokens, sequences, pages, slots, sharing, window):
    limits = {"max_num_batched_tokens": tokens, "max_num_seqs": sequences, "enable_prefix_caching": sharing}
    scheduler = scheduler_with(pages, slots, window, **limits)
    assert_each_gets_what_it_would_alone(scheduler, events, spare_steps=1)
    states = scheduler.kinds[-1].pages
    assert states.available == slots and (sharing or not states.idle)


@pytest.mark.parametrize(("length", "again"), [(128, 64), (130, 2)])
def test_samples_wait_one_step_for_their_prompts_snapshot_and_other_prompts_do_not(length, again):
    scheduler = scheduler_with(40, 12)
    run(scheduler, [Request((kind,) * length, 3) for kind in (1, 1, 1, 2, 2, 2)])
    assert chunk_sizes(scheduler)[:2] == [[length, length], [1, 1, again, again, again, again]]


def test_a_next_turn_starts_from_the_answers_last_page_and_only_two_snapshots_stay():
    scheduler = scheduler_with(20, 8)
    first = Request(tuple(range(100)), 200)
    run(scheduler, [first])
    assert scheduler.kinds[-1].pages.idle == 2
    whole_answer = (*first.prompt, *alone(first).tokens, 1, 2, 3)
    without_thoughts = (*first.prompt, *(7,) * 100)
    for id, (history, cached) in enumerate([(whole_answer, 256), (without_thoughts, 64)], 1):
        scheduler.counts.clear()
        run(scheduler, [Request(history, 1)], id)
        assert scheduler.counts["cached"] == cached


def test_the_second_question_after_a_system_prompt_leaves_a_snapshot_for_the_others():
    scheduler = scheduler_with(40, 12)
    run(scheduler, [Request((1,) * 130 + (question,) * 100, 1) for question in range(2, 6)])
    assert chunk_sizes(scheduler) == [[230, 128], [102, 102, 102]]


def test_a_preempted_request_goes_on_from_its_latest_snapshot():
    scheduler = scheduler_with(5, 6)
    run(scheduler, [Request((kind,) * 60, 100) for kind in (1, 2)])
    assert scheduler.counts["preemptions"] == 1
    assert sum(map(sum, chunk_sizes(scheduler))) == 2 * 159


def test_a_snapshot_serves_only_its_own_adapter_and_none_outlives_new_weights():
    scheduler = scheduler_with(20, 8)
    base = Request(tuple(range(100)), 1)
    run(scheduler, [base, replace(base, adapter=AdapterVersion(digest=b"a", slot=1))])
    scheduler.clear()
    scheduler.reserve(CacheSize(20, 0))
    run(scheduler, [base])
    assert chunk_sizes(scheduler) == [[100, 100], [100]]


@pytest.mark.parametrize("length", CHECKED_LENGTHS[-2:])
def test_the_checks_shared_schedule_shares_and_preempts_with_states(length):
    prompt = tuple(range(length))
    scheduler = scheduler_with(pages_for(length - 1) + 1, 8)
    run(scheduler, [Request(prompt[:-8], 8), Request(prompt[:-8], 8), Request(prompt[:-8] + (0,) * 7, 1)])
    assert scheduler.counts["preemptions"]


def test_padding_starts_from_zeros_and_saves_nothing():
    decode = Chunk(63, (5,), (1,), (0,), state=StateSlots(source=2, target=2, snapshot=3, snapshot_at=64))
    prefill = Chunk(60, (5,) * 9, (1,) * 9, (1, 4), state=StateSlots(source=6, target=7, snapshot=8, snapshot_at=64))
    mix = Mix.of([decode, prefill])
    arrays = batch_arrays(mix.pad([decode, prefill]), mix.rows + 1, 2, padding_apart=True, states=True)
    nothing = [NO_SLOT, NO_SLOT, NO_SLOT, 0]
    assert arrays.state_slots.tolist() == [[2, 2, 3, 1], *[nothing] * 19, [6, 7, 8, 4], nothing]
