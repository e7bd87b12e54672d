# mypy: disable-error-code="no-untyped-def, assignment"
"""Sums over tokens in fp32: pairwise within a block of rows, and the blocks from left to right, starting at +0."""

import torch
import triton
import triton.language as tl

from samesum.core.numerics.constants import GRADIENT_ROWS
from samesum.core.numerics.formats import ceil_div
from samesum.torch_backend.kernels import chaining, launcher

# From so many rows on, a first launch sums all blocks side by side. One program would wait for each load in turn.
MIN_ROWS_IN_TWO_LAUNCHES = 4 * GRADIENT_ROWS
_BLOCK_COLUMNS = 128  # of a program in that launch


@triton.jit
def pairwise_rows(x):
    """Sum the rows of [2^k n] to [1 n], by adding neighbours level by level. It takes at most 256 rows."""
    for _ in tl.static_range(8):
        if x.shape[0] > 1:
            x = tl.sum(tl.reshape(x, (x.shape[0] // 2, 2, x.shape[1])), axis=1)
    return x


@triton.jit
def _block_sum(pointers, rows_left, WIDTH: tl.constexpr, FIRST: tl.constexpr, ROWS: tl.constexpr):
    """Load `ROWS` rows from row `FIRST` of `pointers` on, and sum them pairwise. Those from `rows_left` on are zero.

    A thread has its columns to itself, so the tree needs no exchange.
    """
    if ROWS == 1:
        return tl.load(pointers + FIRST * WIDTH, rows_left > FIRST, other=0).to(tl.float32)
    else:
        left = _block_sum(pointers, rows_left, WIDTH, FIRST, ROWS // 2)
        right = _block_sum(pointers, rows_left, WIDTH, FIRST + ROWS // 2, ROWS // 2)
        return left + right


@triton.jit(do_not_specialize=["rows"])
def _sum_rows(
    x, bounds, out, rows, WIDTH: tl.constexpr, BLOCK: tl.constexpr, UNROLL: tl.constexpr, COLUMNS: tl.constexpr
):
    """Sum `COLUMNS` columns of one group's rows in the module's order, and round the total once."""
    chaining.follow_and_lead()
    group = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    start, stop = 0, rows
    if bounds is not None:
        start = tl.load(bounds + group)
        stop = tl.load(bounds + group + 1)
    total = tl.zeros((COLUMNS,), tl.float32)
    for first in range(start, stop, UNROLL * BLOCK):
        pointers = x + tl.cast(first, tl.int64) * WIDTH + columns
        rows_left = tl.where(columns < WIDTH, stop - first, 0)
        for block in tl.static_range(UNROLL):
            total += _block_sum(pointers, rows_left, WIDTH, block * BLOCK, BLOCK)
    tl.store(out + group * WIDTH + columns, total, columns < WIDTH)


@triton.jit(do_not_specialize=["rows"])
def _sum_each_block(x, out, rows, WIDTH: tl.constexpr, BLOCK: tl.constexpr, COLUMNS: tl.constexpr):
    """Store the fp32 pairwise sum of `COLUMNS` columns of one block of rows."""
    chaining.follow_and_lead()
    block = tl.program_id(0)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    pointers = x + block.to(tl.int64) * BLOCK * WIDTH + columns
    rows_left = tl.where(columns < WIDTH, rows - block * BLOCK, 0)
    total = _block_sum(pointers, rows_left, WIDTH, 0, BLOCK)
    tl.store(out + block.to(tl.int64) * WIDTH + columns, total, columns < WIDTH)


def _block_sums(x: torch.Tensor, block: int) -> torch.Tensor:
    """Return the pairwise sum of each `block` rows of `x` [T n], as fp32 [blocks n]."""
    rows, width = x.shape
    out = x.new_empty((ceil_div(rows, block), width), dtype=torch.float32)
    grid = (len(out), ceil_div(width, _BLOCK_COLUMNS))
    launcher.run(_sum_each_block, grid, x.contiguous(), out, rows, width, block, _BLOCK_COLUMNS, **chaining.early())
    return out


def sum_rows(x: torch.Tensor, bounds: torch.Tensor | None, block: int, dtype: torch.dtype) -> torch.Tensor:
    """Sum the rows of `x` [T n] in blocks of `block`, and return [groups n] of `dtype`.

    A group is the rows between two neighbours in `bounds` [groups + 1]. Without `bounds` all rows are one group.
    """
    if bounds is None and block > 1 and len(x) >= MIN_ROWS_IN_TWO_LAUNCHES:
        return sum_rows(_block_sums(x, block), None, 1, dtype)
    rows, width = x.shape
    groups = 1 if bounds is None else len(bounds) - 1
    out = x.new_empty((groups, width), dtype=dtype)
    if bounds is not None and block < GRADIENT_ROWS:  # Many short groups take wide tiles.
        unroll = max(4 // block, 1)
        columns = 1024
        warps = 4
    else:  # A long one takes narrow tiles, with many rows' loads in flight.
        unroll = max(GRADIENT_ROWS // block, 1)
        columns = 32
        warps = 1
    x = x.contiguous()
    grid = (groups, ceil_div(width, columns))
    launcher.run(
        _sum_rows, grid, x, bounds, out, rows, width, block, unroll, columns, num_warps=warps, **chaining.early()
    )
    return out
