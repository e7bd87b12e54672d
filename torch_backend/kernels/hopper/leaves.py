# mypy: disable-error-code="no-untyped-def, assignment"
"""The tree over a matmul's leaves, for a consumer's 64 rows of a tile. The bits are those of `tile_product`.

Each leaf's sum is rounded to the dtype, and the leaves are added pairwise, with a rounding after each add. A node of
that tree is a tuple of pieces of up to 128 columns, with two values to a word (see `nodes`).

A left node waits while its sibling is computed. It does so in registers while there are enough, the next larger in
shared memory, and any above that in global memory.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from samesum.torch_backend.kernels.hopper.chains import chain, scaled_chains
from samesum.torch_backend.kernels.hopper.ring import ROWS, product_layout
from samesum.torch_backend.kernels.nodes import add_nodes, from_node, to_node


class Tree(NamedTuple):
    """Holds what all nodes of one tile's tree share."""

    stages: Any
    first_step: Any  # of the ring
    steps: Any  # in a leaf
    origin: Any
    buffers: Any  # the consumer's shared memory, a buffer for each piece. The result leaves through them too.
    spill: Any  # the consumer's global memory, or None if no node needs it


@gluon.jit
def _load_from_shared(buffer, like):
    """Return the piece that waits in `buffer`, packed two values to a word in the layout of the piece `like`."""
    bits = buffer.load(product_layout(buffer.shape[1], buffer.dtype)).to(gl.int16, bitcast=True)
    halves = gl.split(bits.reshape([ROWS, like.shape[1], 2]))
    words = gl.inline_asm_elementwise("mov.b32 $0, {$1, $2};", "=r,h,h", halves, gl.int32, is_pure=True, pack=1)
    return gl.convert_layout(words, like.type.layout, assert_trivial=True)


@gluon.jit
def _spill_pointers(spill, like, INDEX: gl.constexpr):
    """Return the pointers for piece `INDEX` of the spill, laid out so that a warp's accesses fill whole cache lines."""
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, like.type.layout))[:, None]
    columns = gl.arange(0, like.shape[1], gl.SliceLayout(0, like.type.layout))[None, :]
    return spill + INDEX * like.numel + rows * 4 + (columns // 4 * 4 * ROWS + columns % 4)


@gluon.jit
def subtree(
    tree,
    scales,
    FIRST_LEAF: gl.constexpr,
    LEAVES: gl.constexpr,
    SHARED_LEAVES: gl.constexpr,
    CONSUMER: gl.constexpr,
    N_MAJOR: gl.constexpr,
):
    """Return the node over `LEAVES` leaves from `FIRST_LEAF` on, and the FP8 `scales` for the leaf after them.

    A left node of `SHARED_LEAVES` leaves waits in shared memory. `N_MAJOR` is that of `chain`.
    """
    stages, first_step, steps, origin, buffers, spill = tree
    DTYPE: gl.constexpr = buffers.dtype
    if LEAVES == 1:
        leaf_step = first_step + FIRST_LEAF * steps
        if origin.extras.x_scales is None:
            pieces = chain(stages, leaf_step, steps, CONSUMER, N_MAJOR)
        else:
            pieces, scales = scaled_chains(stages, leaf_step, steps, FIRST_LEAF, origin, scales, CONSUMER)
        return [to_node(piece, DTYPE) for piece in pieces], scales
    else:
        HALF: gl.constexpr = LEAVES // 2
        FIRST_SPILLED: gl.constexpr = HALF // 4 * 2  # A node of 2 leaves spills to pieces 0 and 1, one of 4 to 2 and 3.

        # Compute the left node, and put it where it waits.
        left, scales = subtree(tree, scales, FIRST_LEAF, HALF, SHARED_LEAVES, CONSUMER, N_MAJOR)
        if HALF == SHARED_LEAVES:
            # The last tile's result may still be on its way out of these buffers.
            tma.store_wait(0)
            tl.debug_barrier()
        for piece in gl.static_range(len(left)):
            if HALF == SHARED_LEAVES:
                buffers.index(piece).store(from_node(left[piece], DTYPE))
            elif HALF > SHARED_LEAVES:
                gl.store(_spill_pointers(spill, left[piece], FIRST_SPILLED + piece), left[piece])

        # Compute the right node, and add it to the left.
        right, scales = subtree(tree, scales, FIRST_LEAF + HALF, HALF, SHARED_LEAVES, CONSUMER, N_MAJOR)
        node = ()
        for piece in gl.static_range(len(left)):
            if HALF == SHARED_LEAVES:
                left_piece = _load_from_shared(buffers.index(piece), right[piece])
            elif HALF > SHARED_LEAVES:
                left_piece = gl.load(_spill_pointers(spill, right[piece], FIRST_SPILLED + piece))
            else:
                left_piece = left[piece]
            node = node + (add_nodes(left_piece, right[piece], DTYPE),)
        return node, scales
