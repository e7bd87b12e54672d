# mypy: disable-error-code="no-untyped-def"
"""What a consumer does with its finished node: it applies the epilogue, and stores the result through a shared buffer.

`leaves` describes a node and its pieces.
"""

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
    """Wait until TMA's stores have been written. `tma.store_wait` waits only until they have read their source."""
    tl.inline_asm_elementwise("cp.async.bulk.wait_group 0; mov.b32 $0, 0;", "=r", [], tl.int32, is_pure=False, pack=1)


@gluon.jit
def _in_product_layout(x):
    return gl.convert_layout(x, product_layout(x.shape[1], x.dtype), assert_trivial=True)


@gluon.jit
def _halves(piece):
    """Split [64 n] into its first and its last n/2 columns. No value leaves its thread."""
    low, high = gl.split(piece.reshape([ROWS, 2, piece.shape[1] // 2]).permute(0, 2, 1))
    return _in_product_layout(low), _in_product_layout(high)


@gluon.jit
def swiglu(node, DTYPE: gl.constexpr):
    """Apply SwiGLU to a node whose first half is the gate, and whose second half is the up projection."""
    if len(node) == 2:
        gate = from_node(node[0], DTYPE)
        up = from_node(node[1], DTYPE)
    else:
        gate, up = _halves(from_node(node[0], DTYPE))
    return activation.gated(gate, up)


@gluon.jit
def store_tile(buffer, values, outs, rows_per_out, row, column, IS_REUSED: gl.constexpr):
    """Store `values` at (row, column) of the result by TMA. The descriptors `outs` share its rows between them.

    `IS_REUSED` says that an earlier store may still be reading `buffer`.
    """
    if IS_REUSED:
        tma.store_wait(0)
        tl.debug_barrier()  # No warp may overwrite the buffer before the thread that issued that store has waited.
    ring.publish(buffer, values)
    for owner in gl.static_range(len(outs)):
        if len(outs) == 1 or row // rows_per_out == owner:
            ring.store(outs[owner], (row if len(outs) == 1 else row % rows_per_out, column), buffer)


@gluon.jit
def row_numbers(buffer, first_row):
    """Return the 64 numbers from `first_row` on, as a column in the layout that `store_rows` needs."""
    return first_row + gl.arange(0, ROWS, gl.SliceLayout(1, vectors(buffer.shape[1])))[:, None]


@gluon.jit
def store_rows(buffer, values, row_starts, is_stored):
    """Store each row of `values` at its own pointer, where `is_stored`. Passing through `buffer` makes them vectors."""
    VECTORS: gl.constexpr = vectors(buffer.shape[1])
    buffer.store(values)
    columns = gl.arange(0, buffer.shape[1], gl.SliceLayout(0, VECTORS))[None, :]
    gl.store(row_starts + columns, buffer.load(VECTORS), is_stored)


@gluon.jit
def rope_and_store(buffer, node, rope_tensors, row, column, m, heads, kv_heads):
    """Apply RoPE to a node of the QKV product, and store it in the queries or the KV cache. Each piece is a head."""
    HEAD_SIZE: gl.constexpr = buffer.shape[1]
    LAYOUT: gl.constexpr = product_layout(HEAD_SIZE // 2, buffer.dtype)
    rows = row + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    columns = gl.arange(0, HEAD_SIZE // 2, gl.SliceLayout(0, LAYOUT))[None, :]
    cos, sin = rope.angles(rope_tensors, rows, rows < m, columns, HEAD_SIZE)
    for piece in gl.static_range(len(node)):
        head = column // HEAD_SIZE + piece
        low, high = _halves(from_node(node[piece], buffer.dtype))
        if head < heads + kv_heads:  # The values come last, and are not rotated.
            low, high = rope.rotated(low, high, cos, sin)
        tokens = row_numbers(buffer, row)
        row_starts, is_stored = rope.destinations(rope_tensors, tokens, tokens < m, head, heads, kv_heads, HEAD_SIZE)
        whole_head = gl.join(low, high).permute(0, 2, 1).reshape([ROWS, HEAD_SIZE])
        store_rows(buffer, whole_head, row_starts, is_stored)
