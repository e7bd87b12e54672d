# mypy: disable-error-code="no-untyped-def, assignment"
"""A consumer's share of a matmul tile: the leaves' chains and their tree, as `tile_product` defines them.

A node is a tuple of pieces of up to 128 columns. An open node waits in registers while there are enough, the next
larger in shared memory, and any above that in global memory.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma, warpgroup_mma_wait

from samesum.torch_backend.kernels.hopper.ring import ROWS, await_turn, pass_turn, product_layout, release, take
from samesum.torch_backend.kernels.nodes import add_nodes, from_node, to_node
from samesum.torch_backend.kernels.products import scale_leaf
from samesum.torch_backend.kernels.quantize import BLOCK


class Where(NamedTuple):
    """A consumer's place in the whole product, for its scales."""

    extras: Any
    row: Any
    column: Any
    m: Any
    n: Any
    blocks: Any  # of K


@gluon.jit
def chain(stages, first, steps, CONSUMER: gl.constexpr):
    ring, xs, ws = stages
    CONSUMERS: gl.constexpr = xs.shape[0] // ring.full.shape[0]
    acc = gl.full([ROWS, ws.shape[1]], 0.0, gl.float32, product_layout(ws.shape[1], ws.dtype))
    before = 0
    step, more = first, gl.to_tensor(True)
    while more:  # a path round the loop would make ptxas spill the accumulator
        slot = take(ring, step)
        await_turn(CONSUMER, CONSUMERS)
        acc = warpgroup_mma(xs.index(slot * CONSUMERS + CONSUMER), ws.index(slot).permute((1, 0)), acc, is_async=True)
        pass_turn(CONSUMER, CONSUMERS)
        acc = warpgroup_mma_wait(1, deps=(acc,))
        release(ring, before, step > first)
        before, step = slot, step + 1
        more = step < first + steps
    acc = warpgroup_mma_wait(0, deps=(acc,))
    release(ring, before)
    if acc.shape[1] > BLOCK:
        halves = gl.split(acc.reshape([ROWS, 2, BLOCK]).permute(0, 2, 1))
        return [gl.convert_layout(half, product_layout(BLOCK, ws.dtype), assert_trivial=True) for half in halves]
    else:
        return (acc,)


@gluon.jit
def _load_scales(where, block, PIECES: gl.constexpr, LAYOUT: gl.constexpr):
    """The rows' and each piece's, for 4 blocks of K from this one on: one in each of the 4 threads that share a row."""
    extras, row, column, m, n, blocks = where
    rows = row + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    own = block + gl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], gl.int32, is_pure=True, pack=1) % 4
    loaded = (
        gl.load(extras.x_scales + rows.to(gl.int64) * extras.x_step + own, (rows < m) & (own < blocks), other=0.0),
    )
    for piece in gl.static_range(PIECES):
        inside = (own < blocks) & (column + piece * BLOCK < n)
        loaded = loaded + (
            gl.load(extras.by_block + (column // BLOCK + piece) * extras.w_step + own, inside, other=0.0),
        )
    return loaded


@gluon.jit
def first_scales(stages, first, where):
    """The products for the current 4 blocks of K, and the factors of the next 4, whose loads then hold up no wgmma."""
    if where.extras.by_block is None:
        return ()
    else:
        COLUMNS: gl.constexpr = min(stages.right.shape[1], BLOCK)
        take(stages.ring, first)  # in an all-gather, the scales are not here before their rows
        loaded = _load_scales(where, 0, stages.right.shape[1] // COLUMNS, product_layout(COLUMNS, stages.right.dtype))
        return [gl.zeros_like(loaded[0]) for _ in loaded[1:]], loaded


@gluon.jit
def _scale_of(products, block):
    ptx: gl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 0x1c03, -1;"  # within each 4 threads
    return gl.inline_asm_elementwise(ptx, "=f,f,r", [products, block % 4], gl.float32, is_pure=False, pack=1)[:, None]


@gluon.jit
def _scaled_chains(stages, first, steps, leaf, where, scales, CONSUMER: gl.constexpr):
    """A tile of 256 columns takes its two pieces in turn: registers hold only one dot beside the sums."""
    ring, xs, ws = stages
    CONSUMERS: gl.constexpr = xs.shape[0] // ring.full.shape[0]
    BY_BLOCK: gl.constexpr = where.extras.by_block is not None
    COLUMNS: gl.constexpr = min(ws.shape[1], BLOCK)
    PIECES: gl.constexpr = ws.shape[1] // COLUMNS
    LAYOUT: gl.constexpr = product_layout(COLUMNS, ws.dtype)
    dot = gl.full([ROWS, COLUMNS], 0.0, gl.float32, LAYOUT)
    sums, i, more = (dot, dot)[:PIECES], 0, gl.to_tensor(True)
    slot, before = take(ring, first), 0
    while more:  # whatever can is done while the wgmmas run
        a, b, block, added = xs.index(slot * CONSUMERS + CONSUMER), ws.index(slot), leaf * steps + i, ()
        for piece in gl.static_range(PIECES):
            await_turn(CONSUMER, CONSUMERS)
            own = b.slice(piece * COLUMNS, COLUMNS) if PIECES > 1 else b
            pending = warpgroup_mma(a, own.permute((1, 0)), dot, use_acc=False, is_async=True)
            pass_turn(CONSUMER, CONSUMERS)
            if piece == 0:
                release(ring, before, i > 0)
                if BY_BLOCK:  # noqa: SIM102 (decided at compile time)
                    if block % 4 == 0:
                        products = [scales[1][0] * right for right in scales[1][1:]]
                        scales = (products, _load_scales(where, block + 4, PIECES, LAYOUT))
            if BY_BLOCK:
                scale = _scale_of(scales[0][piece], block)
            if piece == PIECES - 1:
                before, slot = slot, take(ring, first + gl.minimum(i + 1, steps - 1))
            else:
                take(ring, first + i)  # it returns at once, but ptxas cannot lift the next wait above it
            dot = warpgroup_mma_wait(0, deps=(pending,))
            total = gl.fma(dot, scale, sums[piece]) if BY_BLOCK else sums[piece] + dot
            if piece < PIECES - 1:  # or it would sink below the next wgmma, which would need registers of its own
                total = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [total], gl.float32, is_pure=False, pack=1)
            added = added + (total,)
        sums, i, more = added, i + 1, i + 1 < steps
    release(ring, before)
    rows, pieces = where.row + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), ()
    for piece in gl.static_range(PIECES):
        columns = where.column + piece * COLUMNS + gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))
        pieces = pieces + (scale_leaf(sums[piece], where.extras, rows, columns, where.m, where.n, leaf) + 0.0,)
    return pieces, scales


@gluon.jit
def _kept_node(buffer, like):
    values = buffer.load(product_layout(buffer.shape[1], buffer.dtype)).to(gl.int16, bitcast=True)
    halves = gl.split(values.reshape([ROWS, like.shape[1], 2]))
    words = gl.inline_asm_elementwise("mov.b32 $0, {$1, $2};", "=r,h,h", halves, gl.int32, is_pure=True, pack=1)
    return gl.convert_layout(words, like.type.layout, assert_trivial=True)


@gluon.jit
def _in_spill(spill, like, INDEX: gl.constexpr):
    """Pointers for a piece, laid out so that a warp's accesses fill whole cache lines."""
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, like.type.layout))[:, None]
    columns = gl.arange(0, like.shape[1], gl.SliceLayout(0, like.type.layout))[None, :]
    return spill + INDEX * like.numel + rows * 4 + (columns // 4 * 4 * ROWS + columns % 4)


@gluon.jit
def subtree(
    stages, first, steps, where, scales, kept, spill,
    FIRST: gl.constexpr, LEAVES: gl.constexpr, SHARED: gl.constexpr, CONSUMER: gl.constexpr,
):  # fmt: skip
    """The node over `LEAVES` leaves from leaf `FIRST`. The node that holds `SHARED` leaves waits in `kept`."""
    HALF: gl.constexpr = LEAVES // 2
    if LEAVES == 1:
        if where.extras.x_scales is None:
            pieces = chain(stages, first + FIRST * steps, steps, CONSUMER)
        else:
            pieces, scales = _scaled_chains(stages, first + FIRST * steps, steps, FIRST, where, scales, CONSUMER)
        return [to_node(piece, kept.dtype) for piece in pieces], scales
    else:
        left, scales = subtree(stages, first, steps, where, scales, kept, spill, FIRST, HALF, SHARED, CONSUMER)
        if HALF == SHARED:
            tma.store_wait(0)  # the last tile's result may still be on its way out
            tl.debug_barrier()
        for piece in gl.static_range(len(left)):
            if HALF == SHARED:
                kept.index(piece).store(from_node(left[piece], kept.dtype))
            elif HALF > SHARED:
                gl.store(_in_spill(spill, left[piece], HALF // 4 * 2 + piece), left[piece])
        right, scales = subtree(stages, first, steps, where, scales, kept, spill, FIRST + HALF, HALF, SHARED, CONSUMER)
        node = ()
        for piece in gl.static_range(len(left)):
            if HALF == SHARED:
                earlier = _kept_node(kept.index(piece), right[piece])
            elif HALF > SHARED:
                earlier = gl.load(_in_spill(spill, right[piece], HALF // 4 * 2 + piece))
            else:
                earlier = left[piece]
            node = node + (add_nodes(earlier, right[piece], kept.dtype),)
        return node, scales
