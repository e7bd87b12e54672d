# mypy: disable-error-code="no-untyped-def, assignment, var-annotated"
"""Latent attention in 16 bits, for prefill and decode. One or two consumers share each page, as keys and as values."""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from samesum.torch_backend.kernels import chaining, device, launcher
from samesum.torch_backend.kernels.hopper import pages, ring
from samesum.torch_backend.kernels.hopper.ring import PRODUCER_REGISTERS, Stages, product_layout
from samesum.torch_backend.kernels.latent.tiles import PIECE, Job, own_item, rows_of, store_segment
from samesum.torch_backend.kernels.online_softmax import BLOCK, SEGMENT, Softmax, weigh

ROWS = 64  # of two consumers. Fewer take one
END = 64  # the turned columns that it is built for
_PIECE, _END = gl.constexpr(PIECE), gl.constexpr(END)
_STAGES = gl.constexpr(2)  # which fill the shared memory, with the queries
_REGISTERS = gl.constexpr(232)


@gluon.jit
def _produce(item, of_latents, of_ends, stages, PIECES: gl.constexpr):
    BYTES: gl.constexpr = PIECES * of_latents.block_type.nbytes + of_ends.block_type.nbytes
    for key in range(item.begin, item.end, BLOCK):
        first = gl.load(item.pages + key // BLOCK) * BLOCK
        slot, landed = ring.reserve(stages.ring, (key - item.begin) // BLOCK, BYTES)
        for piece in gl.static_range(PIECES):
            ring.load(of_latents, [first, piece * _PIECE], landed, stages.left.index(slot * PIECES + piece))
        ring.load(of_ends, [first, PIECES * _PIECE], landed, stages.right.index(slot))


@gluon.jit
def _fetch(job, item, buffer, first_row, first_column, WIDTH: gl.constexpr):
    VECTORS: gl.constexpr = ring.vectors(buffer.shape[1])
    rows = rows_of(job, item, first_row + gl.arange(0, buffer.shape[0], gl.SliceLayout(1, VECTORS))[:, None])
    columns = first_column + gl.arange(0, buffer.shape[1], gl.SliceLayout(0, VECTORS))[None, :]
    return gl.load(job.queries + rows.places * WIDTH + columns, rows.real, other=0.0)


@gluon.jit
def _segment(job, item, stages, qs, q_end, p, positions, start, POWER: gl.constexpr):
    PIECES: gl.constexpr = qs.shape[0]
    ROWS: gl.constexpr = qs.shape[1]
    LAYOUT: gl.constexpr = positions.type.layout
    ones = gl.full([BLOCK, BLOCK], 1.0, p.dtype, gl.DotOperandLayout(0, LAYOUT, 2))
    keys = gl.arange(0, BLOCK, gl.SliceLayout(1, LAYOUT))[:, None]
    top, sums = gl.full([1, ROWS], -float("inf"), gl.float32, LAYOUT), gl.full([BLOCK, ROWS], 0.0, gl.float32, LAYOUT)
    accs = ()
    for _ in gl.static_range(PIECES):
        accs = accs + (gl.full([_PIECE, ROWS], 0.0, gl.float32, LAYOUT),)
    for key in range(start, gl.minimum(start + SEGMENT, item.end), BLOCK):
        slot, scores = ring.take(stages.ring, (key - item.begin) // BLOCK), gl.zeros_like(sums)
        for piece in gl.static_range(PIECES):
            pages.clear_stale(stages.left.index(slot * PIECES + piece), item.length - key)
        for piece in gl.static_range(PIECES):
            latents = stages.left.index(slot * PIECES + piece)
            scores = warpgroup_mma(latents, qs.index(piece).permute((1, 0)), scores, use_acc=piece > 0, is_async=True)
        scores = warpgroup_mma(stages.right.index(slot), q_end.permute((1, 0)), scores, is_async=True)
        scores = gl.where(key + keys <= positions, warpgroup_mma_wait(0, deps=(scores,)), -float("inf"))
        top, weights, carry = weigh(top, scores, job.scale, p.dtype, POWER, 0)
        carried, sums = [acc * carry for acc in accs], sums * carry
        ring.publish(p, weights.permute(1, 0))
        pending = (warpgroup_mma(ones, p.permute((1, 0)), sums, is_async=True),)
        for piece in gl.static_range(PIECES):
            latents = stages.left.index(slot * PIECES + piece).permute((1, 0))
            pending = pending + (warpgroup_mma(latents, p.permute((1, 0)), carried[piece], is_async=True),)
        added = warpgroup_mma_wait(0, deps=pending)
        sums, accs = added[0], added[1:]
        ring.release(stages.ring, slot)
    return Softmax(top, gl.max(sums, axis=0, keep_dims=True), accs)


@gluon.jit
def _consume(job, item, stages, buffers, FIRST_ROW: gl.constexpr, POWER: gl.constexpr):
    qs, q_end, p = buffers
    RANK: gl.constexpr = qs.shape[0] * _PIECE
    ROWS: gl.constexpr = qs.shape[1]
    LAYOUT: gl.constexpr = product_layout(ROWS, p.dtype)
    fetched = ()
    for piece in gl.static_range(gl.constexpr(qs.shape[0])):
        fetched = fetched + (_fetch(job, item, qs.index(piece), FIRST_ROW, piece * _PIECE, RANK + _END),)
    end = _fetch(job, item, q_end, FIRST_ROW, RANK, RANK + _END)
    for piece in gl.static_range(gl.constexpr(qs.shape[0])):
        qs.index(piece).store(fetched[piece])
    ring.publish(q_end, end)
    offsets = FIRST_ROW + gl.arange(0, ROWS, gl.SliceLayout(0, LAYOUT))[None, :]
    done = (gl.full([1, ROWS], -float("inf"), gl.float32, LAYOUT), gl.full([1, ROWS], 0.0, gl.float32, LAYOUT))
    for start in range(item.begin, item.end, SEGMENT):
        rows, columns = rows_of(job, item, offsets), gl.arange(0, _PIECE, gl.SliceLayout(1, LAYOUT))[:, None]
        own = _segment(job, item, stages, qs, q_end, p, rows.positions, start, POWER)
        done = store_segment(job, item, rows, start, done, own, columns, RANK, POWER)


@gluon.jit
def _own_buffers(like, PIECES: gl.constexpr, ROWS: gl.constexpr):
    """For a consumer's queries, their turned ends, and its weights."""
    qs = gl.allocate_shared_memory(like.dtype, [PIECES, ROWS, _PIECE], like.layout)
    q_end = gl.allocate_shared_memory(like.dtype, [ROWS, _END], like.layout)
    return qs, q_end, gl.allocate_shared_memory(like.dtype, [ROWS, BLOCK], like.layout)


@gluon.jit(do_not_specialize=["page_stride", "heads", "first_sequence", "tiles", "segments"])
def _specialised_latent(
    queries, extents, table, page_stride, heads, first_sequence, tiles, segments, scale, parts, out, folded,
    of_latents, of_ends, PIECES: gl.constexpr, ROWS: gl.constexpr, CONSUMERS: gl.constexpr, POWER: gl.constexpr,
):  # fmt: skip
    barriers = ring.barriers(_STAGES, CONSUMERS)
    stages = Stages(barriers, ring.buffers(of_latents, _STAGES * PIECES), ring.buffers(of_ends, _STAGES))
    chaining.follow_and_lead()
    job = Job(queries, extents, table, page_stride, heads, first_sequence, tiles, segments, scale, parts, out, folded)
    item = own_item(job, CONSUMERS * ROWS)
    if item.begin < item.end:
        if CONSUMERS == 1:
            gl.warp_specialize(
                [
                    (_consume, (job, item, stages, _own_buffers(of_ends, PIECES, ROWS), 0, POWER)),
                    (_produce, (item, of_latents, of_ends, stages, PIECES)),
                ],
                [1],
                [PRODUCER_REGISTERS],
            )
        else:
            gl.warp_specialize(
                [
                    (_consume, (job, item, stages, _own_buffers(of_ends, PIECES, ROWS), 0, POWER)),
                    (_consume, (job, item, stages, _own_buffers(of_ends, PIECES, ROWS), ROWS, POWER)),
                    (_produce, (item, of_latents, of_ends, stages, PIECES)),
                ],
                [4, 1],
                [_REGISTERS, PRODUCER_REGISTERS],
            )


def takes(cache: torch.Tensor, rank: int) -> bool:
    shaped = cache.itemsize == 2 and not rank % PIECE and cache.shape[2] == rank + END
    return shaped and device.is_hopper() and not cache.data_ptr() % 16


def run(job: Job, cache: torch.Tensor, programs: int, rows: int, rank: int, power: str) -> None:
    flat, consumers = cache.view(-1, cache.shape[2]), 2 if rows == ROWS else 1
    launcher.run(
        _specialised_latent, (programs,), *job, *(ring.descriptor(flat, BLOCK.value, n) for n in (PIECE, END)),
        rank // PIECE, rows // consumers, consumers, power, **ring.options(consumers, _REGISTERS.value),
        **chaining.early(),
    )  # fmt: skip
