# mypy: disable-error-code="no-untyped-def, assignment"
"""The fp32 sum over one leaf of K, for a consumer's 64 rows of a matmul tile. The bits are those of `tile_product`.

In 16 bits a leaf is one tensor-core chain. In FP8 each block of 128 columns of K is a chain of its own, and the chains
are added from left to right. The result is a tuple of pieces of up to 128 columns.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from samesum.torch_backend.kernels.hopper.ring import ROWS, await_turn, pass_turn, product_layout, release, take
from samesum.torch_backend.kernels.products import scale_leaf
from samesum.torch_backend.kernels.quantize import BLOCK


class Origin(NamedTuple):
    """Says where a consumer's rows and columns start in the product [m n], so that it can find its FP8 scales."""

    extras: Any
    row: Any
    column: Any
    m: Any
    n: Any
    k_blocks: Any  # the number of blocks of 128 in K


class BlockScales(NamedTuple):
    """Holds the scales of 4 blocks of K at a time, one block in each of the 4 threads that share a row."""

    current: Any  # for each piece, the rows' scales times the weight's
    upcoming: Any  # the next 4 blocks' factors, from `_load_scales`. Loaded early, they hold up no wgmma.


@gluon.jit
def chain(stages, first_step, steps, CONSUMER: gl.constexpr, N_MAJOR: gl.constexpr = False):
    """Return x w^T over `steps` steps of the ring, as one tensor-core chain that starts at +0.

    With `N_MAJOR` the ring holds tiles of w^T, which wgmma reads as they are.
    """
    ring, x_buffers, w_buffers = stages
    CONSUMERS: gl.constexpr = x_buffers.shape[0] // ring.full.shape[0]
    COLUMNS: gl.constexpr = w_buffers.shape[2] if N_MAJOR else w_buffers.shape[1]
    acc = gl.full([ROWS, COLUMNS], 0.0, gl.float32, product_layout(COLUMNS, w_buffers.dtype))
    previous_slot = 0
    step = first_step
    has_more = gl.to_tensor(True)
    while has_more:  # It runs at least once: a path round the loop would make ptxas spill the accumulator.
        slot = take(ring, step)
        await_turn(CONSUMER, CONSUMERS)
        x = x_buffers.index(slot * CONSUMERS + CONSUMER)
        w = w_buffers.index(slot)
        acc = warpgroup_mma(x, w if N_MAJOR else w.permute((1, 0)), acc, is_async=True)
        pass_turn(CONSUMER, CONSUMERS)
        acc = warpgroup_mma_wait(1, deps=(acc,))  # The step before this one has then read its slot.
        release(ring, previous_slot, wanted=step > first_step)
        previous_slot = slot
        step += 1
        has_more = step < first_step + steps
    acc = warpgroup_mma_wait(0, deps=(acc,))
    release(ring, previous_slot)

    if COLUMNS > BLOCK:
        halves = gl.split(acc.reshape([ROWS, 2, BLOCK]).permute(0, 2, 1))
        PIECE_LAYOUT: gl.constexpr = product_layout(BLOCK, w_buffers.dtype)
        return [gl.convert_layout(half, PIECE_LAYOUT, assert_trivial=True) for half in halves]
    else:
        return (acc,)


@gluon.jit
def _load_scales(origin, first_block, PIECES: gl.constexpr, LAYOUT: gl.constexpr):
    """Return the rows' scales and then each piece's scale of the weight, for 4 blocks of K from `first_block` on."""
    extras, row, column, m, n, k_blocks = origin
    rows = row + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    lane = gl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], gl.int32, is_pure=True, pack=1)
    block = first_block + lane % 4
    x_scales = extras.x_scales + rows.to(gl.int64) * extras.x_step + block
    scales = (gl.load(x_scales, (rows < m) & (block < k_blocks), other=0.0),)
    for piece in gl.static_range(PIECES):
        inside = (block < k_blocks) & (column + piece * BLOCK < n)
        w_scale = extras.by_block + (column // BLOCK + piece) * extras.w_step + block
        scales = scales + (gl.load(w_scale, inside, other=0.0),)
    return scales


@gluon.jit
def first_scales(stages, first_step, origin):
    """Return the `BlockScales` with which a tile starts, or () if the weight has no block scales."""
    if origin.extras.by_block is None:
        return ()
    else:
        COLUMNS: gl.constexpr = min(stages.right.shape[1], BLOCK)
        PIECES: gl.constexpr = stages.right.shape[1] // COLUMNS
        take(stages.ring, first_step)  # In an all-gather, the scales are not here before their rows.
        upcoming = _load_scales(origin, 0, PIECES, product_layout(COLUMNS, stages.right.dtype))
        placeholders = [gl.zeros_like(upcoming[0]) for _ in upcoming[1:]]
        return BlockScales(placeholders, upcoming)


@gluon.jit
def _scale_of_block(four_scales, block):
    """Return one block's scales as a column, from the one of each row's 4 threads that has them."""
    ptx: gl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 0x1c03, -1;"  # The mask keeps it within each 4 threads.
    scale = gl.inline_asm_elementwise(ptx, "=f,f,r", [four_scales, block % 4], gl.float32, is_pure=False, pack=1)
    return scale[:, None]


@gluon.jit
def _pinned(x):
    """Return `x`, through an instruction that the compiler cannot move past a later wgmma."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [x], gl.float32, is_pure=False, pack=1)


@gluon.jit
def scaled_chains(stages, first_step, steps, leaf, origin, scales, CONSUMER: gl.constexpr):
    """Return a leaf's sum in FP8, where each step is a chain, and the `scales` for the next leaf.

    Under block scales each chain joins the sum by an FMA with its scale. Otherwise the chains are added, and their sum
    is scaled. A tile of 256 columns takes its two pieces in turn: registers hold only one dot beside the sums.
    """
    ring, x_buffers, w_buffers = stages
    CONSUMERS: gl.constexpr = x_buffers.shape[0] // ring.full.shape[0]
    BY_BLOCK: gl.constexpr = origin.extras.by_block is not None
    COLUMNS: gl.constexpr = min(w_buffers.shape[1], BLOCK)
    PIECES: gl.constexpr = w_buffers.shape[1] // COLUMNS
    LAYOUT: gl.constexpr = product_layout(COLUMNS, w_buffers.dtype)
    dot = gl.full([ROWS, COLUMNS], 0.0, gl.float32, LAYOUT)
    sums = (dot, dot)[:PIECES]
    step = 0
    has_more = gl.to_tensor(True)
    slot = take(ring, first_step)
    previous_slot = 0
    while has_more:
        x = x_buffers.index(slot * CONSUMERS + CONSUMER)
        w = w_buffers.index(slot)
        block = leaf * steps + step
        new_sums = ()
        for piece in gl.static_range(PIECES):
            await_turn(CONSUMER, CONSUMERS)
            w_piece = w.slice(piece * COLUMNS, COLUMNS) if PIECES > 1 else w
            pending = warpgroup_mma(x, w_piece.permute((1, 0)), dot, use_acc=False, is_async=True)
            pass_turn(CONSUMER, CONSUMERS)

            # While the wgmma runs, do all that does not need its result.
            if piece == 0:
                release(ring, previous_slot, wanted=step > 0)
                if BY_BLOCK:  # noqa: SIM102 (decided at compile time)
                    if block % 4 == 0:
                        current = [scales.upcoming[0] * w_scale for w_scale in scales.upcoming[1:]]
                        scales = BlockScales(current, _load_scales(origin, block + 4, PIECES, LAYOUT))
            if BY_BLOCK:
                scale = _scale_of_block(scales.current[piece], block)
            if piece == PIECES - 1:
                previous_slot = slot
                slot = take(ring, first_step + gl.minimum(step + 1, steps - 1))
            else:
                take(ring, first_step + step)  # It returns at once, but ptxas cannot lift the next wait above it.

            # Add the chain to the sum.
            dot = warpgroup_mma_wait(0, deps=(pending,))
            total = gl.fma(dot, scale, sums[piece]) if BY_BLOCK else sums[piece] + dot
            if piece < PIECES - 1:
                total = _pinned(total)  # If the add sank below the next wgmma, that would need registers of its own.
            new_sums = new_sums + (total,)
        sums = new_sums
        step += 1
        has_more = step < steps
    release(ring, previous_slot)

    rows = origin.row + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    pieces = ()
    for piece in gl.static_range(PIECES):
        columns = origin.column + piece * COLUMNS + gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))
        scaled = scale_leaf(sums[piece], origin.extras, rows, columns, origin.m, origin.n, leaf)
        pieces = pieces + (scaled + 0.0,)  # It may have underflowed to -0.0.
    return pieces, scales
