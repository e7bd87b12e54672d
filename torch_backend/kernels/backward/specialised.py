# mypy: disable-error-code="no-untyped-def, assignment"
"""Attention's gradients on Hopper, in 16 bits and for heads of 64 or 128. `attention` has the formulas and the order.

Two consumers each hold 64 queries, or 64 keys, and share each block of the other side. Their own rows past the tile's
`length` hold anything, and are not stored.
"""

from typing import Any, NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from samesum.torch_backend.kernels import chaining, descriptors, launcher
from samesum.torch_backend.kernels.backward.tiles import (
    UNSPECIALISED,
    Job,
    dkv_work,
    dq_work,
    masked,
    stats_offsets,
    visited,
)
from samesum.torch_backend.kernels.hopper import pages, results, ring
from samesum.torch_backend.kernels.hopper.ring import PRODUCER_REGISTERS, ROWS, Stages, product_layout
from samesum.torch_backend.kernels.online_softmax import BLOCK, raw_weights

STAGES = 4
CONSUMERS = gl.constexpr(2)
TILE = gl.constexpr(CONSUMERS.value * ROWS.value)
_REGISTERS = gl.constexpr(232)


class Buffers(NamedTuple):
    """Holds a block's shared memory. A pair is the queries and their results' gradient, or the keys and the values."""

    resident: Stages  # a pair for each consumer, filled once
    streamed: Stages  # the ring through which the other side passes
    stats: Any  # the streamed queries' `lse` and `delta`, two buffers for each slot


@gluon.jit
def _load_queries(q_desc, grad_desc, tile, position, head, landed, stages, slot):
    """Start to load 64 queries of one head, and their results' gradient."""
    corner = [tile.first_token + position, head * stages.left.shape[2]]
    ring.load(q_desc, corner, landed, stages.left.index(slot))
    ring.load(grad_desc, corner, landed, stages.right.index(slot))


@gluon.jit
def _load_keys(cache_desc, job, tile, position, kv_head, landed, stages, slot):
    """Start to load a page of one head's keys, and their values."""
    key_row = ((tile.first_page + position // BLOCK) * 2 * job.kv_heads + kv_head) * BLOCK
    ring.load(cache_desc, [key_row, 0], landed, stages.left.index(slot))
    ring.load(cache_desc, [key_row + job.kv_heads * BLOCK, 0], landed, stages.right.index(slot))


@gluon.jit
def _produce(grad_desc, q_desc, cache_desc, stats_desc, job, tile, work, buffers, FOR_KEYS: gl.constexpr):
    """Load the consumers' own rows, and then stream the other side in the order of the chains."""
    resident, streamed, stats = buffers
    PAIR_BYTES: gl.constexpr = 2 * q_desc.block_type.nbytes
    STATS_BYTES: gl.constexpr = 2 * stats_desc.block_type.nbytes if FOR_KEYS else 0
    _, resident_landed = ring.reserve(resident.ring, 0, CONSUMERS * PAIR_BYTES)
    for consumer in gl.static_range(CONSUMERS):
        start = tile.start + consumer * ROWS
        if FOR_KEYS:
            _load_keys(cache_desc, job, tile, start, work.kv_head, resident_landed, resident, consumer)
        else:
            _load_queries(q_desc, grad_desc, tile, start, work.first_head, resident_landed, resident, consumer)

    step = 0
    for head in range(work.first_head, work.first_head + work.heads):
        for cursor in range(work.start, work.stop, BLOCK):
            other = visited(job, tile, work, cursor, BLOCK)
            slot, landed = ring.reserve(streamed.ring, step, PAIR_BYTES + STATS_BYTES)
            if FOR_KEYS:
                _load_queries(q_desc, grad_desc, other, other.start, head, landed, streamed, slot)
                offset = stats_offsets(other, other.start, head, job.heads)
                for stat in gl.static_range(2):
                    ring.load(stats_desc, [offset + stat * BLOCK], landed, stats.index(2 * slot + stat))
            else:
                _load_keys(cache_desc, job, other, other.start, work.kv_head, landed, streamed, slot)
            step += 1


@gluon.jit
def _start_products(left, right, streamed, step, count, LAYOUT: gl.constexpr):
    """Wait for a step's block, of which `count` rows exist. Return its slot, and the wgmmas for the scores and dP."""
    slot = ring.take(streamed.ring, step)
    unused = gl.full([ROWS, BLOCK], 0.0, gl.float32, LAYOUT)
    pages.clear_stale(streamed.left.index(slot), count)
    pages.clear_stale(streamed.right.index(slot), count)
    dots = warpgroup_mma(left, streamed.left.index(slot).permute((1, 0)), unused, use_acc=False, is_async=True)
    dp = warpgroup_mma(right, streamed.right.index(slot).permute((1, 0)), unused, use_acc=False, is_async=True)
    return slot, dots, dp


@gluon.jit
def _as_left_factor(x, acc, DTYPE: gl.constexpr):
    """Round `x` to the dtype, in the layout of the left factor of a wgmma that adds to `acc`."""
    return gl.convert_layout(x.to(DTYPE), gl.DotOperandLayout(0, acc.type.layout, 2), assert_trivial=True)


@gluon.jit
def _store(buffer, values, job, tile, start, out_head):
    """Round `values` into one head of the result, from position `start` on. They overwrite `buffer` on their way."""
    positions = results.row_numbers(buffer, start)
    rows = (tile.first_token + positions).to(gl.int64)
    offsets = (rows * (job.heads + 2 * job.copies) + out_head) * buffer.shape[1]
    results.store_rows(buffer, values.to(buffer.dtype), job.tensors.out + offsets, positions < tile.length)


@gluon.jit
def _consume_dq(job, tile, work, buffers, CONSUMER: gl.constexpr, POWER: gl.constexpr):
    """Compute dQ for this consumer's queries, as a chain over the keys in ascending order."""
    resident, streamed, _ = buffers
    DTYPE: gl.constexpr = resident.left.dtype
    HEAD_SIZE: gl.constexpr = resident.left.shape[2]
    LAYOUT: gl.constexpr = product_layout(BLOCK, DTYPE)
    start = tile.start + CONSUMER * ROWS
    positions = start + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    stats = job.tensors.row_stats + stats_offsets(tile, positions, work.first_head, job.heads)
    exists = positions < tile.length
    lse = gl.load(stats, exists, other=0.0)
    delta = gl.load(stats + BLOCK, exists, other=0.0)
    dq = gl.full([ROWS, HEAD_SIZE], 0.0, gl.float32, product_layout(HEAD_SIZE, DTYPE))
    ring.take(resident.ring, 0)
    # They stay in shared memory: ptxas reuses the registers of a left factor that the next turn of a loop still needs.
    q = resident.left.index(CONSUMER)
    grad = resident.right.index(CONSUMER)

    # Consumer 0 may leave out the last block, and need not release it: that slot is not used again.
    for first_key in range(work.start, gl.minimum(start + ROWS, work.stop), BLOCK):
        step = (first_key - work.start) // BLOCK
        slot, pending_dots, pending_dp = _start_products(q, grad, streamed, step, tile.length - first_key, LAYOUT)
        keys = first_key + gl.arange(0, BLOCK, gl.SliceLayout(0, LAYOUT))[None, :]
        dots = warpgroup_mma_wait(1, deps=(pending_dots,))
        dots = masked(dots, first_key, start, keys, positions, job.window)
        p = raw_weights(dots, job.scale, lse, POWER)
        ring.take(streamed.ring, step)  # It returns at once, but ptxas cannot lift the next wait above it.
        dp, p = warpgroup_mma_wait(0, deps=(pending_dp, p))
        ds = _as_left_factor(p * (dp - delta), dq, DTYPE)
        dq = warpgroup_mma(ds, streamed.left.index(slot), dq)
        ring.release(streamed.ring, slot)
    _store(q, dq * job.grad_scale, job, tile, start, work.out_head)


@gluon.jit
def _consume_dkv(job, tile, work, buffers, CONSUMER: gl.constexpr, POWER: gl.constexpr):
    """Compute dK and dV for this consumer's keys, as chains over the query heads, and within each over the queries.

    The scores are transposed, so that the keys are the rows of every product.
    """
    resident, streamed, stats = buffers
    DTYPE: gl.constexpr = resident.left.dtype
    HEAD_SIZE: gl.constexpr = resident.left.shape[2]
    LAYOUT: gl.constexpr = product_layout(BLOCK, DTYPE)
    BY_QUERY: gl.constexpr = gl.SliceLayout(0, LAYOUT)
    k = resident.left.index(CONSUMER)
    v = resident.right.index(CONSUMER)
    start = tile.start + CONSUMER * ROWS
    dk = gl.full([ROWS, HEAD_SIZE], 0.0, gl.float32, product_layout(HEAD_SIZE, DTYPE))
    dv = gl.zeros_like(dk)
    cursor = work.start
    ring.take(resident.ring, 0)

    for step in range(work.heads * gl.cdiv(work.stop - work.start, BLOCK)):
        query_tile = visited(job, tile, work, cursor, BLOCK)
        position = query_tile.start
        slot, pending_dots, pending_dp = _start_products(k, v, streamed, step, query_tile.length - position, LAYOUT)
        # For the mask, both keys and queries count from `position`.
        keys = start - position + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
        dots = warpgroup_mma_wait(1, deps=(pending_dots,))
        queries = gl.arange(0, BLOCK, BY_QUERY)[None, :]
        dots = masked(dots, start, position, keys, queries, job.window)
        lse = stats.index(2 * slot).load(BY_QUERY)[None, :]
        p = raw_weights(dots, job.scale, lse, POWER)  # Past `length` they meet only zeros.
        rounded_p = _as_left_factor(p, dv, DTYPE)
        dv = warpgroup_mma(rounded_p, streamed.right.index(slot), dv, is_async=True)

        dp = warpgroup_mma_wait(1, deps=(pending_dp,))
        delta = stats.index(2 * slot + 1).load(BY_QUERY)[None, :]
        ds = _as_left_factor(p * (dp - delta), dk, DTYPE)
        dk = warpgroup_mma(ds, streamed.left.index(slot), dk, is_async=True)
        dk, dv, _ds, _rounded_p = warpgroup_mma_wait(0, deps=(dk, dv, ds, rounded_p))
        ring.release(streamed.ring, slot)
        cursor = gl.where(cursor + BLOCK < work.stop, cursor + BLOCK, work.start)  # The next head starts over.
    _store(k, dk * job.grad_scale, job, tile, start, work.out_head)
    _store(v, dv, job, tile, start, work.out_head + job.copies)


@gluon.jit
def _consume(job, tile, work, buffers, CONSUMER: gl.constexpr, FOR_KEYS: gl.constexpr, POWER: gl.constexpr):
    if FOR_KEYS:
        _consume_dkv(job, tile, work, buffers, CONSUMER, POWER)
    else:
        _consume_dq(job, tile, work, buffers, CONSUMER, POWER)


@gluon.jit
def _allocate_pairs(like, SLOTS: gl.constexpr, PAIRS: gl.constexpr):
    return Stages(ring.barriers(SLOTS, CONSUMERS), ring.buffers(like, PAIRS), ring.buffers(like, PAIRS))


@gluon.jit(do_not_specialize=UNSPECIALISED)
def _specialised_backward(
    grad_desc,
    q_desc,
    cache_desc,
    stats_desc,
    tensors,
    heads,
    kv_heads,
    copies,
    group,
    skipped,
    scale,
    grad_scale,
    window,
    FOR_KEYS: gl.constexpr,
    POWER: gl.constexpr,
    STAGES: gl.constexpr,
):
    """Compute dK and dV for a tile of keys if `FOR_KEYS`, and otherwise dQ for a tile of queries."""
    stats = gl.allocate_shared_memory(gl.float32, [2 * STAGES, BLOCK], stats_desc.layout)
    resident = _allocate_pairs(q_desc, SLOTS=1, PAIRS=CONSUMERS)
    streamed = _allocate_pairs(q_desc, SLOTS=STAGES, PAIRS=STAGES)
    buffers = Buffers(resident, streamed, stats)
    chaining.follow_and_lead()
    job = Job(tensors, heads, kv_heads, copies, group, skipped, scale, grad_scale, window)
    if FOR_KEYS:
        tile, work = dkv_work(job, TILE, BLOCK)
    else:
        tile, work = dq_work(job, TILE, BLOCK)
    gl.warp_specialize(
        [
            (_consume, (job, tile, work, buffers, 0, FOR_KEYS, POWER)),
            (_consume, (job, tile, work, buffers, 1, FOR_KEYS, POWER)),
            (_produce, (grad_desc, q_desc, cache_desc, stats_desc, job, tile, work, buffers, FOR_KEYS)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[_REGISTERS, PRODUCER_REGISTERS],
    )


def takes(grad: torch.Tensor, q: torch.Tensor, cache: torch.Tensor) -> bool:
    """Return whether this kernel can run on these tensors."""
    return pages.takes(cache) and q.shape[2] <= 128 and grad.data_ptr() % 16 == 0 and q.data_ptr() % 16 == 0


_STATS_LAYOUT = gl.NVMMASharedLayout(0, 32, rank=1)  # fp32, not swizzled


def run(
    grid: tuple[int], grad: torch.Tensor, q: torch.Tensor, cache: torch.Tensor, job: Job, power: str, *, for_keys: bool
) -> None:
    """Write dK and dV to the job's `out` if `for_keys`, and otherwise dQ. `attention_backward` gives the shapes."""
    head_size = q.shape[2]
    launcher.run(
        _specialised_backward,
        grid,
        ring.descriptor(grad.flatten(1), ROWS.value, head_size),
        ring.descriptor(q.flatten(1), ROWS.value, head_size),
        pages.descriptor(cache),
        descriptors.for_gluon(job.tensors.row_stats.view(-1), [BLOCK.value], _STATS_LAYOUT),
        *job,
        for_keys,
        power,
        STAGES,
        **ring.options(CONSUMERS.value, _REGISTERS.value),
        **chaining.early(),
    )
