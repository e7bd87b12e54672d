# mypy: disable-error-code="no-untyped-def"
"""Turns an FP8 weight into the one that the backward pass multiplies by."""

import torch
import triton
import triton.language as tl

from samesum.core.numerics.formats import ceil_div
from samesum.core.numerics.fp8 import BLOCK
from samesum.torch_backend.kernels import chaining, launcher

ROWS = 32  # of a tile, which is one block of scales wide


@triton.jit
def _dequantize(
    values,
    scales,
    out,
    height,
    width,
    ROWS_PER_SCALE: tl.constexpr,
    BY_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Multiply one tile of [height width] by its scales in fp32, and round it to the dtype of `out`."""
    chaining.follow_and_lead()
    column_tiles = tl.cdiv(width, COLUMNS)
    column_tile = tl.program_id(0) % column_tiles
    rows = (tl.program_id(0) // column_tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = column_tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    scale_index = rows // ROWS_PER_SCALE
    if BY_BLOCK:
        scale_index = scale_index * column_tiles + column_tile
    row_scales = tl.load(scales + scale_index, rows < height)
    inside = (rows < height) & (columns < width)
    tile = tl.load(values + rows * width + columns, inside)
    tl.store(out + rows * width + columns, tile.to(tl.float32) * row_scales, inside)


def dequantize(values: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return e4m3 `values` [N K] times their `scales`, which are [N], [N K/128] or [N/128 K/128], in `dtype`."""
    height, width = values.shape
    out = values.new_empty((height, width), dtype=dtype)
    launcher.run(
        _dequantize,
        (ceil_div(height, ROWS) * ceil_div(width, BLOCK),),
        values.contiguous(),
        scales.contiguous(),
        out,
        height,
        width,
        ROWS_PER_SCALE=1 if len(scales) == height else BLOCK,
        BY_BLOCK=scales.dim() == 2,
        ROWS=ROWS,
        COLUMNS=BLOCK,
        **chaining.early(),
    )
    return out
