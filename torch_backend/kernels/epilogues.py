# mypy: disable-error-code="no-untyped-def"
"""A matmul with the op after it: the activation, or RoPE and the cache's write. Each rounding stays.

Both ops pair a column with one that lies further on, so a tile has two halves. Where the shapes do not allow that, the
two kernels run apart.
"""

import torch
import triton
import triton.language as tl

from samesum.torch_backend.kernels import activation, chaining, device, launcher, matmul, products, rope
from samesum.torch_backend.kernels.hopper import matmul as specialised
from samesum.torch_backend.kernels.products import halves, paired, store_rows, tile_position, tile_product
from samesum.torch_backend.kernels.rope import Turning
from samesum.torch_backend.kernels.tiles import specialised_tile

TURNED_ROWS = 16  # with more, the Triton kernel waits longer for the angles than a kernel of their own takes


@triton.jit
def _turn_and_store(tile, turning, rows, real, column, heads, kv_heads, SIZE: tl.constexpr):
    head, columns = column // SIZE, column % SIZE + tl.arange(0, tile.shape[1] // 2)[None, :]
    low, high = halves(tile)
    if head < heads + kv_heads:
        cos, sin = rope.angles(turning, rows, real, columns, SIZE)
        low, high = rope.turned(low, high, cos, sin)
    starts, stored = rope.destinations(turning, rows, real, head, heads, kv_heads, SIZE)
    tl.store(starts + columns, low, stored)
    tl.store(starts + SIZE // 2 + columns, high, stored)


@triton.jit(do_not_specialize=["m", "steps", "heads", "kv_heads"])
def _paired_matmul(
    x, w, extras, weight, out, m, n, borders, steps, turning, heads, kv_heads, SIZE: tl.constexpr, TILE: tl.constexpr
):
    if weight is not None:
        products.prefetch_weight(weight, n, tl.arange(0, 128), m, extras.apart, TILE)
    chaining.follow_and_lead()
    row, column = tile_position(tl.program_id(0), m, n, 0, TILE)
    column = paired(column, extras.apart) // (TILE.columns // 2) * (TILE.columns // 2)  # so that stores are vectors
    rows = row + tl.arange(0, TILE.rows)
    tile = tile_product(x, w, extras, row, column, m, n, borders, steps, TILE, out.dtype.element_ty)
    if SIZE is None:
        gate, up = halves(tile)
        store_rows(out + rows.to(tl.int64) * extras.apart, activation.gated(gate, up), rows < m, column, extras.apart)
    else:
        _turn_and_store(tile, turning, rows[:, None], rows[:, None] < m, column, heads, kv_heads, SIZE)


def _multiply(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    scales: torch.Tensor | None,
    out: torch.Tensor,
    turning: Turning | None,
) -> bool:
    """Returns False, and does nothing, where the two kernels must run apart, or are faster so."""
    (m, n), size = (len(x), len(weight)), turning.q.shape[2] if turning else None
    if not (out.numel() and weight.numel() and device.is_hopper()):
        return False
    x, weight, apart, borders = x.contiguous(), weight.contiguous(), (size or n) // 2, (0, weight.shape[1])
    if bias is None and (tile := specialised_tile(m, n, 1, weight.itemsize, True)):
        outs = [out.flatten(1)]
        return not tile.transposed and specialised.multiply(
            x, weight, None, borders, scales, outs, apart=apart, turning=turning
        )
    if turning and m > TURNED_ROWS:
        return False
    plain, tile, steps = products.operands(x, weight, bias, borders, scales)
    if not (factors := products.in_pairs(plain, tile, apart)):
        return False
    heads = (turning.q.shape[1], turning.cache.shape[2]) if turning else (0, 0)
    launcher.run(
        _paired_matmul, (tile.grid(m, n),), *factors, products.prefetched(weight, tile), out, m, n, borders,
        steps, turning, *heads, size, **tile.options, **chaining.early(),
    )  # fmt: skip
    return True


def linear_swiglu(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    if _multiply(x, weight, bias, None, out := x.new_empty((len(x), len(weight) // 2)), None):
        return out
    return activation.swiglu(matmul.linear(x, weight, bias, (0, weight.shape[1])))


def linear_rope(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    scales: torch.Tensor | None,
    positions: torch.Tensor,
    slots: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    cache: torch.Tensor,
) -> torch.Tensor:
    kv_heads, size = cache.shape[2], cache.shape[4]
    q = cache.new_empty((len(x), len(weight) // size - 2 * kv_heads, size))
    if _multiply(x, weight, bias, scales, q, Turning(positions, slots, cos, sin, q, cache)):
        return q
    qkv = matmul.multiply(x, weight, bias, (0, weight.shape[1]), scales, q.dtype)
    return rope.rope(qkv, positions, slots, cos, sin, None, None, 0.0, cache)
