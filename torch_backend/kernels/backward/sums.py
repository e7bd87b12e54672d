# mypy: disable-error-code="no-untyped-def, assignment"
"""Sums over tokens in fp32: pairwise within a block of rows, and the blocks from left to right, starting at +0."""

import torch
import triton
import triton.language as tl

from samesum.core.numerics.formats import ceil_div, next_power_of_two
from samesum.torch_backend.kernels import chaining, launcher

ELEMENTS = 8192  # whose loads are in flight together


@triton.jit
def pairwise_rows(x):
    """[2^k, n] -> [1, n], neighbours level by level."""
    for _ in tl.static_range(8):
        if x.shape[0] > 1:
            x = tl.sum(tl.reshape(x, (x.shape[0] // 2, 2, x.shape[1])), axis=1)
    return x


@triton.jit(do_not_specialize=["count"])
def _sum_rows(x, bounds, out, count, width, BLOCK: tl.constexpr, BLOCKS: tl.constexpr, COLUMNS: tl.constexpr):
    chaining.follow_and_lead()
    group, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    start, stop = 0, count
    if bounds is not None:
        start, stop = tl.load(bounds + group), tl.load(bounds + group + 1)
    total = tl.zeros((1, COLUMNS), tl.float32)
    for first in range(start, stop, BLOCKS * BLOCK):
        blocks = ()
        for block in tl.static_range(BLOCKS):
            rows = (first + block * BLOCK + tl.arange(0, BLOCK)[:, None]).to(tl.int64)
            blocks = blocks + (tl.load(x + rows * width + columns, (rows < stop) & (columns < width), other=0),)
        for block in tl.static_range(BLOCKS):
            total += pairwise_rows(blocks[block].to(tl.float32))
    tl.store(out + group * width + columns, total, columns < width)


def sum_rows(x: torch.Tensor, bounds: torch.Tensor | None, block: int, dtype: torch.dtype) -> torch.Tensor:
    count, width = x.shape
    out = x.new_empty((1 if bounds is None else len(bounds) - 1, width), dtype=dtype)
    columns = min(next_power_of_two(width), 2048 if block == 1 else 32)
    blocks = min(ELEMENTS // (block * columns), 8)
    arguments = (x.contiguous(), bounds, out, count, width, block, blocks, columns)
    launcher.run(_sum_rows, (len(out), ceil_div(width, columns)), *arguments, **chaining.early())
    return out
