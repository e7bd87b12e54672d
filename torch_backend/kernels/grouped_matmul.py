# mypy: disable-error-code="no-untyped-def"
"""Runs all experts' matmuls in one launch, each with the bits of `matmul` on one leaf.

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
from samesum.torch_backend.lora import LoraTerm


@triton.jit(do_not_specialize=["m", "experts", "steps"])
def _grouped_matmul(
    x, w, extras, out, bounds, m, n, experts, borders, steps, PADDED_EXPERTS: tl.constexpr, TILE: tl.constexpr
):
    """Store one tile of one expert's product: one chain, rounded to the dtype. SwiGLU follows if the tile is paired."""
    chaining.follow_and_lead()
    column_tiles = tl.cdiv(n, TILE.columns)
    ids = tl.arange(0, PADDED_EXPERTS)
    row_tile = tl.program_id(0) // column_tiles
    column = tl.program_id(0) % column_tiles * TILE.columns

    # The experts' row tiles are numbered in turn. Find the expert that has this one.
    end_rows = tl.load(bounds + ids + 1, ids < experts, other=0)
    first_rows = tl.load(bounds + ids, ids < experts, other=0)
    tile_counts = (end_rows - first_rows + TILE.rows - 1) // TILE.rows
    is_earlier = tl.cumsum(tile_counts, axis=0) <= row_tile
    expert = tl.sum(is_earlier.to(tl.int32))

    if expert < experts:
        first_row = tl.load(bounds + expert)
        earlier_tiles = tl.sum(tl.where(is_earlier, tile_counts, 0))
        row = first_row + (row_tile - earlier_tiles) * TILE.rows
        weight_row = expert * n + products.paired(column, extras.apart)
        rows = row + tl.arange(0, TILE.rows)
        # The slots of the rows after the last expert's may hold anything, so no adapter reads past its expert's.
        end = m if extras.has_lora is None else tl.load(bounds + expert + 1)
        tile = tile_product(x, w, extras, row, weight_row, end, experts * n, borders, steps, TILE, out.dtype.element_ty)
        row_mask = rows < tl.load(bounds + expert + 1)
        if extras.apart is None:
            store_rows(out + rows.to(tl.int64) * n, tile, row_mask, column, n)
        else:
            gate, up = products.halves(tile)
            store_rows(out + rows.to(tl.int64) * extras.apart, gated(gate, up), row_mask, column // 2, extras.apart)


def _try_multiply(
    x: torch.Tensor,
    bounds: torch.Tensor,
    weight: torch.Tensor,
    scales: torch.Tensor | None,
    out: torch.Tensor,
    bias: torch.Tensor | None = None,
    lora: LoraTerm | None = None,
) -> bool:
    """Fill `out` with the experts' products, or with their SwiGLU if `out` is half as wide.

    Return False, and do nothing, if SwiGLU cannot be fused.
    """
    m = x.shape[0]
    experts = bounds.shape[0] - 1
    n = weight.shape[0] // experts
    is_gated = out.shape[1] < n
    if not m or (bias is None and lora is None and grouped.multiply(x, bounds, weight, out, is_gated)):
        return True
    borders = (0, weight.shape[1])
    tile = grouped_tile(ceil_div(m, experts), weight.itemsize)
    unpaired, tile, steps = products.operands(x, weight, bias, borders, scales, tile, lora=lora)
    factors = products.in_pairs(unpaired, tile, apart=n // 2) if is_gated else unpaired
    if factors is None:
        return False
    max_row_tiles = min(m // tile.rows + experts, m)  # each expert may end in a partial tile
    launcher.run(
        _grouped_matmul,
        (max_row_tiles * ceil_div(n, tile.columns),),
        *factors,
        out,
        bounds,
        m,
        n,
        experts,
        borders,
        steps,
        next_power_of_two(experts),
        **tile.options,
        **chaining.early(),
    )
    return True


def grouped_linear(
    x: torch.Tensor,
    bounds: torch.Tensor,
    weight: torch.Tensor,
    scales: torch.Tensor | None,
    dtype: torch.dtype,
    bias: torch.Tensor | None = None,
    lora: LoraTerm | None = None,
) -> torch.Tensor:
    """Multiply each of the sorted rows x [P K] by its expert's part of the weight [E*N K], giving [P N] of `dtype`.

    `bounds` [E+1] holds each expert's first row, and the end. The bias is [E*N]. With FP8 `scales`, x is packed.
    """
    experts = bounds.shape[0] - 1
    out = x.new_empty((x.shape[0], weight.shape[0] // experts), dtype=dtype)
    _try_multiply(x, bounds, weight, scales, out, bias, lora)
    return out


def grouped_swiglu(
    x: torch.Tensor, bounds: torch.Tensor, weight: torch.Tensor, lora: LoraTerm | None = None
) -> torch.Tensor:
    """Apply `grouped_linear` with a weight [E*2F K] to x [P K], and then SwiGLU, giving [P F]."""
    experts = bounds.shape[0] - 1
    out = x.new_empty((x.shape[0], weight.shape[0] // experts // 2))
    if _try_multiply(x, bounds, weight, scales=None, out=out, lora=lora):
        return out
    return swiglu(grouped_linear(x, bounds, weight, scales=None, dtype=x.dtype, lora=lora))
