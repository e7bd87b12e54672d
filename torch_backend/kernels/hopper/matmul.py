# mypy: disable-error-code="no-untyped-def"
"""The matmul for large tiles and for FP8: each block loops over tiles, and its loads never pause between them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from samesum.core.numerics import fp8
from samesum.core.numerics.formats import ceil_div, next_power_of_two
from samesum.core.serving.settings import MAX_SYMMETRIC_RANKS
from samesum.torch_backend.kernels import chaining, launcher, products
from samesum.torch_backend.kernels.hopper import ring
from samesum.torch_backend.kernels.hopper.leaves import Where, subtree
from samesum.torch_backend.kernels.hopper.ring import PRODUCER_REGISTERS, ROWS, Stages
from samesum.torch_backend.kernels.nodes import from_node
from samesum.torch_backend.kernels.products import tile_position
from samesum.torch_backend.kernels.tiles import SMS, specialised_tile

REGISTERS = gl.constexpr(232)
NODE_REGISTERS = 192  # for the accumulators and the open nodes together
SPILLED_PIECES = gl.constexpr(4)  # by each consumer


class Arrivals(NamedTuple):
    """For rows that are still on their way: the producer calls `wait(arguments, first row, last row, lanes)`."""

    wait: Any
    arguments: tuple[Any, ...]


class Job(NamedTuple):
    """What both consumers get."""

    stages: Any
    extras: Any
    outs: Any
    spill: Any
    own: Any
    tiles: Any
    m: Any
    n: Any
    blocks: Any
    first_row: Any
    steps: Any


@gluon.jit
def _produce(x, w, stages, tiles, m, n, first_row, steps, arrivals, WAIT: gl.constexpr, TILE: gl.constexpr):
    barriers, xs, ws = stages
    CONSUMERS: gl.constexpr = xs.shape[0] // barriers.full.shape[0]
    BYTES: gl.constexpr = CONSUMERS * x.block_type.nbytes + w.block_type.nbytes
    step = 0
    for index in range(gl.program_id(0), tiles, gl.num_programs(0)):
        row, column = tile_position(index, m, n, first_row, TILE)
        if WAIT is not None:
            lanes = gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0]))
            WAIT(arrivals, row, gl.minimum(row + TILE.rows, m) - 1, lanes)
        for k in range(0, steps * TILE.depth, TILE.depth):
            slot, landed = ring.reserve(barriers, step, BYTES)
            for i in gl.static_range(CONSUMERS):
                buffer = xs.index(slot * CONSUMERS + i)
                if x.block_shape[0] < ROWS:
                    buffer = buffer.slice(0, x.block_shape[0])
                ring.load(x, [row + i * ROWS, k], landed, buffer)
            ring.load(w, [column, k], landed, ws.index(slot))
            step += 1


@gluon.jit
def _consume(job, kept, CONSUMER: gl.constexpr, LEAVES: gl.constexpr, SHARED: gl.constexpr, TILE: gl.constexpr):
    spill = job.spill
    if spill is not None:
        spill += (2 * gl.program_id(0) + CONSUMER) * SPILLED_PIECES * ROWS * kept.shape[2] // 2
    first = 0
    if CONSUMER == 1:
        ring.pass_turn(CONSUMER, TILE.rows // ROWS)
    for index in range(gl.program_id(0), job.tiles, gl.num_programs(0)):
        row, column = tile_position(index, job.m, job.n, job.first_row, TILE)
        row += CONSUMER * ROWS
        where = Where(job.extras, row, column, job.m, job.n, job.blocks)
        node = subtree(job.stages, first, job.steps, where, kept, spill, 0, LEAVES, SHARED, CONSUMER)
        for piece in gl.static_range(len(node)):
            buffer, place = kept.index(piece % kept.shape[0]), (row % job.own, column + piece * kept.shape[2])
            if piece % kept.shape[0] == 0:
                tma.store_wait(0)
                tl.debug_barrier()
            ring.publish(buffer, from_node(node[piece], kept.dtype))
            for owner in gl.static_range(len(job.outs)):
                if row // job.own == owner:
                    ring.store(job.outs[owner], place, buffer)
        first += LEAVES * job.steps
    if CONSUMER == 0:
        ring.await_turn(CONSUMER, TILE.rows // ROWS)  # the last that was passed
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["own", "tiles", "m", "blocks", "first_row", "steps"])
def _specialised_matmul(
    x, w, out0, out1, out2, out3, out4, out5, out6, out7, weight, extras, spill, own, tiles, m, n, blocks, first_row,
    steps, arrivals, WAIT: gl.constexpr, OWNERS: gl.constexpr, LEAVES: gl.constexpr, SHARED: gl.constexpr,
    STAGES: gl.constexpr, TILE: gl.constexpr,
):  # fmt: skip
    outs = (out0, out1, out2, out3, out4, out5, out6, out7)[:OWNERS]  # Triton 3.6 takes no tuple of descriptors
    CONSUMERS: gl.constexpr = TILE.rows // ROWS
    KEPT: gl.constexpr = TILE.columns // outs[0].block_shape[1] if SHARED < LEAVES else 1
    ws = ring.buffers(w, STAGES, TILE.columns)
    stages = Stages(ring.barriers(STAGES, CONSUMERS), ring.buffers(x, STAGES * CONSUMERS), ws)
    if weight is not None:
        products.prefetch_weight(weight, n, gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0])), m, TILE)
    if WAIT is None:
        chaining.follow_and_lead()
    job = Job(stages, extras, outs, spill, own, tiles, m, n, blocks, first_row, steps)
    if CONSUMERS == 1:
        gl.warp_specialize(
            [
                (_consume, (job, ring.buffers(outs[0], KEPT), 0, LEAVES, SHARED, TILE)),
                (_produce, (x, w, stages, tiles, m, n, first_row, LEAVES * steps, arrivals, WAIT, TILE)),
            ],
            [1],
            [PRODUCER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (job, ring.buffers(outs[0], KEPT), 0, LEAVES, SHARED, TILE)),
                (_consume, (job, ring.buffers(outs[0], KEPT), 1, LEAVES, SHARED, TILE)),
                (_produce, (x, w, stages, tiles, m, n, first_row, LEAVES * steps, arrivals, WAIT, TILE)),
            ],
            [4, 1],
            [REGISTERS, PRODUCER_REGISTERS],
        )
    if WAIT is not None:  # noqa: SIM102 (decided at compile time)
        if gl.program_id(0) == gl.num_programs(0) - 1:
            chaining.follow()  # the kernel after this one must also come after the senders


def multiply(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    borders: Sequence[int],
    scales: torch.Tensor | None,
    outs: Sequence[torch.Tensor],
    *,
    first_row: int = 0,
    arrivals: Arrivals | None = None,
) -> bool:
    """Each of `outs` gets as many rows, in turn. Returns False, and does nothing, where the Triton kernel must run."""
    m, n, leaves = len(x), len(weight), len(borders) - 1
    tile = specialised_tile(m, n, leaves, weight.itemsize) if m and weight.numel() and bias is None else None
    whole_tiles = len(outs) == 1 or not len(outs[0]) % ROWS.value
    if not (tile and whole_tiles and outs[0].itemsize == 2 and chaining.architecture() == 90):
        return False
    if arrivals:
        tile = tile._replace(band=tile.band // 2)  # the first tiles then wait for fewer rows
    (left, right, extras), fitted, steps = products.operands(x, weight, None, borders, scales, tile)
    by_tma = extras.x_stride is None and all(map(products.suits_tma, outs))
    if not (by_tma and fitted.even and fitted.depth == tile.depth and extras.by_row is None):
        return False
    piece, tiles = min(tile.columns, fp8.BLOCK), tile.grid(m, n)
    accumulators = (tile.columns + piece * (scales is not None)) // 2
    shared, blocks = min(1 << (NODE_REGISTERS - accumulators) // (tile.columns // 4), leaves), min(tiles, SMS)
    spill_shape = (blocks, SPILLED_PIECES.value, ROWS.value, piece)
    spill = x.new_empty(spill_shape, dtype=torch.int32) if 2 * shared < leaves else None
    # TMA is slow to fill in rows past the end. Left stale, they reach only rows of the result that are not stored.
    # A buffer starts with its first rows only if they are no longer than the swizzle.
    loaded_rows = min(max(next_power_of_two(m), 8), ROWS.value) if tile.depth * x.itemsize == 128 else ROWS.value
    launcher.run(
        _specialised_matmul, (blocks,),
        ring.descriptor(left.base, loaded_rows, tile.depth),
        ring.descriptor(right.base, tile.columns, tile.depth),
        *(ring.descriptor(out, ROWS.value, piece) for out in outs), *[None] * (MAX_SYMMETRIC_RANKS - len(outs)),
        products.prefetched(right.base, tile), extras, spill, len(outs[0]), tiles, m, n,
        ceil_div(weight.shape[1], fp8.BLOCK), first_row, steps, arrivals and arrivals.arguments,
        arrivals and arrivals.wait, len(outs), leaves, shared, tile.stages, fitted.shape,
        **ring.options(tile.rows // ROWS.value, REGISTERS.value), **chaining.early(),
    )  # fmt: skip
    return True
