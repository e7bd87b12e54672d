# mypy: disable-error-code="no-untyped-def"
"""The gradient of the head's product. A block computes its tile of logits again, and never stores them."""

import torch
import triton
import triton.language as tl

from samesum.core.numerics.constants import to_exponent
from samesum.torch_backend.kernels import chaining, launcher, products
from samesum.torch_backend.kernels.activation import capped
from samesum.torch_backend.kernels.functions import decay


@triton.jit(do_not_specialize=["m", "steps", "first"])
def _logits_gradient(
    x, w, extras, out, m, n, borders, steps, targets, numbers, first, exponent, scale, factor, cap, TILE: tl.constexpr
):
    chaining.follow_and_lead()
    row, column = products.tile_position(tl.program_id(0), m, n, 0, TILE)
    logits = products.tile_product(x, w, extras, row, column, m, n, borders, steps, TILE, tl.float32) * scale
    if cap is not None:
        logits = capped(logits, factor, cap)
    rows = (row + tl.arange(0, TILE.rows)).to(tl.int64)
    own, real = numbers + 3 * rows[:, None], rows[:, None] < m
    wanted = (tl.load(targets + rows[:, None], real) - first - column).to(tl.int32)
    chosen = (tl.arange(0, TILE.columns)[None, :] == wanted).to(tl.float32)
    terms = decay((logits - tl.load(own, real)) * exponent, False)
    found = (chosen - terms * tl.load(own + 1, real)) * tl.load(own + 2, real)
    if cap is not None:
        tanh = tl.div_rn(logits, cap)
        found *= 1.0 - tanh * tanh
    products.store_rows(out + rows * n, (found * scale).to(out.dtype.element_ty), rows < m, column, n)


def logits_gradient(
    hidden: torch.Tensor, head: torch.Tensor, targets: torch.Tensor, rows: torch.Tensor, first: int, exponent: float,
    scale: float, cap: float | None,
) -> torch.Tensor:  # fmt: skip
    m, n, borders = len(hidden), len(head), (0, head.shape[1])
    if (out := hidden.new_empty((m, n))).numel():
        factors, tile, steps = products.operands(hidden.contiguous(), head, None, borders, None)
        launcher.run(
            _logits_gradient, (tile.grid(m, n),), *factors, out, m, n, borders, steps, targets.contiguous(), rows,
            first, exponent, scale, cap and to_exponent(2 / cap), cap, **tile.options, **chaining.early(),
        )  # fmt: skip
    return out
