# mypy: disable-error-code="no-untyped-def, assignment"
"""Follows a plan in plain Triton, for the cards and head sizes that `specialised` does not take."""

import torch
import triton
import triton.language as tl

from samesum.torch_backend.kernels import chaining, launcher, tiles
from samesum.torch_backend.kernels.online_softmax import BLOCK, least_top, visible, weigh
from samesum.torch_backend.kernels.planned.tiles import (
    ROWS,
    UNSPECIALISED,
    VISIT_WORDS,
    Job,
    count_items,
    load_item,
    load_rows,
    state_pointers,
    takes_part,
    unpack_visit,
)

_BLOCKS_PER_SM = 2  # so that one loads while the other starts or ends an item


@triton.jit(do_not_specialize=UNSPECIALISED)
def _planned_decode(
    queries,
    extents,
    plan,
    states,
    heads,
    kv_heads,
    skipped,
    segments,
    scale,
    window,
    cache,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    POWER: tl.constexpr,
):
    """Store the softmax state of each row of this block's items, in fp32.

    A row takes its blocks of keys in ascending order. Each rescales the sums, and continues their chains with its
    weights, which are rounded to the dtype.
    """
    chaining.follow_and_lead()
    job = Job(queries, extents, plan, states, heads, kv_heads, skipped, segments, scale, window)
    row_offsets = tl.arange(0, ROWS)[:, None]
    key_offsets = tl.arange(0, BLOCK)
    columns = tl.arange(0, PADDED_SIZE)[None, :]
    for index in range(tl.program_id(0), count_items(job), tl.num_programs(0)):
        item = load_item(job, index)
        rows = load_rows(job, item, row_offsets, GROUP)
        q_pointers = queries + rows.indices.to(tl.int64) * HEAD_SIZE + columns
        q = tl.load(q_pointers, rows.exist & (columns < HEAD_SIZE), other=0)
        ones = tl.full((BLOCK, 16), 1.0, q.dtype)
        top = tl.full((ROWS, 1), least_top(window), tl.float32)
        totals = tl.zeros((ROWS, 16), tl.float32)  # 16 equal columns, because a dot needs that many
        acc = tl.zeros((ROWS, PADDED_SIZE), tl.float32)

        for entry in range(item.visits_start, item.visits_stop, VISIT_WORDS):
            page = tl.load(plan + entry).to(tl.int64)
            visit = unpack_visit(item, tl.load(plan + entry + 1), GROUP)
            page_keys = cache + (page * 2 * kv_heads + item.kv_head) * BLOCK * HEAD_SIZE
            key_pointers = page_keys + key_offsets[:, None] * HEAD_SIZE + columns
            mask = (key_offsets < visit.keys)[:, None] & (columns < HEAD_SIZE)  # 0 x NaN would leak a stale entry
            keys = tl.load(key_pointers, mask, other=0)
            dots = tl.dot(q, keys.T, input_precision="ieee")
            is_visible = visible(visit.first_key + key_offsets[None, :], rows.positions, window)
            new_top, weights, rescale = weigh(top, tl.where(is_visible, dots, -float("inf")), scale, q.dtype, POWER)
            values = tl.load(key_pointers + kv_heads * BLOCK * HEAD_SIZE, mask, other=0)
            has_page = takes_part(visit, row_offsets)
            top = tl.where(has_page, new_top, top)
            acc = tl.where(has_page, tl.dot(weights, values, acc * rescale, input_precision="ieee"), acc)
            totals = tl.where(has_page, tl.dot(weights, ones, totals * rescale, input_precision="ieee"), totals)

        if q.dtype == tl.float32:
            acc += 0.0  # a chain of FMAs can underflow to -0.0
        state, has_state = state_pointers(job, item, rows, PADDED_SIZE)
        tl.store(state + columns, acc, has_state)
        tl.store(state + PADDED_SIZE, top, has_state)
        tl.store(state + PADDED_SIZE + 1, tl.max(totals, axis=1, keep_dims=True), has_state)


def run(job: Job, cache: torch.Tensor, group: int, power: str, stages: int) -> None:
    """Fill the job's `states` from the cache [pages 2 kv_heads 64 d]. `group` query heads share a KV head."""
    head_size = cache.shape[4]
    padded_size = job.states.shape[3] - 16
    launcher.run(
        _planned_decode,
        (_BLOCKS_PER_SM * tiles.free_sms(),),
        *job,
        cache,
        group,
        head_size,
        padded_size,
        power,
        num_warps=4 if padded_size <= 128 else 8,
        num_stages=stages,
        **chaining.early(),
    )
