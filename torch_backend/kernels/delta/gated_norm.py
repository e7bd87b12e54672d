# mypy: disable-error-code="no-untyped-def"
"""The RMSNorm of each head's result, times the SiLU of its gate. It is computed in fp32, and rounded once."""

import torch
import triton
import triton.language as tl

from samesum.core.numerics.formats import ceil_div, next_power_of_two
from samesum.torch_backend.kernels import chaining, launcher
from samesum.torch_backend.kernels.delta.rows import load_wide, silu, tile_of, tile_rows
from samesum.torch_backend.kernels.functions import inverse_rms


@triton.jit(do_not_specialize=["count"])
def _gated_norm(
    x,
    projected,
    weight,
    out,
    count,
    eps,
    GATE_COLUMN: tl.constexpr,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
):
    """Compute some rows of one head."""
    chaining.follow_and_lead()
    rows, is_row, head = tile_of(count, HEADS, ROWS)
    columns = tl.arange(0, COLUMNS)[None, :]
    inside = is_row & (columns < SIZE)
    offsets = (rows * HEADS + head) * SIZE + columns
    values = load_wide(x + offsets, inside)
    gate = load_wide(projected + rows * STRIDE + GATE_COLUMN + head * SIZE + columns, inside)
    normed = values * inverse_rms(values, SIZE, eps) * load_wide(weight + columns, columns < SIZE)
    tl.store(out + offsets, normed * silu(gate), inside)


def gated_norm(
    x: torch.Tensor, projected: torch.Tensor, gate_column: int, weight: torch.Tensor, eps: float
) -> torch.Tensor:
    """Compute `ops.gated_norm`."""
    out = x.new_empty(x.shape)
    count = x.shape[0]
    size = weight.shape[0]
    heads = x.shape[1] // size
    rows = tile_rows(count)
    launcher.run(
        _gated_norm,
        (ceil_div(count, rows) * heads,),
        x.contiguous(),
        projected.contiguous(),
        weight,
        out,
        count,
        eps,
        gate_column,
        projected.shape[1],
        heads,
        size,
        next_power_of_two(size),
        rows,
        **chaining.early(),
    )
    return out
