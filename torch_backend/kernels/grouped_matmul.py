# mypy: disable-error-code="no-untyped-def"
"""All experts' matmuls in one launch, each with the bits of `matmul` on one leaf.

The grid has room for the worst routing. A block finds its expert in `bounds`, and ends at once if it has none. A tile
may reach into the next expert's rows or columns, and does not store those.
"""

import torch
import triton
import triton.language as tl

from samesum.core.numerics.formats import ceil_div, next_power_of_two
from samesum.torch_backend.kernels import chaining, launcher, products
from samesum.torch_backend.kernels.activation import gated, swiglu
from samesum.torch_backend.kernels.hopper import grouped
from samesum.torch_backend.kernels.products import store_rows, tile_product
from samesum.torch_backend.kernels.tiles import grouped_tile


@triton.jit(do_not_specialize=["m", "experts", "steps"])
def _grouped_matmul(x, w, extras, out, bounds, m, n, experts, borders, steps, PADDED: tl.constexpr, TILE: tl.constexpr):
    chaining.follow_and_lead()
    column_tiles, ids = tl.cdiv(n, TILE.columns), tl.arange(0, PADDED)
    row_tile, column = tl.program_id(0) // column_tiles, tl.program_id(0) % column_tiles * TILE.columns
    counts = tl.load(bounds + ids + 1, ids < experts, other=0) - tl.load(bounds + ids, ids < experts, other=0)
    tiles = (counts + TILE.rows - 1) // TILE.rows
    before = tl.cumsum(tiles, axis=0) <= row_tile
    expert = tl.sum(before.to(tl.int32))
    if expert < experts:
        row = tl.load(bounds + expert) + (row_tile - tl.sum(tl.where(before, tiles, 0))) * TILE.rows
        first, rows = expert * n + products.paired(column, extras.apart), row + tl.arange(0, TILE.rows)
        tile = tile_product(x, w, extras, row, first, m, experts * n, borders, steps, TILE, out.dtype.element_ty)
        ours = rows < tl.load(bounds + expert + 1)
        if extras.apart is None:
            store_rows(out + rows.to(tl.int64) * n, tile, ours, column, n)
        else:
            gate, up = products.halves(tile)
            store_rows(out + rows.to(tl.int64) * extras.apart, gated(gate, up), ours, column // 2, extras.apart)


def _multiply(
    x: torch.Tensor,
    bounds: torch.Tensor,
    weight: torch.Tensor,
    scales: torch.Tensor | None,
    out: torch.Tensor,
    bias: torch.Tensor | None = None,
) -> bool:
    """The activation follows if `out` is half as wide. Returns False, and does nothing, if it cannot."""
    m, experts, borders = len(x), len(bounds) - 1, (0, weight.shape[1])
    is_gated = out.shape[1] < (n := len(weight) // experts)
    if not m or (bias is None and grouped.multiply(x, bounds, weight, out, is_gated)):
        return True
    tile = grouped_tile(ceil_div(m, experts), weight.itemsize)
    plain, tile, steps = products.operands(x, weight, bias, borders, scales, tile)
    if not (factors := products.in_pairs(plain, tile, n // 2) if is_gated else plain):
        return False
    launcher.run(
        _grouped_matmul, (min(m // tile.rows + experts, m) * ceil_div(n, tile.columns),),
        *factors, out, bounds, m, n, experts, borders, steps, next_power_of_two(experts), **tile.options,
        **chaining.early(),
    )  # fmt: skip
    return True


def grouped_linear(
    x: torch.Tensor,
    bounds: torch.Tensor,
    weight: torch.Tensor,
    scales: torch.Tensor | None,
    dtype: torch.dtype,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    out = x.new_empty((len(x), len(weight) // (len(bounds) - 1)), dtype=dtype)
    _multiply(x, bounds, weight, scales, out, bias)
    return out


def grouped_swiglu(x: torch.Tensor, bounds: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    if _multiply(x, bounds, weight, None, out := x.new_empty((len(x), len(weight) // (len(bounds) - 1) // 2))):
        return out
    return swiglu(grouped_linear(x, bounds, weight, None, x.dtype))
