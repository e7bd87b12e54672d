# mypy: disable-error-code="no-untyped-def"
"""The matmul for large tiles and for FP8: each block loops over tiles, and its loads never pause between them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from samesum.core.numerics import fp8
from samesum.core.numerics.formats import ceil_div, next_power_of_two
from samesum.core.settings.settings import MAX_SYMMETRIC_RANKS
from samesum.torch_backend.kernels import chaining, device, imitation, launcher, products
from samesum.torch_backend.kernels.hopper import results, ring
from samesum.torch_backend.kernels.hopper.leaves import Where, first_scales, subtree
from samesum.torch_backend.kernels.hopper.ring import PRODUCER_REGISTERS, ROWS, Stages
from samesum.torch_backend.kernels.nodes import from_node
from samesum.torch_backend.kernels.products import paired, tile_position
from samesum.torch_backend.kernels.rope import Turning
from samesum.torch_backend.kernels.tiles import blocks_beside, free_sms, specialised_tile

REGISTERS = gl.constexpr(232)
REGISTERS_OF_THREE = gl.constexpr(152)
NODE_REGISTERS = 192  # for the accumulators and the open nodes together
SPILLED_PIECES = gl.constexpr(4)  # by each consumer


class Arrivals(NamedTuple):
    """For rows that are still on their way: the producer calls `wait(arguments, first row, last row, lanes)`."""

    wait: Any
    arguments: tuple[Any, ...]
    senders: int  # the SMs that communication has been given, or 0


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
    turning: Any
    heads: Any  # None without RoPE
    kv_heads: Any
    link: Any  # an imitated one to the other owners, or None


@gluon.jit
def load_step(x, w, stages, step, row, column, k, apart):
    """With `apart`, `w` loads half of a tile's columns at a time."""
    barriers, xs, ws = stages
    CONSUMERS: gl.constexpr = xs.shape[0] // barriers.full.shape[0]
    COLUMNS: gl.constexpr = w.block_shape[0]
    BYTES: gl.constexpr = CONSUMERS * x.block_type.nbytes + ws.shape[1] // COLUMNS * w.block_type.nbytes
    slot, landed = ring.reserve(barriers, step, BYTES)
    for i in gl.static_range(CONSUMERS):
        buffer = xs.index(slot * CONSUMERS + i)
        if x.block_shape[0] < ROWS:
            buffer = buffer.slice(0, x.block_shape[0])
        ring.load(x, [row + i * ROWS, k], landed, buffer)
    if apart is None:
        ring.load(w, [column, k], landed, ws.index(slot))
    else:
        ring.load(w, [column, k], landed, ws.index(slot).slice(0, COLUMNS))
        ring.load(w, [column + apart, k], landed, ws.index(slot).slice(COLUMNS, COLUMNS))


@gluon.jit
def _in_parts(k, leaf_width, LEAVES: gl.constexpr, PARTS: gl.constexpr):
    """Where column k of the chains is stored. A leaf has so many columns of each part, and the parts lie in turn."""
    leaf, offset = k // leaf_width, k % leaf_width
    stored, before = offset + leaf * PARTS[0], PARTS[0]
    for part in gl.static_range(1, len(PARTS)):
        stored = gl.where(offset >= before, offset + (LEAVES - 1) * before + leaf * PARTS[part], stored)
        before += PARTS[part]
    return stored


@gluon.jit
def _produce(x, w, job, arrivals, WAIT: gl.constexpr, LEAVES: gl.constexpr, TILE: gl.constexpr, PARTS: gl.constexpr):
    step = 0
    for index in range(gl.program_id(0), job.tiles, gl.num_programs(0)):
        row, column = tile_position(index, job.m, job.n, job.first_row, TILE)
        column = paired(column, job.extras.apart)
        if WAIT is not None:
            lanes = gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0]))
            WAIT(arrivals, row, gl.minimum(row + TILE.rows, job.m) - 1, lanes)
        for k in range(0, LEAVES * job.steps * TILE.depth, TILE.depth):
            stored = k if PARTS is None else _in_parts(k, job.steps * TILE.depth, LEAVES, PARTS)
            load_step(x, w, job.stages, step, row, column, stored, job.extras.apart)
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
        where = Where(job.extras, row, paired(column, job.extras.apart), job.m, job.n, job.blocks)
        scales = first_scales(job.stages, first, where)
        node, scales = subtree(job.stages, first, job.steps, where, scales, kept, spill, 0, LEAVES, SHARED, CONSUMER)
        if job.link is not None:  # noqa: SIM102 (decided at compile time)
            if row // job.own != job.first_row // job.own - 1:
                imitation.send_tile(job.link, ROWS * TILE.columns * 2, 128)
        if job.heads is not None:
            results.turn_and_store(kept.index(0), node, job.turning, row, column, job.m, job.heads, job.kv_heads)
        elif job.extras.apart is not None:
            results.store_tile(
                kept.index(0), results.gated(node, kept.dtype), job.outs, job.own, row, column // 2, True
            )
        elif TILE.transposed:
            values = from_node(node[0], kept.dtype).permute(1, 0)
            results.store_tile(kept.index(0), values, job.outs, job.own, column, row, True)
        else:
            for piece in gl.static_range(len(node)):
                buffer, values = kept.index(piece % kept.shape[0]), from_node(node[piece], kept.dtype)
                start = column + piece * kept.shape[2]
                results.store_tile(buffer, values, job.outs, job.own, row, start, piece % kept.shape[0] == 0)
        first += LEAVES * job.steps
    if CONSUMER == 0:
        ring.await_turn(CONSUMER, TILE.rows // ROWS)  # the last that was passed
    tma.store_wait(0)
    if len(job.outs) > 1:  # they may be a peer's
        results.await_writes()


@gluon.jit(do_not_specialize=["own", "tiles", "m", "blocks", "first_row", "steps", "heads", "kv_heads"])
def _specialised_matmul(
    x, w, out0, out1, out2, out3, out4, out5, out6, out7, weight, extras, spill, own, tiles, m, n, blocks, first_row,
    steps, turning, heads, kv_heads, link, arrivals, WAIT: gl.constexpr, OWNERS: gl.constexpr, LEAVES: gl.constexpr,
    SHARED: gl.constexpr, STAGES: gl.constexpr, TILE: gl.constexpr, PARTS: gl.constexpr,
):  # fmt: skip
    outs = (out0, out1, out2, out3, out4, out5, out6, out7)[:OWNERS]  # Triton 3.6 takes no tuple of descriptors
    CONSUMERS: gl.constexpr = TILE.rows // ROWS
    KEPT: gl.constexpr = TILE.columns // outs[0].block_shape[1] if SHARED < LEAVES else 1
    ws = ring.buffers(w, STAGES, TILE.columns)
    stages = Stages(ring.barriers(STAGES, CONSUMERS), ring.buffers(x, STAGES * CONSUMERS), ws)
    if weight is not None:
        products.prefetch_weight(
            weight, n, gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0])), m, extras.apart, TILE
        )
    if WAIT is None:
        chaining.follow_and_lead()
    job = Job(stages, extras, outs, spill, own, tiles, m, n, blocks, first_row, steps, turning, heads, kv_heads, link)
    HEIGHT: gl.constexpr = outs[0].block_shape[0]
    if CONSUMERS == 1:
        gl.warp_specialize(
            [
                (_consume, (job, ring.buffers(outs[0], KEPT, HEIGHT), 0, LEAVES, SHARED, TILE)),
                (_produce, (x, w, job, arrivals, WAIT, LEAVES, TILE, PARTS)),
            ],
            [1],
            [PRODUCER_REGISTERS],
        )
    elif CONSUMERS == 2:
        gl.warp_specialize(
            [
                (_consume, (job, ring.buffers(outs[0], KEPT, HEIGHT), 0, LEAVES, SHARED, TILE)),
                (_consume, (job, ring.buffers(outs[0], KEPT, HEIGHT), 1, LEAVES, SHARED, TILE)),
                (_produce, (x, w, job, arrivals, WAIT, LEAVES, TILE, PARTS)),
            ],
            [4, 1],
            [REGISTERS, PRODUCER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (job, ring.buffers(outs[0], KEPT, HEIGHT), 0, LEAVES, SHARED, TILE)),
                (_consume, (job, ring.buffers(outs[0], KEPT, HEIGHT), 1, LEAVES, SHARED, TILE)),
                (_consume, (job, ring.buffers(outs[0], KEPT, HEIGHT), 2, LEAVES, SHARED, TILE)),
                (_produce, (x, w, job, arrivals, WAIT, LEAVES, TILE, PARTS)),
            ],
            [4, 4, 1],
            [REGISTERS_OF_THREE, REGISTERS_OF_THREE, PRODUCER_REGISTERS],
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
    apart: int | None = None,
    turning: Turning | None = None,
    link: torch.Tensor | None = None,
    parts: tuple[int, ...] | None = None,
) -> bool:
    """Each of `outs` gets as many rows, in turn. Returns False, and does nothing, where the Triton kernel must run.

    With `turning` RoPE follows, and with `apart` alone the activation. `parts` are those of `_in_parts`.
    """
    m, n, leaves = x.shape[0], weight.shape[0], len(borders) - 1
    is_plain = len(outs) == 1 and not arrivals and not apart
    tile = specialised_tile(m, n, leaves, weight.itemsize, is_plain) if m and weight.numel() and bias is None else None
    whole_tiles = len(outs) == 1 or not len(outs[0]) % ROWS.value
    if not (tile and whole_tiles and outs[0].itemsize == 2 and device.is_hopper()):
        return False
    if arrivals:
        tile = tile._replace(band=tile.band // 2)  # the first tiles then wait for fewer rows
    (left, right, extras), fitted, steps = products.operands(x, weight, None, borders, scales, tile, describe=False)
    by_tma = extras.x_stride is None and all(map(products.suits_tma, outs))
    if not (by_tma and fitted.even and fitted.depth == tile.depth and extras.by_row is None):
        return False
    if parts and any(width % tile.depth for width in parts):
        return False
    # A part of a buffer is a buffer only if its rows are no longer than the swizzle.
    has_short_rows, piece, loaded_columns = tile.depth * x.itemsize == 128, min(tile.columns, fp8.BLOCK), tile.columns
    if turning:
        if turning.q.shape[2] != piece:
            return False
    elif apart:
        piece = loaded_columns = tile.columns // 2
        if apart % piece or not has_short_rows or scales is not None:
            return False
        extras = extras._replace(apart=apart)
    stored = (piece, ROWS.value) if tile.transposed else (ROWS.value, piece)
    if tile.transposed:
        left, right, m, n = right, left, n, m
    tiles, consumers = tile.grid(m, n), tile.rows // ROWS.value
    accumulators = (tile.columns + piece * (scales is not None)) // 2
    shared = min(1 << (NODE_REGISTERS - accumulators) // (tile.columns // 4), leaves)
    blocks = blocks_beside(arrivals.senders, tiles) if arrivals and arrivals.senders else min(tiles, free_sms())
    spill_shape = (blocks, SPILLED_PIECES.value, ROWS.value, piece)
    spill = x.new_empty(spill_shape, dtype=torch.int32) if 2 * shared < leaves else None
    # TMA is slow to fill in rows past the end. Left stale, they reach only rows of the result that are not stored.
    loaded_rows = min(max(next_power_of_two(m), 8), ROWS.value) if has_short_rows else ROWS.value
    heads = (turning.q.shape[1], turning.cache.shape[2]) if turning else (None, None)
    launcher.run(
        _specialised_matmul, (blocks,),
        ring.descriptor(left, loaded_rows, tile.depth), ring.descriptor(right, loaded_columns, tile.depth),
        *(ring.descriptor(out, *stored) for out in outs), *[None] * (MAX_SYMMETRIC_RANKS - len(outs)),
        products.prefetched(right, tile), extras, spill, len(outs[0]), tiles, m, n,
        ceil_div(weight.shape[1], fp8.BLOCK), first_row, steps, turning, *heads, link, arrivals and arrivals.arguments,
        arrivals and arrivals.wait, len(outs), leaves, shared, tile.stages, fitted.shape, parts,
        **ring.options(consumers, (REGISTERS_OF_THREE if consumers == 3 else REGISTERS).value), **chaining.early(),
    )  # fmt: skip
    return True
