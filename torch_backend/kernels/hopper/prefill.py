# mypy: disable-error-code="no-untyped-def"
"""Prefill attention in 16 bits. Its consumers share each page of keys and values."""

from typing import Any, NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from samesum.torch_backend.kernels import chaining, launcher
from samesum.torch_backend.kernels.hopper import pages, ring
from samesum.torch_backend.kernels.hopper.ring import PRODUCER_REGISTERS, ROWS, Stages, product_layout
from samesum.torch_backend.kernels.online_softmax import BLOCK, SEGMENT, Softmax, fold_reached, weigh

STAGES = 3
CONSUMERS = gl.constexpr(2)
_REGISTERS = gl.constexpr(232)


class Job(NamedTuple):
    """A sequence's `tokens` rows from `first` on, which see the keys before `end`."""

    queries: Any
    out: Any
    stages: Any
    ones: Any
    first: Any
    tokens: Any
    length: Any
    end: Any
    first_head: Any
    heads: Any
    scale: Any


@gluon.jit
def _start_scores(q, stages, key, length, like):
    slot = pages.take(stages, key, length)
    return slot, warpgroup_mma(q, stages.left.index(slot).permute((1, 0)), like, use_acc=False, is_async=True)


@gluon.jit
def _weigh(top, scores, key, rows, scale, DTYPE: gl.constexpr):
    positions, least = rows
    scores *= scale
    if key + BLOCK - 1 > least:
        keys = gl.arange(0, BLOCK, gl.SliceLayout(0, scores.type.layout))[None, :]
        scores = gl.where(keys <= positions - key, scores, -float("inf"))
    return weigh(top, scores, DTYPE)


@gluon.jit
def _start_sums(weights, values, ones, acc, sums):
    left = gl.convert_layout(weights, gl.DotOperandLayout(0, acc.type.layout, 2), assert_trivial=True)
    again = gl.convert_layout(weights, gl.DotOperandLayout(0, sums.type.layout, 2), assert_trivial=True)
    acc = warpgroup_mma(left, values, acc, is_async=True)
    return acc, warpgroup_mma(again, ones.permute((1, 0)), sums, is_async=True), left, again


@gluon.jit
def _segment(q, ones, stages, rows, start, stop, length, scale):
    """As `attention._segment`. A block's weights are computed while the tensor cores add the block before it."""
    barriers, vs = stages.ring, stages.right
    SCORES: gl.constexpr = product_layout(BLOCK, vs.dtype)
    WIDE: gl.constexpr = product_layout(vs.shape[2], vs.dtype)
    NARROW: gl.constexpr = product_layout(ones.shape[0], vs.dtype)
    slot, pending = _start_scores(q, stages, start, length, gl.full([ROWS, BLOCK], 0.0, gl.float32, SCORES))
    scores, top = warpgroup_mma_wait(0, deps=(pending,)), gl.full([ROWS, 1], -float("inf"), gl.float32, SCORES)
    top, weights, carry = _weigh(top, scores, start, rows, scale, vs.dtype)
    acc = gl.full([ROWS, vs.shape[2]], 0.0, gl.float32, WIDE)
    sums = gl.full([ROWS, ones.shape[0]], 0.0, gl.float32, NARROW)
    for key in range(start + BLOCK, stop, BLOCK):
        before = slot
        slot, pending = _start_scores(q, stages, key, length, scores)
        adding = _start_sums(weights, vs.index(before), ones, acc, sums)
        scores = warpgroup_mma_wait(2, deps=(pending,))
        top, weights, carry = _weigh(top, scores, key, rows, scale, vs.dtype)
        ring.take(barriers, key // BLOCK)  # it returns at once, but ptxas cannot lift the next wait above its loop
        acc, sums, _left, _again, weights, carry = warpgroup_mma_wait(0, deps=adding + (weights, carry))
        ring.release(barriers, before)
        acc, sums = acc * gl.convert_layout(carry, WIDE), sums * gl.convert_layout(carry, NARROW)
    acc, sums, _last_left, _last_again = warpgroup_mma_wait(
        0, deps=_start_sums(weights, vs.index(slot), ones, acc, sums)
    )
    ring.release(barriers, slot)
    return Softmax(gl.convert_layout(top, WIDE), gl.convert_layout(gl.max(sums, axis=1, keep_dims=True), WIDE), acc)


@gluon.jit
def _consume(job, q, first_row, GROUP: gl.constexpr):
    SIZE: gl.constexpr = q.shape[1]
    VECTORS: gl.constexpr = pages.vectors(SIZE)
    WIDE: gl.constexpr = product_layout(SIZE, q.dtype)
    rows = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, VECTORS))[:, None]
    head, columns = job.first_head + rows % GROUP, gl.arange(0, SIZE, gl.SliceLayout(0, VECTORS))[None, :]
    ours = (rows // GROUP < job.tokens) & (head >= 0) & (head < job.heads)
    places = ((job.first + rows // GROUP).to(gl.int64) * job.heads + head) * SIZE + columns
    ring.publish(q, gl.load(job.queries + places, ours, other=0.0))

    offsets = (first_row + gl.arange(0, ROWS, gl.SliceLayout(1, product_layout(BLOCK, q.dtype))))[:, None] // GROUP
    positions, least = job.length - job.tokens + offsets, job.length - job.tokens + first_row // GROUP
    top, total = gl.full([ROWS, 1], -float("inf"), gl.float32, WIDE), gl.full([ROWS, 1], 0.0, gl.float32, WIDE)
    acc = gl.full([ROWS, SIZE], 0.0, gl.float32, WIDE)
    for start in range(0, job.end, SEGMENT):
        right = _segment(
            q,
            job.ones,
            job.stages,
            (positions, least),
            start,
            gl.minimum(start + SEGMENT, job.end),
            job.length,
            job.scale,
        )
        top, total, acc = fold_reached(
            Softmax(top, total, acc), right, gl.convert_layout(positions, WIDE) >= start, True
        )
    q.store(gl.div_rn(acc, total).to(q.dtype))
    gl.store(job.out + places, q.load(VECTORS), ours)


@gluon.jit
def _first_tile(extents, sequence, GROUP: gl.constexpr):
    """In the list of all sequences' tiles. It has gaps of at most one, and so needs no running sum."""
    return gl.load(extents + 3 * sequence) * GROUP // (CONSUMERS * ROWS) + sequence


@gluon.jit
def _locate(extents, low, high, tile, GROUP: gl.constexpr):
    """The sequence, from `low` up to `high`, that has this tile, and the tile's first row in it."""
    while high - low > 1:
        middle = (low + high) // 2
        reached = _first_tile(extents, middle, GROUP) <= tile
        low, high = gl.where(reached, middle, low), gl.where(reached, high, middle)
    return low, (tile - _first_tile(extents, low, GROUP)) * CONSUMERS * ROWS


@gluon.jit(do_not_specialize=["page_stride", "heads", "kv_heads", "skipped", "low", "high", "last_tile"])
def _specialised_prefill(
    queries, cache, extents, table, page_stride, out, heads, kv_heads, skipped, low, high, last_tile, scale,
    GROUP: gl.constexpr, STAGES: gl.constexpr,
):  # fmt: skip
    stages = Stages(ring.barriers(STAGES, CONSUMERS), ring.buffers(cache, STAGES), ring.buffers(cache, STAGES))
    qs = ring.buffers(cache, CONSUMERS)
    ones = gl.allocate_shared_memory(cache.dtype, [8, BLOCK], cache.layout)
    ring.publish(ones, gl.full([8, BLOCK], 1.0, cache.dtype, gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0])))
    chaining.follow_and_lead()
    kv, index = gl.program_id(0) % kv_heads, gl.program_id(0) // kv_heads
    sequence, first_row = _locate(extents, low, high, last_tile - index, GROUP)  # the longest first
    extent = extents + 3 * sequence
    first, count, length = gl.load(extent), gl.load(extent + 1), gl.load(extent + 2)
    table += sequence * page_stride
    end = gl.minimum(length - count + (first_row + CONSUMERS * ROWS - 1) // GROUP + 1, length)
    job = Job(queries, out, stages, ones, first, count, length, end, kv * GROUP - skipped, heads, scale)
    source = (cache, stages, table, gl.load(table), kv, kv_heads, end)
    if first_row < count * GROUP:
        gl.warp_specialize(
            [
                (_consume, (job, qs.index(0), first_row, GROUP)),
                (_consume, (job, qs.index(1), first_row + ROWS, GROUP)),
                (pages.produce, source),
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
) -> None:
    """`sequences` are the last, and each before them has one row."""
    (tokens, heads, _), kv_heads, (low, high) = q.shape, cache.shape[2], (sequences.start, sequences.stop)
    first, last = (row * group // (CONSUMERS.value * ROWS.value) + n for row, n in ((low, low), (tokens, high - 1)))
    launcher.run(
        _specialised_prefill, ((last + 1 - first) * kv_heads,),
        q, pages.descriptor(cache), extents, table, table.stride(0), out, heads, kv_heads, skipped, low, high, last,
        scale, group, STAGES, **ring.options(CONSUMERS.value, _REGISTERS.value), **chaining.early(),
    )  # fmt: skip
