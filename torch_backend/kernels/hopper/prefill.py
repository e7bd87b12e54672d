# mypy: disable-error-code="no-untyped-def"
"""Prefill attention in 16 bits. A block for each SM goes through a flat list of all sequences' tiles.

Its two consumers share each page of keys and values; making them take turns gained nothing. A head of 256 takes two
tiles, each for half of its values.
"""

from typing import Any, NamedTuple

import torch
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from samesum.torch_backend.kernels import chaining, launcher
from samesum.torch_backend.kernels.hopper import pages, ring
from samesum.torch_backend.kernels.hopper.pages import Keys
from samesum.torch_backend.kernels.hopper.ring import PRODUCER_REGISTERS, ROWS, Stages, product_layout
from samesum.torch_backend.kernels.online_softmax import (
    BLOCK,
    SEGMENT,
    Softmax,
    finish,
    first_block,
    fold_reached,
    least_top,
    visible,
    weigh,
    with_sinks,
)
from samesum.torch_backend.kernels.tiles import free_sms

STAGES = 4
CONSUMERS = gl.constexpr(2)
VALUE_COLUMNS = 128  # the most that a consumer's registers hold
_REGISTERS = gl.constexpr(232)

# Triton 3.6 has only the long name.
_copy = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


class Job(NamedTuple):
    """The sequences from `low` up to `high`. Their tiles make `items`, one for each KV head and part of its values."""

    queries: Any
    out: Any
    extents: Any
    table: Any
    page_stride: Any
    heads: Any
    kv_heads: Any
    skipped: Any
    low: Any
    high: Any
    last_tile: Any
    items: Any
    scale: Any
    window: Any
    sinks: Any
    sums: Any


class Form(NamedTuple):
    group: int  # query heads for a KV head
    parts: int  # of a head's values


class Item(NamedTuple):
    """Rows from `row` on, of a sequence's `tokens` from `first` on. They see keys from `begin` up to `end`, or none."""

    sequence: Any
    row: Any
    kv: Any
    part: Any
    first: Any
    tokens: Any
    length: Any
    begin: Any
    end: Any


@gluon.jit
def _first_tile(job, sequence, FORM: gl.constexpr):
    """The list has gaps of at most one tile, and so needs no running sum."""
    return gl.load(job.extents + 3 * sequence) * FORM.group // (CONSUMERS * ROWS) + sequence


@gluon.jit
def _item(job, turn, FORM: gl.constexpr):
    """This block's. The longest tiles come first, and the blocks take them there and back, so all end together."""
    blocks, block = gl.num_programs(0), gl.program_id(0)
    index = turn * blocks + gl.where(turn % 2 == 0, block, blocks - 1 - block)
    tile, low, high = job.last_tile - index // (FORM.parts * job.kv_heads), job.low, job.high
    while high - low > 1:
        middle = (low + high) // 2
        reached = _first_tile(job, middle, FORM) <= tile
        low, high = gl.where(reached, middle, low), gl.where(reached, high, middle)
    row, extent = (tile - _first_tile(job, low, FORM)) * CONSUMERS * ROWS, job.extents + 3 * low
    first, tokens, length = gl.load(extent), gl.load(extent + 1), gl.load(extent + 2)
    end = gl.minimum(length - tokens + (row + CONSUMERS * ROWS - 1) // FORM.group + 1, length)
    end = gl.where((index < job.items) & (row < tokens * FORM.group), gl.maximum(end, 0), 0)
    begin = gl.where(end > 0, first_block(length - tokens + row // FORM.group, job.window), 0)
    return Item(low, row, index // FORM.parts % job.kv_heads, index % FORM.parts, first, tokens, length, begin, end)


@gluon.jit
def _produce(job, of_keys, of_values, stages, FORM: gl.constexpr):
    step = 0
    for turn in range(gl.cdiv(job.items, gl.num_programs(0))):
        item = _item(job, turn, FORM)
        table = job.table + item.sequence * job.page_stride + item.begin // BLOCK
        column = item.part * stages.right.shape[2]
        keys = Keys(table, gl.load(table), item.kv, job.kv_heads, item.end - item.begin, column)
        pages.produce(of_keys, of_values, stages, keys, step)
        step += gl.cdiv(item.end - item.begin, BLOCK)


@gluon.jit
def _places(job, item, CONSUMER: gl.constexpr, SIZE: gl.constexpr, COLUMNS: gl.constexpr, FORM: gl.constexpr):
    """Of a consumer's rows in the queries or the result, and which of them exist."""
    VECTORS: gl.constexpr = ring.vectors(COLUMNS)
    rows = item.row + CONSUMER * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, VECTORS))[:, None]
    head, token = item.kv * FORM.group - job.skipped + rows % FORM.group, rows // FORM.group
    ours = (token < item.tokens) & (head >= 0) & (head < job.heads) & (item.end > 0)
    columns = gl.arange(0, COLUMNS, gl.SliceLayout(0, VECTORS))[None, :]
    return ((item.first + token) * job.heads + head).to(gl.int64) * SIZE + columns, ours


@gluon.jit
def _fetch(job, item, q, CONSUMER: gl.constexpr, FORM: gl.constexpr):
    places, ours = _places(job, item, CONSUMER, q.shape[1], q.shape[1], FORM)
    _copy(q, job.queries + places, ours)
    async_copy.commit_group()


@gluon.jit
def _weigh(top, dots, key, rows, job, DTYPE: gl.constexpr, POWER: gl.constexpr):
    positions, least = rows
    is_cut = key + BLOCK - 1 > least
    if job.window is not None:
        is_cut |= key < least + ROWS - job.window
    if is_cut:
        keys = gl.arange(0, BLOCK, gl.SliceLayout(0, dots.type.layout))[None, :]
        dots = gl.where(visible(keys, positions - key, job.window), dots, -float("inf"))
    return weigh(top, dots, job.scale, DTYPE, POWER)


@gluon.jit
def _start_sums(weights, values, ones, acc, sums):
    left = gl.convert_layout(weights, gl.DotOperandLayout(0, acc.type.layout, 2), assert_trivial=True)
    again = gl.convert_layout(weights, gl.DotOperandLayout(0, sums.type.layout, 2), assert_trivial=True)
    acc = warpgroup_mma(left, values, acc, is_async=True)
    return acc, warpgroup_mma(again, ones.permute((1, 0)), sums, is_async=True), left, again


@gluon.jit
def _segment(top, sums, acc):
    WIDE: gl.constexpr = acc.type.layout
    return Softmax(gl.convert_layout(top, WIDE), gl.convert_layout(gl.max(sums, axis=1, keep_dims=True), WIDE), acc)


@gluon.jit
def _attend(q, ones, stages, step, item, job, CONSUMER: gl.constexpr, GROUP: gl.constexpr, POWER: gl.constexpr):
    """As `attention._attention`. A block's weights are computed while the tensor cores add the block before it."""
    barriers, ks, vs = stages
    DOTS: gl.constexpr = product_layout(BLOCK, vs.dtype)
    WIDE: gl.constexpr = product_layout(vs.shape[2], vs.dtype)
    NARROW: gl.constexpr = product_layout(ones.shape[0], vs.dtype)
    earlier, row = item.length - item.tokens, item.row + CONSUMER * ROWS
    positions = earlier + (row + gl.arange(0, ROWS, gl.SliceLayout(1, DOTS))[:, None]) // GROUP
    rows = (positions, earlier + row // GROUP)
    acc = gl.full([ROWS, vs.shape[2]], 0.0, gl.float32, WIDE)
    sums = gl.full([ROWS, ones.shape[0]], 0.0, gl.float32, NARROW)
    done = Softmax(gl.full([ROWS, 1], -float("inf"), gl.float32, WIDE), gl.full([ROWS, 1], 0.0, gl.float32, WIDE), acc)

    slot, dots = ring.take(barriers, step), gl.full([ROWS, BLOCK], 0.0, gl.float32, DOTS)
    dots = warpgroup_mma(q, ks.index(slot).permute((1, 0)), dots, use_acc=False)
    top = gl.full([ROWS, 1], least_top(job.window), gl.float32, DOTS)
    top, weights, carry = _weigh(top, dots, item.begin, rows, job, vs.dtype, POWER)
    step -= item.begin // BLOCK
    for key in range(item.begin + BLOCK, item.end, BLOCK):
        before, slot = slot, ring.take(barriers, step + key // BLOCK)
        pending = warpgroup_mma(q, ks.index(slot).permute((1, 0)), dots, use_acc=False, is_async=True)
        adding = _start_sums(weights, vs.index(before), ones, acc, sums)
        dots, is_new, old_top = warpgroup_mma_wait(2, deps=(pending,)), key % SEGMENT == 0, top
        top = gl.where(is_new, least_top(job.window), top)
        top, weights, carry = _weigh(top, dots, key, rows, job, vs.dtype, POWER)
        ring.take(barriers, step + key // BLOCK)  # it returns at once, but ptxas cannot lift the next wait above it
        acc, sums, _left, _again, weights, carry = warpgroup_mma_wait(0, deps=adding + (weights, carry))
        ring.release(barriers, before)
        if is_new:
            reached = gl.convert_layout(positions, WIDE) >= key - SEGMENT
            done = fold_reached(done, _segment(old_top, sums, acc), reached, POWER)
            acc, sums = gl.zeros_like(acc), gl.zeros_like(sums)
        else:
            acc, sums = acc * gl.convert_layout(carry, WIDE), sums * gl.convert_layout(carry, NARROW)
    last = item.end - 1
    pages.clear_stale(vs.index(slot), item.length - last // BLOCK * BLOCK)
    adding = _start_sums(weights, vs.index(slot), ones, acc, sums)
    acc, sums, _last_left, _last_again = warpgroup_mma_wait(0, deps=adding)
    ring.release(barriers, slot)
    whole = _segment(top, sums, acc)
    if last >= SEGMENT:  # folding a first segment changes no bit
        whole = fold_reached(done, whole, gl.convert_layout(positions, WIDE) >= last // SEGMENT * SEGMENT, POWER)
    if job.sinks is not None:
        head = item.kv * GROUP - job.skipped + (row + gl.arange(0, ROWS, gl.SliceLayout(1, WIDE))[:, None]) % GROUP
        whole = with_sinks(whole, gl.load(job.sinks + head, (head >= 0) & (head < job.heads), other=0.0), POWER)
    if job.sums is not None:
        own = row + gl.arange(0, ROWS, gl.SliceLayout(1, WIDE))  # as a column, each thread would hold dozens of copies
        head = item.kv * GROUP - job.skipped + own % GROUP
        pair = job.sums + 2 * ((item.first + own // GROUP).to(gl.int64) * job.heads + head)
        ours = (own // GROUP < item.tokens) & (head >= 0) & (head < job.heads) & (item.part == 0)
        gl.store(pair, gl.max(whole.top, axis=1), ours)
        gl.store(pair + 1, gl.max(whole.total, axis=1), ours)
    return finish(whole, POWER)


@gluon.jit
def _consume(job, stages, ones, qs, CONSUMER: gl.constexpr, FORM: gl.constexpr, POWER: gl.constexpr):
    """With two buffers in `qs`, the next item's queries arrive meanwhile. The result leaves through the other."""
    SIZE: gl.constexpr = qs.shape[2]
    COLUMNS: gl.constexpr = stages.right.shape[2]
    step, upcoming = 0, _item(job, 0, FORM)
    _fetch(job, upcoming, qs.index(0), CONSUMER, FORM)
    for turn in range(gl.cdiv(job.items, gl.num_programs(0))):
        q, item, upcoming = qs.index(turn % qs.shape[0]), upcoming, _item(job, turn + 1, FORM)
        async_copy.wait_group(0)
        fence_async_shared()
        tl.debug_barrier()
        if qs.shape[0] == 2:
            _fetch(job, upcoming, qs.index((turn + 1) % 2), CONSUMER, FORM)
        if item.end > 0:
            heads = _attend(q, ones, stages, step, item, job, CONSUMER, FORM.group, POWER)
            buffer = q.slice(0, COLUMNS, dim=1) if COLUMNS < SIZE else q
            buffer.store(heads.to(q.dtype))
            places, ours = _places(job, item, CONSUMER, SIZE, COLUMNS, FORM)
            gl.store(job.out + item.part * COLUMNS + places, buffer.load(ring.vectors(COLUMNS)), ours)
        step += gl.cdiv(item.end - item.begin, BLOCK)
        if qs.shape[0] == 1:
            tl.debug_barrier()
            _fetch(job, upcoming, q, CONSUMER, FORM)
    async_copy.wait_group(0)


@gluon.jit(
    do_not_specialize=["page_stride", "heads", "kv_heads", "skipped", "low", "high", "last_tile", "items", "window"]
)
def _specialised_prefill(
    queries, of_keys, of_values, extents, table, page_stride, out, heads, kv_heads, skipped, low, high, last_tile,
    items, scale, window, sinks, sums, FORM: gl.constexpr, POWER: gl.constexpr, STAGES: gl.constexpr,
):  # fmt: skip
    stages = Stages(ring.barriers(STAGES, CONSUMERS), ring.buffers(of_keys, STAGES), ring.buffers(of_values, STAGES))
    ones = gl.allocate_shared_memory(of_keys.dtype, [8, BLOCK], of_keys.layout)
    ring.publish(ones, gl.full([8, BLOCK], 1.0, of_keys.dtype, gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0])))
    chaining.follow_and_lead()
    job = Job(
        queries, out, extents, table, page_stride, heads, kv_heads, skipped, low, high, last_tile, items, scale,
        window, sinks, sums,
    )  # fmt: skip
    gl.warp_specialize(
        [
            (_consume, (job, stages, ones, ring.buffers(of_keys, 2 // FORM.parts), 0, FORM, POWER)),
            (_consume, (job, stages, ones, ring.buffers(of_keys, 2 // FORM.parts), 1, FORM, POWER)),
            (_produce, (job, of_keys, of_values, stages, FORM)),
        ],
        [4, 1],
        [_REGISTERS, PRODUCER_REGISTERS],
    )


def attention(
    q: torch.Tensor,
    cache: torch.Tensor,
    extents: torch.Tensor,
    table: torch.Tensor,
    out: torch.Tensor,
    sequences: range,
    group: int,
    skipped: int,
    scale: float,
    power: str,
    window: int | None,
    sinks: torch.Tensor | None,
    sums: torch.Tensor | None,
) -> None:
    """`sequences` are the last, and each before them has one row."""
    (tokens, heads, size), kv_heads, low, high = q.shape, cache.shape[2], sequences.start, sequences.stop
    first, last = (row * group // (CONSUMERS.value * ROWS.value) + n for row, n in ((low, low), (tokens, high - 1)))
    parts, of_keys = max(size // VALUE_COLUMNS, 1), pages.descriptor(cache)
    items = (last + 1 - first) * kv_heads * parts
    launcher.run(
        _specialised_prefill, (min(items, free_sms()),),
        q, of_keys, pages.descriptor(cache, VALUE_COLUMNS) if parts > 1 else of_keys, extents, table, table.stride(0),
        out, heads, kv_heads, skipped, low, high, last, items, scale, window, sinks, sums, Form(group, parts), power,
        STAGES if parts == 1 else 3, **ring.options(CONSUMERS.value, _REGISTERS.value), **chaining.early(),
    )  # fmt: skip
