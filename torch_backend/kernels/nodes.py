# mypy: disable-error-code="no-untyped-def"
"""The nodes of a matmul's tree: sums over some of its leaves, rounded to the dtype.

A node is open while it waits for its sibling. Registers bound the tile's size, so a 16-bit node holds two values in
each int32. Left to itself, the compiler often gives each value its own register and spills.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq


@triton.constexpr_function
def _ptx(instruction, dtype):
    """Replace PAIR in the instruction with PTX's type for two values of this dtype."""
    return instruction.replace("PAIR", "bf16x2" if dtype == tl.bfloat16 else "f16x2")


@triton.jit
def to_node(tile, DTYPE: tl.constexpr):
    """Round an fp32 tile [rows columns] to the dtype. In 16 bits, the node is int32 [rows columns/2]."""
    if tl.float32 == DTYPE:
        return tile
    else:
        low, high = tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 2, 2)))
        ptx: tl.constexpr = _ptx("cvt.rn.PAIR.f32 $0, $2, $1;", DTYPE)
        return tl.inline_asm_elementwise(ptx, "=r,f,f", [low, high], tl.int32, is_pure=True, pack=1)


@triton.jit
def add_bf16_pairs_by_fma(left, right):
    """Compute left * 1 + right, for cards before Hopper, which have no add in bf16.

    The product is exact and keeps the sign of a zero, so the one rounding is that of the add.
    """
    ptx: tl.constexpr = "{ .reg .b32 ones; mov.b32 ones, 0x3F803F80; fma.rn.bf16x2 $0, $1, ones, $2; }"
    return tl.inline_asm_elementwise(ptx, "=r,r,r", [left, right], tl.int32, is_pure=True, pack=1)


@triton.jit
def add_nodes(left, right, DTYPE: tl.constexpr):
    """Add two nodes, and round their sum to the dtype."""
    if tl.float32 == DTYPE:
        return left + right
    elif tl.float16 == DTYPE or cuda_capability_geq(9):
        ptx: tl.constexpr = _ptx("add.rn.PAIR $0, $1, $2;", DTYPE)
        return tl.inline_asm_elementwise(ptx, "=r,r,r", [left, right], tl.int32, is_pure=True, pack=1)
    else:
        return add_bf16_pairs_by_fma(left, right)


@triton.jit
def from_node(node, DTYPE: tl.constexpr):
    """Unpack a node into a tile [rows columns] of the dtype."""
    if tl.float32 == DTYPE:
        return node
    else:
        halves = tl.join(node.to(tl.int16), (node >> 16).to(tl.int16))
        return tl.reshape(halves, (node.shape[0], 2 * node.shape[1])).to(DTYPE, bitcast=True)
