# mypy: disable-error-code="no-untyped-def"
"""The matmul x w^T, with a block for each tile. `products` states the order of its sums and where they round."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from samesum.torch_backend.kernels import chaining, launcher, products
from samesum.torch_backend.kernels.hopper import matmul as specialised
from samesum.torch_backend.kernels.products import store_rows, tile_position, tile_product
from samesum.torch_backend.lora import LoraTerm


@triton.jit(do_not_specialize=["m", "steps"])
def _matmul(x, w, extras, prefetch, out, m, n, borders, steps, TILE: tl.constexpr):
    """Store one tile of `out` [m n], as `tile_product` sums and rounds it."""
    if prefetch is not None:
        products.prefetch_weight(prefetch, n, lanes=tl.arange(0, 128), m=m, apart=None, TILE=TILE)
    products.start_block(extras)
    row, column = tile_position(tl.program_id(0), m, n, first_row=0, TILE=TILE)
    tile = tile_product(x, w, extras, row, column, m, n, borders, steps, TILE, DTYPE=out.dtype.element_ty)
    rows = row + tl.arange(0, TILE.rows)
    store_rows(out + rows.to(tl.int64) * n, tile, rows < m, column, n)


def multiply(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    borders: Sequence[int],
    scales: torch.Tensor | None,
    dtype: torch.dtype,
    lora: LoraTerm | None = None,
) -> torch.Tensor:
    """Multiply x [... K] by a weight [N K] and add a bias [N], giving [... N] of `dtype`.

    `borders` cut K into leaves. With the weight's FP8 `scales`, x holds packed rows. Each leaf goes on over `lora`.
    """
    n = weight.shape[0]
    out = x.new_empty((*x.shape[:-1], n), dtype=dtype)
    if not (out.numel() and weight.numel()):
        return out.fill_(-0.0) if bias is None else out.copy_(bias)
    rows = x.contiguous().view(-1, x.shape[-1])
    weight = weight.contiguous()
    m = rows.shape[0]
    if specialised.multiply(rows, weight, bias, borders, scales, [out.view(m, n)], lora=lora):
        return out
    factors, tile, steps = products.operands(rows, weight, bias, borders, scales, lora=lora)
    factors, tile = products.beside_shrink(factors, tile, rows, lora)
    prefetch = products.prefetched(weight, tile)
    grid = (tile.grid(m, n),)
    launcher.run(
        _matmul, grid, *factors, prefetch, out, m, n, tuple(borders), steps, **tile.options, **chaining.early()
    )
    return out


def linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    borders: Sequence[int],
    lora: LoraTerm | None = None,
) -> torch.Tensor:
    """Multiply x [... K] by a weight [N K] in leaves and add a bias [N], giving [... N] of x's dtype."""
    return multiply(x, weight, bias, borders, scales=None, dtype=x.dtype, lora=lora)


def logits(
    x: torch.Tensor, head: torch.Tensor, bias: torch.Tensor | None = None, lora: LoraTerm | None = None
) -> torch.Tensor:
    """Multiply x [... K] by a head [V K] in one chain and add a bias [V], giving fp32 [... V]."""
    return multiply(x, head, bias, borders=(0, x.shape[-1]), scales=None, dtype=torch.float32, lora=lora)
