# mypy: disable-error-code="no-untyped-def"
"""Decode attention in 16 bits, a block for each segment.

Both products are transposed, so that the keys and not a few heads fill the tensor cores' 64 rows. Their arithmetic
does not tell the two factors apart.
"""

from typing import Any, NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from samesum.core.numerics.formats import next_power_of_two
from samesum.torch_backend.kernels import chaining, launcher
from samesum.torch_backend.kernels.hopper import pages, ring
from samesum.torch_backend.kernels.hopper.pages import Keys
from samesum.torch_backend.kernels.hopper.ring import PRODUCER_REGISTERS, Stages, product_layout
from samesum.torch_backend.kernels.online_softmax import BLOCK, SEGMENT, first_block, weigh
from samesum.torch_backend.kernels.tiles import count_sms

MOST_HEADS = 16  # for one KV head
STAGES = 3  # two blocks then fit on an SM; a block that has one to itself takes another
_REGISTERS = 120


class Job(NamedTuple):
    """A segment of `length` keys, of which a window has `hidden` some. `q` and `p` hold queries and weights."""

    queries: Any
    parts: Any
    stages: Any
    q: Any
    p: Any
    length: Any
    token: Any
    first_head: Any
    heads: Any
    segments: Any
    scale: Any
    hidden: Any


@gluon.jit
def _take(stages, key, length):
    slot = ring.take(stages.ring, key // BLOCK)
    pages.clear_stale(stages.right.index(slot), length - key)
    return slot


@gluon.jit
def _consume(job, GROUP: gl.constexpr, POWER: gl.constexpr):
    stages, q, p, count = job.stages, job.q, job.p, job.length
    barriers, ks, vs = stages
    HEADS: gl.constexpr = q.shape[0]
    SIZE: gl.constexpr = q.shape[1]
    VECTORS: gl.constexpr = ring.vectors(SIZE)
    LAYOUT: gl.constexpr = product_layout(HEADS, q.dtype)
    rows = gl.arange(0, HEADS, gl.SliceLayout(1, VECTORS))[:, None]
    place = (job.token * job.heads + job.first_head + rows) * SIZE + gl.arange(0, SIZE, gl.SliceLayout(0, VECTORS))[
        None, :
    ]
    ours = (rows < GROUP) & (job.first_head + rows >= 0) & (job.first_head + rows < job.heads)
    ring.publish(q, gl.load(job.queries + place, ours, other=0.0))

    ones = gl.full([BLOCK, BLOCK], 1.0, q.dtype, gl.DotOperandLayout(0, LAYOUT, 2))
    keys = gl.arange(0, BLOCK, gl.SliceLayout(1, LAYOUT))[:, None]
    top, acc = gl.full([1, HEADS], -float("inf"), gl.float32, LAYOUT), gl.full([SIZE, HEADS], 0.0, gl.float32, LAYOUT)
    sums = gl.full([BLOCK, HEADS], 0.0, gl.float32, LAYOUT)
    upcoming = _take(stages, 0, count)
    scores = warpgroup_mma(ks.index(upcoming), q.permute((1, 0)), sums, use_acc=False)
    for key in range(0, count, BLOCK):
        visible, slot = gl.where(key + keys < count, scores, -float("inf")), upcoming
        if job.hidden is not None:
            visible = gl.where(key + keys >= job.hidden, visible, -float("inf"))
        if key + BLOCK < count:
            upcoming = _take(stages, key + BLOCK, count)
        pending = warpgroup_mma(ks.index(upcoming), q.permute((1, 0)), scores, use_acc=False, is_async=True)
        top, weights, carry = weigh(top, visible, job.scale, q.dtype, POWER, 0)
        ring.publish(p, weights.permute(1, 0))
        scores = warpgroup_mma_wait(0, deps=(pending,))
        acc, sums = acc * carry, sums * carry
        acc = warpgroup_mma(vs.index(slot).permute((1, 0)), p.permute((1, 0)), acc, is_async=True)
        sums = warpgroup_mma(ones, p.permute((1, 0)), sums, is_async=True)
        acc, sums = warpgroup_mma_wait(0, deps=(acc, sums))
        ring.release(barriers, slot)

    columns = gl.arange(0, HEADS, gl.SliceLayout(0, LAYOUT))[None, :]
    head = job.first_head + columns
    part = job.parts + (job.token * job.heads + head) * job.segments * (SIZE + 16)
    ours = (columns < GROUP) & (head >= 0) & (head < job.heads)
    gl.store(part + gl.arange(0, SIZE, gl.SliceLayout(1, LAYOUT))[:, None], acc, ours)
    gl.store(part + SIZE + keys, gl.where(keys == 0, top, sums), ours & (keys < 2))


@gluon.jit(do_not_specialize=["page_stride", "heads", "kv_heads", "skipped", "segments", "window"])
def _specialised_decode(
    queries, cache, extents, table, page_stride, parts, heads, kv_heads, skipped, segments, scale, window,
    GROUP: gl.constexpr, HEADS: gl.constexpr, STAGES: gl.constexpr, POWER: gl.constexpr,
):  # fmt: skip
    SIZE: gl.constexpr = cache.block_shape[1]
    stages = Stages(ring.barriers(STAGES, 1), ring.buffers(cache, STAGES), ring.buffers(cache, STAGES))
    q = gl.allocate_shared_memory(cache.dtype, [HEADS, SIZE], cache.layout)
    p = gl.allocate_shared_memory(cache.dtype, [HEADS, BLOCK], cache.layout)
    chaining.follow_and_lead()
    kv, index = gl.program_id(0) % kv_heads, gl.program_id(0) // kv_heads
    sequence, segment = index // segments, index % segments
    token, length = gl.load(extents + 3 * sequence).to(gl.int64), gl.load(extents + 3 * sequence + 2)
    count, hidden = gl.minimum(length - segment * SEGMENT, SEGMENT), None
    first_page = segment * (SEGMENT // BLOCK)
    if window is not None:  # segments count from the first that it reaches
        begin = first_block(length - 1, window)
        border = (begin // SEGMENT + segment) * SEGMENT
        start = gl.maximum(border, begin)
        count, hidden = gl.minimum(length, border + SEGMENT) - start, length - window - start
        first_page = gl.minimum(start // BLOCK, page_stride - 1)
    parts, table = parts + segment * (SIZE + 16), table + sequence * page_stride + first_page
    page = gl.load(table, volatile=True)  # or it would sink into the branch
    if count > 0:
        job = Job(queries, parts, stages, q, p, count, token, kv * GROUP - skipped, heads, segments, scale, hidden)
        source = (cache, cache, stages, Keys(table, page, kv, kv_heads, count, 0), 0)
        gl.warp_specialize([(_consume, (job, GROUP, POWER)), (pages.produce, source)], [1], [PRODUCER_REGISTERS])


def segments(
    q: torch.Tensor,
    cache: torch.Tensor,
    extents: torch.Tensor,
    table: torch.Tensor,
    parts: torch.Tensor,
    group: int,
    skipped: int,
    scale: float,
    power: str,
    window: int | None,
) -> None:
    """Fills `parts` [T heads segments d+16] with each segment's weighted values, largest score and sum of weights."""
    (sequences, heads, count, _), kv_heads = parts.shape, cache.shape[2]
    blocks = sequences * count * kv_heads
    launcher.run(
        _specialised_decode, (blocks,),
        q, pages.descriptor(cache), extents, table, table.stride(0), parts, heads, kv_heads, skipped, count, scale,
        window, group, max(next_power_of_two(group), 8), STAGES + (blocks <= count_sms() and cache.shape[4] < 256),
        power, **ring.options(1, _REGISTERS), **chaining.early(),
    )  # fmt: skip
