# mypy: disable-error-code="no-untyped-def, assignment"
"""Sums over tokens in fp32: pairwise within a block of rows, and the blocks from left to right, starting at +0."""

import torch
import triton
import triton.language as tl

from samesum.core.numerics.constants import GRADIENT_ROWS
from samesum.core.numerics.formats import ceil_div
from samesum.torch_backend.kernels import chaining, launcher


@triton.jit
def pairwise_rows(x):
    """[2^k, n] -> [1, n], neighbours level by level."""
    for _ in tl.static_range(8):
        if x.shape[0] > 1:
            x = tl.sum(tl.reshape(x, (x.shape[0] // 2, 2, x.shape[1])), axis=1)
    return x


@triton.jit
def _block_sum(starts, left, WIDTH: tl.constexpr, FIRST: tl.constexpr, ROWS: tl.constexpr):
    """Of the rows that are `left`. A thread has its columns to itself, so the tree needs no exchange."""
    if ROWS == 1:
        return tl.load(starts + FIRST * WIDTH, left > FIRST, other=0).to(tl.float32)
    else:
        earlier = _block_sum(starts, left, WIDTH, FIRST, ROWS // 2)
        return earlier + _block_sum(starts, left, WIDTH, FIRST + ROWS // 2, ROWS // 2)


@triton.jit(do_not_specialize=["count"])
def _sum_rows(
    x, bounds, out, count, WIDTH: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr, COLUMNS: tl.constexpr
):
    chaining.follow_and_lead()
    group, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    start, stop = 0, count
    if bounds is not None:
        start, stop = tl.load(bounds + group), tl.load(bounds + group + 1)
    total = tl.zeros((COLUMNS,), tl.float32)
    for first in range(start, stop, BLOCKS * BLOCK):
        starts, left = x + tl.cast(first, tl.int64) * WIDTH + columns, tl.where(columns < WIDTH, stop - first, 0)
        for block in tl.static_range(BLOCKS):
            total += _block_sum(starts, left, WIDTH, block * BLOCK, BLOCK)
    tl.store(out + group * WIDTH + columns, total, columns < WIDTH)


def sum_rows(x: torch.Tensor, bounds: torch.Tensor | None, block: int, dtype: torch.dtype) -> torch.Tensor:
    """Many short groups take wide tiles. A long one takes narrow ones, with many rows' loads in flight."""
    count, width = x.shape
    out = x.new_empty((1 if bounds is None else len(bounds) - 1, width), dtype=dtype)
    blocks, columns, warps = (max(GRADIENT_ROWS // block, 1), 32, 1)
    if bounds is not None and block < GRADIENT_ROWS:
        blocks, columns, warps = max(4 // block, 1), 1024, 4
    arguments = (x.contiguous(), bounds, out, count, width, block, blocks, columns)
    launcher.run(_sum_rows, (len(out), ceil_div(width, columns)), *arguments, num_warps=warps, **chaining.early())
    return out
