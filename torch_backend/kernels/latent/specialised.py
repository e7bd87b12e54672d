# mypy: disable-error-code="no-untyped-def, assignment, var-annotated"
"""Warp-specialised latent attention for Hopper, in 16 bits, with the bits of the kernel in `latent.attention`.

It serves prefill and decode. A producer warp loads each page into a `ring` of buffers: the latent's pieces into
`stages.left`, and the rotary dimensions into `stages.right`. One or two consumers use the page as keys and as values.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from samesum.torch_backend.kernels import chaining, device, launcher
from samesum.torch_backend.kernels.hopper import pages, ring
from samesum.torch_backend.kernels.hopper.ring import PRODUCER_REGISTERS, Stages, product_layout
from samesum.torch_backend.kernels.latent.tiles import PIECE, Job, program_work, rows_of, store_segment
from samesum.torch_backend.kernels.online_softmax import BLOCK, SEGMENT, Softmax, weigh

ROWS = 64  # in a tile that two consumers share; a smaller tile has one consumer
ROTARY = 64  # the rotary dimensions that the kernel is built for
_PIECE = gl.constexpr(PIECE)
_ROTARY = gl.constexpr(ROTARY)
_STAGES = gl.constexpr(2)  # together with the queries, these fill the shared memory
_CONSUMER_REGISTERS = gl.constexpr(232)


@gluon.jit
def _produce(work, latent_descriptor, rotary_descriptor, stages, PIECES: gl.constexpr):
    """Load each of the program's pages into the next free slot of the ring, by TMA."""
    BYTES: gl.constexpr = PIECES * latent_descriptor.block_type.nbytes + rotary_descriptor.block_type.nbytes
    for block_start in range(work.keys_begin, work.keys_end, BLOCK):
        cache_row = gl.load(work.pages + block_start // BLOCK) * BLOCK
        slot, landed = ring.reserve(stages.ring, (block_start - work.keys_begin) // BLOCK, BYTES)
        for piece in gl.static_range(PIECES):
            ring.load(latent_descriptor, [cache_row, piece * _PIECE], landed, stages.left.index(slot * PIECES + piece))
        ring.load(rotary_descriptor, [cache_row, PIECES * _PIECE], landed, stages.right.index(slot))


@gluon.jit
def _load_queries(job, work, buffer, first_row, first_column, WIDTH: gl.constexpr):
    """Load into registers as much of the tile's queries as `buffer` holds. A whole query has `WIDTH` columns."""
    VECTORS: gl.constexpr = ring.vectors(buffer.shape[1])
    rows = rows_of(job, work, first_row + gl.arange(0, buffer.shape[0], gl.SliceLayout(1, VECTORS))[:, None])
    columns = first_column + gl.arange(0, buffer.shape[1], gl.SliceLayout(0, VECTORS))[None, :]
    return gl.load(job.queries + rows.indices * WIDTH + columns, rows.mask, other=0.0)


@gluon.jit
def _segment(job, work, stages, q_pieces, q_rotary, weight_buffer, positions, start, POWER: gl.constexpr):
    """Return the `Softmax` state over the segment that begins at key `start`. Its `acc` has a tile for each piece.

    Blocks go in ascending order. Each rescales the fp32 sums, and continues their chains with its rounded weights.
    """
    PIECES: gl.constexpr = q_pieces.shape[0]
    ROWS: gl.constexpr = q_pieces.shape[1]
    LAYOUT: gl.constexpr = positions.type.layout
    ones = gl.full([BLOCK, BLOCK], 1.0, weight_buffer.dtype, gl.DotOperandLayout(0, LAYOUT, 2))
    key_offsets = gl.arange(0, BLOCK, gl.SliceLayout(1, LAYOUT))[:, None]
    top = gl.full([1, ROWS], -float("inf"), gl.float32, LAYOUT)
    totals = gl.full([BLOCK, ROWS], 0.0, gl.float32, LAYOUT)  # 64 equal rows, because a wgmma needs that many
    accs = ()
    for _ in gl.static_range(PIECES):
        accs = accs + (gl.full([_PIECE, ROWS], 0.0, gl.float32, LAYOUT),)

    for block_start in range(start, gl.minimum(start + SEGMENT, work.keys_end), BLOCK):
        # Score the page's keys, in one chain through the latent's pieces and then the rotary dimensions.
        slot = ring.take(stages.ring, (block_start - work.keys_begin) // BLOCK)
        dots = gl.zeros_like(totals)
        for piece in gl.static_range(PIECES):
            pages.clear_stale(stages.left.index(slot * PIECES + piece), work.length - block_start)
        for piece in gl.static_range(PIECES):
            latents = stages.left.index(slot * PIECES + piece)
            dots = warpgroup_mma(latents, q_pieces.index(piece).permute((1, 0)), dots, use_acc=piece > 0, is_async=True)
        dots = warpgroup_mma(stages.right.index(slot), q_rotary.permute((1, 0)), dots, is_async=True)
        is_visible = block_start + key_offsets <= positions
        dots = warpgroup_mma_wait(0, deps=(dots,))
        dots = gl.where(is_visible, dots, -float("inf"))

        # Rescale the sums, and put the weights into shared memory, where a wgmma's right factor must be.
        top, weights, rescale = weigh(top, dots, job.scale, weight_buffer.dtype, POWER, KEY_AXIS=0)
        rescaled = [acc * rescale for acc in accs]
        totals = totals * rescale
        ring.publish(weight_buffer, weights.permute(1, 0))

        # Add the weights to `totals`, and the weighted latents to `accs`.
        pending = (warpgroup_mma(ones, weight_buffer.permute((1, 0)), totals, is_async=True),)
        for piece in gl.static_range(PIECES):
            latents = stages.left.index(slot * PIECES + piece).permute((1, 0))
            pending = pending + (warpgroup_mma(latents, weight_buffer.permute((1, 0)), rescaled[piece], is_async=True),)
        finished = warpgroup_mma_wait(0, deps=pending)
        totals = finished[0]
        accs = finished[1:]
        ring.release(stages.ring, slot)
    return Softmax(top, gl.max(totals, axis=0, keep_dims=True), accs)


@gluon.jit
def _consume(job, work, stages, buffers, FIRST_ROW: gl.constexpr, POWER: gl.constexpr):
    """Attend with the tile's rows from `FIRST_ROW` on, and pass the segments to `store_segment` from left to right."""
    q_pieces, q_rotary, weight_buffer = buffers
    PIECES: gl.constexpr = q_pieces.shape[0]
    ROWS: gl.constexpr = q_pieces.shape[1]
    RANK: gl.constexpr = PIECES * _PIECE
    WIDTH: gl.constexpr = RANK + _ROTARY
    LAYOUT: gl.constexpr = product_layout(ROWS, weight_buffer.dtype)

    # Copy the queries to shared memory. All loads start before the first store.
    loaded_pieces = ()
    for piece in gl.static_range(PIECES):
        loaded = _load_queries(job, work, q_pieces.index(piece), FIRST_ROW, piece * _PIECE, WIDTH)
        loaded_pieces = loaded_pieces + (loaded,)
    loaded_rotary = _load_queries(job, work, q_rotary, FIRST_ROW, RANK, WIDTH)
    for piece in gl.static_range(PIECES):
        q_pieces.index(piece).store(loaded_pieces[piece])
    ring.publish(q_rotary, loaded_rotary)

    offsets = FIRST_ROW + gl.arange(0, ROWS, gl.SliceLayout(0, LAYOUT))[None, :]
    earlier = (gl.full([1, ROWS], -float("inf"), gl.float32, LAYOUT), gl.full([1, ROWS], 0.0, gl.float32, LAYOUT))
    for start in range(work.keys_begin, work.keys_end, SEGMENT):
        rows = rows_of(job, work, offsets)
        columns = gl.arange(0, _PIECE, gl.SliceLayout(1, LAYOUT))[:, None]
        segment = _segment(job, work, stages, q_pieces, q_rotary, weight_buffer, rows.positions, start, POWER)
        earlier = store_segment(job, work, rows, start, earlier, segment, columns, RANK, POWER)


@gluon.jit
def _consumer_buffers(like, PIECES: gl.constexpr, ROWS: gl.constexpr):
    """Allocate one consumer's shared memory, with the dtype and the layout of the descriptor `like`."""
    q_pieces = gl.allocate_shared_memory(like.dtype, [PIECES, ROWS, _PIECE], like.layout)
    q_rotary = gl.allocate_shared_memory(like.dtype, [ROWS, _ROTARY], like.layout)
    weight_buffer = gl.allocate_shared_memory(like.dtype, [ROWS, BLOCK], like.layout)
    return q_pieces, q_rotary, weight_buffer


@gluon.jit(do_not_specialize=["page_stride", "heads", "first_sequence", "tiles", "segments"])
def _specialised_latent(
    queries,
    extents,
    page_table,
    page_stride,
    heads,
    first_sequence,
    tiles,
    segments,
    scale,
    parts,
    out,
    folded,
    latent_descriptor,
    rotary_descriptor,
    PIECES: gl.constexpr,
    ROWS: gl.constexpr,
    CONSUMERS: gl.constexpr,
    POWER: gl.constexpr,
):
    """Split the block into a producer, and `CONSUMERS` consumers that each attend with `ROWS` rows of the tile."""
    barriers = ring.barriers(_STAGES, CONSUMERS)
    latent_buffers = ring.buffers(latent_descriptor, _STAGES * PIECES)
    rotary_buffers = ring.buffers(rotary_descriptor, _STAGES)
    stages = Stages(barriers, latent_buffers, rotary_buffers)
    chaining.follow_and_lead()
    job = Job(
        queries, extents, page_table, page_stride, heads, first_sequence, tiles, segments, scale, parts, out, folded
    )
    work = program_work(job, CONSUMERS * ROWS)
    if work.keys_begin < work.keys_end:
        # After the functions come the warps and the registers of each but the first.
        if CONSUMERS == 1:
            gl.warp_specialize(
                [
                    (_consume, (job, work, stages, _consumer_buffers(rotary_descriptor, PIECES, ROWS), 0, POWER)),
                    (_produce, (work, latent_descriptor, rotary_descriptor, stages, PIECES)),
                ],
                [1],
                [PRODUCER_REGISTERS],
            )
        else:
            gl.warp_specialize(
                [
                    (_consume, (job, work, stages, _consumer_buffers(rotary_descriptor, PIECES, ROWS), 0, POWER)),
                    (_consume, (job, work, stages, _consumer_buffers(rotary_descriptor, PIECES, ROWS), ROWS, POWER)),
                    (_produce, (work, latent_descriptor, rotary_descriptor, stages, PIECES)),
                ],
                [4, 1],
                [_CONSUMER_REGISTERS, PRODUCER_REGISTERS],
            )


def takes(cache: torch.Tensor, rank: int) -> bool:
    """Return whether this kernel can run on this card and this cache [pages 64 rank+r]."""
    has_shape = cache.itemsize == 2 and not rank % PIECE and cache.shape[2] == rank + ROTARY
    return has_shape and device.is_hopper() and not cache.data_ptr() % 16


def run(job: Job, cache: torch.Tensor, programs: int, rows: int, rank: int, power: str) -> None:
    """Launch `programs` blocks on the cache [pages 64 rank+r], each for a tile of `rows` rows."""
    cache_rows = cache.view(-1, cache.shape[2])
    latent_descriptor = ring.descriptor(cache_rows, BLOCK.value, PIECE)
    rotary_descriptor = ring.descriptor(cache_rows, BLOCK.value, ROTARY)
    pieces = rank // PIECE
    consumers = 2 if rows == ROWS else 1
    consumer_rows = rows // consumers
    launcher.run(
        _specialised_latent,
        (programs,),
        *job,
        latent_descriptor,
        rotary_descriptor,
        pieces,
        consumer_rows,
        consumers,
        power,
        **ring.options(consumers, _CONSUMER_REGISTERS.value),
        **chaining.early(),
    )
