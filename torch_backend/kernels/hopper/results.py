# mypy: disable-error-code="no-untyped-def"
"""What a consumer does with its finished node: the epilogues, and the ways out through its buffer."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from samesum.torch_backend.kernels import activation, rope
from samesum.torch_backend.kernels.hopper import ring
from samesum.torch_backend.kernels.hopper.ring import ROWS, product_layout, vectors
from samesum.torch_backend.kernels.nodes import from_node


@gluon.jit
def await_writes():
    """`tma.store_wait` waits only until the stores have read their source."""
    tl.inline_asm_elementwise("cp.async.bulk.wait_group 0; mov.b32 $0, 0;", "=r", [], tl.int32, is_pure=False, pack=1)


@gluon.jit
def _as_product(x):
    return gl.convert_layout(x, product_layout(x.shape[1], x.dtype), assert_trivial=True)


@gluon.jit
def _halves(piece):
    low, high = gl.split(piece.reshape([ROWS, 2, piece.shape[1] // 2]).permute(0, 2, 1))
    return _as_product(low), _as_product(high)


@gluon.jit
def gated(node, DTYPE: gl.constexpr):
    """Its first half is the gate."""
    if len(node) == 2:
        gate, up = from_node(node[0], DTYPE), from_node(node[1], DTYPE)
    else:
        gate, up = _halves(from_node(node[0], DTYPE))
    return activation.gated(gate, up)


@gluon.jit
def store_tile(buffer, values, outs, own, row, column, IS_REUSED: gl.constexpr):
    """By TMA, to the one of `outs` that has this row. Each has `own` rows."""
    if IS_REUSED:
        tma.store_wait(0)
        tl.debug_barrier()
    ring.publish(buffer, values)
    for owner in gl.static_range(len(outs)):
        if len(outs) == 1 or row // own == owner:
            ring.store(outs[owner], (row if len(outs) == 1 else row % own, column), buffer)


@gluon.jit
def row_numbers(buffer, first):
    """For `store_rows`."""
    return first + gl.arange(0, ROWS, gl.SliceLayout(1, vectors(buffer.shape[1])))[:, None]


@gluon.jit
def store_rows(buffer, values, starts, stored):
    """Each row to a place of its own, or nowhere."""
    VECTORS: gl.constexpr = vectors(buffer.shape[1])
    buffer.store(values)
    gl.store(starts + gl.arange(0, buffer.shape[1], gl.SliceLayout(0, VECTORS))[None, :], buffer.load(VECTORS), stored)


@gluon.jit
def turn_and_store(buffer, node, turning, row, column, m, heads, kv_heads):
    """Each piece of the node is a head."""
    SIZE: gl.constexpr = buffer.shape[1]
    LAYOUT: gl.constexpr = product_layout(SIZE // 2, buffer.dtype)
    rows = row + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    columns = gl.arange(0, SIZE // 2, gl.SliceLayout(0, LAYOUT))[None, :]
    cos, sin = rope.angles(turning, rows, rows < m, columns, SIZE)
    for piece in gl.static_range(len(node)):
        head = column // SIZE + piece
        low, high = _halves(from_node(node[piece], buffer.dtype))
        if head < heads + kv_heads:
            low, high = rope.turned(low, high, cos, sin)
        tokens = row_numbers(buffer, row)
        starts, stored = rope.destinations(turning, tokens, tokens < m, head, heads, kv_heads, SIZE)
        store_rows(buffer, gl.join(low, high).permute(0, 2, 1).reshape([ROWS, SIZE]), starts, stored)
