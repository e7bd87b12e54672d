# mypy: disable-error-code="no-untyped-def, assignment, var-annotated"
"""Follows a plan on Hopper, in 16 bits, for keys and values or for latents. It has the bits of `portable`.

Queries, keys and values are cut into pieces of 64 columns. A producer warp loads each visit's pieces into a slot of a
`ring`: first the keys' and then the values', or a latent's only once. A consumer scores the keys, and adds up the
values. If those are too wide for its registers, two consumers both score, and each adds up half of the pieces.
"""

from typing import Any, NamedTuple

import torch
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from samesum.torch_backend.kernels import chaining, launcher, tiles
from samesum.torch_backend.kernels.hopper import pages, ring
from samesum.torch_backend.kernels.hopper.ring import PRODUCER_REGISTERS, product_layout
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

PIECE = gl.constexpr(64)
MOST_STAGES = 4
_PIECES_OF_ONE_CONSUMER = 2  # with more pieces of values there are two consumers
_PIECES_IN_AN_SM = 28  # of 8 KiB. Two blocks can have 13 each, because a block needs a little more.
_REGISTERS = {1: 216, 2: 232}  # by the number of consumers. Two blocks with one consumer fit on an SM.
_SECOND_CONSUMERS_REGISTERS = gl.constexpr(_REGISTERS[2])


class Shape(NamedTuple):
    """Holds the sizes that the kernel is compiled for."""

    group: int  # query heads for a KV head
    key_pieces: int
    first_value_piece: int  # in a slot. It is 0 for a latent, whose first pieces are also its values.
    value_pieces: int
    slot_pieces: int
    padded_size: int  # of the values in a state
    consumers: int
    stages: int


class Buffers(NamedTuple):
    """Holds a block's shared memory."""

    ring: Any
    slots: Any  # [stages * slot_pieces, 64 keys, PIECE]
    queries: Any  # [key_pieces, ROWS, PIECE]
    ones: Any  # [8, 64 keys]
    meeting: Any  # the barrier at which two consumers hand `queries` over


@gluon.jit
def _produce(job, cache_desc, buffers, SHAPE: gl.constexpr):
    """Load the page of each visit of this block's items into the next free slot, by TMA."""
    BYTES: gl.constexpr = SHAPE.slot_pieces * cache_desc.block_type.nbytes
    HAS_VALUES: gl.constexpr = SHAPE.first_value_piece > 0
    step = 0
    for index in range(gl.program_id(0), count_items(job), gl.num_programs(0)):
        item = load_item(job, index)
        page = gl.load(job.plan + item.visits_start)
        for entry in range(item.visits_start, item.visits_stop, VISIT_WORDS):
            key_row = (page * 2 * job.kv_heads + item.kv_head) * BLOCK if HAS_VALUES else page * BLOCK
            page = gl.load(job.plan + entry + VISIT_WORDS, entry + VISIT_WORDS < item.visits_stop)  # for the next step
            slot, landed = ring.reserve(buffers.ring, step, BYTES)
            first_piece = slot * SHAPE.slot_pieces
            for piece in gl.static_range(gl.constexpr(SHAPE.key_pieces)):
                ring.load(cache_desc, [key_row, piece * PIECE], landed, buffers.slots.index(first_piece + piece))
            if HAS_VALUES:
                value_row = key_row + job.kv_heads * BLOCK
                for piece in gl.static_range(gl.constexpr(SHAPE.value_pieces)):
                    values = buffers.slots.index(first_piece + SHAPE.first_value_piece + piece)
                    ring.load(cache_desc, [value_row, piece * PIECE], landed, values)
            step += 1


@gluon.jit
def _meet(buffers, PHASE: gl.constexpr, SHAPE: gl.constexpr):
    """Wait until all warps of all consumers have come here. The calls take the phases 0 and 1 in turn."""
    tl.debug_barrier()
    if SHAPE.consumers == 2:
        mbarrier.arrive(buffers.meeting)
        mbarrier.wait(buffers.meeting, PHASE)


@gluon.jit
def _load_queries(job, item, buffers, CONSUMER: gl.constexpr, SHAPE: gl.constexpr):
    """Copy the item's queries to their buffer, with zeros for the rows that do not exist. The consumers take turns."""
    VECTORS: gl.constexpr = ring.vectors(PIECE)
    PIECES: gl.constexpr = SHAPE.key_pieces
    CONSUMERS: gl.constexpr = SHAPE.consumers
    rows = load_rows(job, item, gl.arange(0, ROWS, gl.SliceLayout(1, VECTORS))[:, None], SHAPE.group)
    columns = gl.arange(0, PIECE, gl.SliceLayout(0, VECTORS))[None, :]
    pointers = job.queries + rows.indices.to(gl.int64) * (PIECES * PIECE) + columns
    loaded = ()
    for piece in gl.static_range(CONSUMER, PIECES, CONSUMERS):
        loaded = loaded + (gl.load(pointers + piece * PIECE, rows.exist, other=0.0),)
    _meet(buffers, 0, SHAPE)  # A slower warp may still be scoring with the queries that these overwrite.
    for piece in gl.static_range(CONSUMER, PIECES, CONSUMERS):
        buffers.queries.index(piece).store(loaded[piece // CONSUMERS])
    fence_async_shared()  # The tensor cores read by another path than these stores take.
    _meet(buffers, 1, SHAPE)  # No warp may score before all have stored their part.


@gluon.jit
def _score(buffers, first_piece, LAYOUT: gl.constexpr, SHAPE: gl.constexpr):
    """Return q.k [rows keys] for the slot that starts at `first_piece`, as one chain through all pieces."""
    dots = gl.full([ROWS, BLOCK], 0.0, gl.float32, LAYOUT)
    for piece in gl.static_range(gl.constexpr(SHAPE.key_pieces)):
        keys = buffers.slots.index(first_piece + piece).permute((1, 0))
        dots = warpgroup_mma(buffers.queries.index(piece), keys, dots, use_acc=piece > 0, is_async=True)
    return warpgroup_mma_wait(0, deps=(dots,))


@gluon.jit
def _add_weighted(sums, rescale, weights, values, visit):
    """Return `sums` rescaled and with weights @ values added, in those rows that have the visit's page."""
    LAYOUT: gl.constexpr = sums.type.layout
    factor = gl.convert_layout(weights, gl.DotOperandLayout(0, LAYOUT, 2), assert_trivial=True)
    pending = warpgroup_mma(factor, values, sums * gl.convert_layout(rescale, LAYOUT), is_async=True)
    added, _factor = warpgroup_mma_wait(0, deps=(pending, factor))  # or the factor's registers could be reused
    return gl.where(takes_part(visit, gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]), added, sums)


@gluon.jit
def _consume(job, buffers, CONSUMER: gl.constexpr, SHAPE: gl.constexpr, POWER: gl.constexpr):
    """Run the online softmax of this block's items, and store this consumer's pieces of their states."""
    DTYPE: gl.constexpr = buffers.slots.dtype
    LAYOUT: gl.constexpr = product_layout(BLOCK, DTYPE)  # of the scores, and of each piece's weighted values
    SUMS_LAYOUT: gl.constexpr = product_layout(buffers.ones.shape[0], DTYPE)
    PIECES: gl.constexpr = SHAPE.value_pieces // SHAPE.consumers
    ADDS_WEIGHTS: gl.constexpr = SHAPE.consumers == CONSUMER + 1  # only the last consumer needs their sum
    row_offsets = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    columns = gl.arange(0, BLOCK, gl.SliceLayout(0, LAYOUT))[None, :]
    step = 0
    for index in range(gl.program_id(0), count_items(job), gl.num_programs(0)):
        item = load_item(job, index)
        word = gl.load(job.plan + item.visits_start + 1)
        rows = load_rows(job, item, row_offsets, SHAPE.group)
        _load_queries(job, item, buffers, CONSUMER, SHAPE)
        top = gl.full([ROWS, 1], least_top(job.window), gl.float32, LAYOUT)
        sums = gl.full([ROWS, buffers.ones.shape[0]], 0.0, gl.float32, SUMS_LAYOUT)  # All its columns stay equal.
        accs = ()
        for _ in gl.static_range(PIECES):
            accs = accs + (gl.full([ROWS, PIECE], 0.0, gl.float32, LAYOUT),)

        for entry in range(item.visits_start, item.visits_stop, VISIT_WORDS):
            visit = unpack_visit(item, word, SHAPE.group)
            word = gl.load(job.plan + entry + VISIT_WORDS + 1, entry + VISIT_WORDS < item.visits_stop)  # the next one
            slot = ring.take(buffers.ring, step)
            first_piece = slot * SHAPE.slot_pieces
            first_values = first_piece + SHAPE.first_value_piece + CONSUMER * PIECES
            for piece in gl.static_range(PIECES):
                pages.clear_stale(buffers.slots.index(first_values + piece), visit.keys)

            dots = _score(buffers, first_piece, LAYOUT, SHAPE)
            dots = gl.where(visible(columns, rows.positions - visit.first_key, job.window), dots, -float("inf"))
            new_top, weights, rescale = weigh(top, dots, job.scale, DTYPE, POWER)
            top = gl.where(takes_part(visit, row_offsets), new_top, top)

            # One piece at a time, because the registers have no room for all pieces' old and new sums.
            new_accs = ()
            for piece in gl.static_range(PIECES):
                values = buffers.slots.index(first_values + piece)
                new_accs = new_accs + (_add_weighted(accs[piece], rescale, weights, values, visit),)
            accs = new_accs
            ring.release(buffers.ring, slot)
            if ADDS_WEIGHTS:
                sums = _add_weighted(sums, rescale, weights, buffers.ones.permute((1, 0)), visit)
            step += 1

        state, has_state = state_pointers(job, item, rows, SHAPE.padded_size)
        for piece in gl.static_range(PIECES):
            gl.store(state + (CONSUMER * PIECES + piece) * PIECE + columns, accs[piece], has_state)
        if ADDS_WEIGHTS:
            total = gl.convert_layout(gl.max(sums, axis=1, keep_dims=True), LAYOUT)
            gl.store(state + SHAPE.padded_size + columns, gl.where(columns == 0, top, total), has_state & (columns < 2))


@gluon.jit(do_not_specialize=UNSPECIALISED)
def _specialised_planned_decode(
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
    cache_desc,
    SHAPE: gl.constexpr,
    POWER: gl.constexpr,
):
    """Store the softmax state of each row of this block's items, in fp32.

    A row takes its blocks of keys in ascending order. Each rescales the sums, and continues their chains with its
    weights, which are rounded to the dtype.
    """
    buffers = Buffers(
        ring=ring.barriers(SHAPE.stages, SHAPE.consumers),
        slots=ring.buffers(cache_desc, SHAPE.stages * SHAPE.slot_pieces),
        queries=ring.buffers(cache_desc, SHAPE.key_pieces),
        ones=gl.allocate_shared_memory(cache_desc.dtype, [8, BLOCK], cache_desc.layout),
        meeting=gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout()),
    )
    mbarrier.init(buffers.meeting, count=2)
    ONES_LAYOUT: gl.constexpr = gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0])
    ring.publish(buffers.ones, gl.full([8, BLOCK], 1.0, cache_desc.dtype, ONES_LAYOUT))
    chaining.follow_and_lead()
    job = Job(queries, extents, plan, states, heads, kv_heads, skipped, segments, scale, window)
    if SHAPE.consumers == 1:
        gl.warp_specialize(
            [(_consume, (job, buffers, 0, SHAPE, POWER)), (_produce, (job, cache_desc, buffers, SHAPE))],
            worker_num_warps=[1],
            worker_num_regs=[PRODUCER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (job, buffers, 0, SHAPE, POWER)),
                (_consume, (job, buffers, 1, SHAPE, POWER)),
                (_produce, (job, cache_desc, buffers, SHAPE)),
            ],
            worker_num_warps=[4, 1],
            worker_num_regs=[_SECOND_CONSUMERS_REGISTERS, PRODUCER_REGISTERS],
        )


def run(job: Job, cache: torch.Tensor, group: int, power: str, latent_rank: int | None = None) -> None:
    """Fill the job's `states` from the cache [pages 2 kv_heads 64 d], or with a `latent_rank` [pages 64 rank+r].

    `group` query heads share a KV head.
    """
    width = cache.shape[-1]
    key_pieces = width // PIECE.value
    value_pieces = (latent_rank or width) // PIECE.value
    slot_pieces = key_pieces if latent_rank else key_pieces + value_pieces
    consumers = 1 if value_pieces <= _PIECES_OF_ONE_CONSUMER else 2
    # Two blocks share an SM where they can, so that one loads while the other starts or ends an item.
    blocks_per_sm = 2 if consumers == 1 else 1
    pieces_in_a_block = _PIECES_IN_AN_SM if blocks_per_sm == 1 else _PIECES_IN_AN_SM // 2 - 1
    shape = Shape(
        group=group,
        key_pieces=key_pieces,
        first_value_piece=0 if latent_rank else key_pieces,
        value_pieces=value_pieces,
        slot_pieces=slot_pieces,
        padded_size=job.states.shape[3] - 16,
        consumers=consumers,
        stages=min((pieces_in_a_block - key_pieces) // slot_pieces, MOST_STAGES),
    )
    launcher.run(
        _specialised_planned_decode,
        (blocks_per_sm * tiles.free_sms(),),
        *job,
        ring.descriptor(cache.view(-1, width), BLOCK.value, PIECE.value),
        shape,
        power,
        **ring.options(consumers, _REGISTERS[consumers]),
        **chaining.early(),
    )
