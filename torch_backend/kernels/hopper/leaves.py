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
def _chain(stages, first, steps, CONSUMER: gl.constexpr):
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
def _block_scales(extras, rows, column, m, block, blocks):
    x_scales = extras.x_scales + rows.to(gl.int64) * extras.x_step
    left = gl.load(x_scales + block, (rows < m) & (block < blocks), other=0.0)
    return left, gl.load(extras.by_block + column // BLOCK * extras.w_step + block, block < blocks, other=0.0)


@gluon.jit
def _scaled_chains(stages, first, steps, leaf, where, CONSUMER: gl.constexpr):
    ring, xs, ws = stages
    extras, row, column, m, n, blocks = where
    CONSUMERS: gl.constexpr = xs.shape[0] // ring.full.shape[0]
    BY_BLOCK: gl.constexpr = extras.by_block is not None
    LAYOUT: gl.constexpr = product_layout(ws.shape[1], ws.dtype)
    rows = row + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    dot = gl.full([ROWS, ws.shape[1]], 0.0, gl.float32, LAYOUT)
    acc, i, more = dot, 0, gl.to_tensor(True)
    slot, before = take(ring, first), 0  # in an all-gather, the scales are not here before their rows
    if BY_BLOCK:
        left, right = _block_scales(extras, rows, column, m, leaf * steps, blocks)
    while more:  # whatever can is done while the wgmmas run
        await_turn(CONSUMER, CONSUMERS)
        a, b = xs.index(slot * CONSUMERS + CONSUMER), ws.index(slot).permute((1, 0))
        pending = warpgroup_mma(a, b, dot, use_acc=False, is_async=True)
        pass_turn(CONSUMER, CONSUMERS)
        if BY_BLOCK:  # the next scales are not touched before the next step, or their load would hold up the wgmmas
            scale = (left * right)[:, None]
            left, right = _block_scales(extras, rows, column, m, leaf * steps + i + 1, blocks)
        release(ring, before, i > 0)
        before, slot = slot, take(ring, first + gl.minimum(i + 1, steps - 1))
        dot = warpgroup_mma_wait(0, deps=(pending,))
        acc = gl.fma(dot, scale, acc) if BY_BLOCK else acc + dot
        i, more = i + 1, i + 1 < steps
    release(ring, before)
    columns = column + gl.arange(0, ws.shape[1], gl.SliceLayout(0, LAYOUT))
    return (scale_leaf(acc, extras, rows, columns, m, n, leaf) + 0.0,)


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
    stages, first, steps, where, kept, spill,
    FIRST: gl.constexpr, LEAVES: gl.constexpr, SHARED: gl.constexpr, CONSUMER: gl.constexpr,
):  # fmt: skip
    """The node over `LEAVES` leaves from leaf `FIRST`. The node that holds `SHARED` leaves waits in `kept`."""
    HALF: gl.constexpr = LEAVES // 2
    if LEAVES == 1:
        if where.extras.x_scales is None:
            pieces = _chain(stages, first + FIRST * steps, steps, CONSUMER)
        else:
            pieces = _scaled_chains(stages, first + FIRST * steps, steps, FIRST, where, CONSUMER)
        return [to_node(piece, kept.dtype) for piece in pieces]
    else:
        left = subtree(stages, first, steps, where, kept, spill, FIRST, HALF, SHARED, CONSUMER)
        if HALF == SHARED:
            tma.store_wait(0)  # the last tile's result may still be on its way out
            tl.debug_barrier()
        for piece in gl.static_range(len(left)):
            if HALF == SHARED:
                kept.index(piece).store(from_node(left[piece], kept.dtype))
            elif HALF > SHARED:
                gl.store(_in_spill(spill, left[piece], HALF // 4 * 2 + piece), left[piece])
        right, node = subtree(stages, first, steps, where, kept, spill, FIRST + HALF, HALF, SHARED, CONSUMER), ()
        for piece in gl.static_range(len(left)):
            if HALF == SHARED:
                earlier = _kept_node(kept.index(piece), right[piece])
            elif HALF > SHARED:
                earlier = gl.load(_in_spill(spill, right[piece], HALF // 4 * 2 + piece))
            else:
                earlier = left[piece]
            node = node + (add_nodes(earlier, right[piece], kept.dtype),)
        return node
