# mypy: disable-error-code="no-untyped-def"
"""Multiplies 16-bit rows by a float32 weight, on the tensor cores.

The weight is cut into three terms of the rows' dtype, which in bf16 lose nothing. Each has its own chain, and the
chains are added in fp32 from the least up. One chain of fp32 FMAs would take longer than all the rest of a layer.
"""

import torch
import triton
import triton.language as tl

from samesum.core.numerics.formats import ceil_div
from samesum.torch_backend.kernels import chaining, launcher, lora_chain
from samesum.torch_backend.lora import LoraTerm


@triton.jit(do_not_specialize=["m"])
def _wide_logits(
    x,
    weight,
    out,
    lora,
    m,
    n,
    k,
    HAS_LORA: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """Store one fp32 tile of x w^T as (low + middle) + high, where each is a chain over K with one term of w.

    An adapter's chain goes on from that sum.
    """
    DTYPE: tl.constexpr = x.dtype.element_ty
    chaining.follow_and_lead()
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    high = tl.zeros((ROWS, COLUMNS), tl.float32)
    middle = tl.zeros((ROWS, COLUMNS), tl.float32)
    low = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in tl.range(0, k, DEPTH, num_stages=4):
        inputs = start + tl.arange(0, DEPTH)
        x_tile = tl.load(x + rows * k + inputs[None, :], (rows < m) & (inputs[None, :] < k), other=0)
        w_tile = tl.load(weight + columns * k + inputs[:, None], (columns < n) & (inputs[:, None] < k), other=0)
        w_high = w_tile.to(DTYPE)
        remainder = w_tile - w_high.to(tl.float32)
        high = tl.dot(x_tile, w_high, high)
        w_middle = remainder.to(DTYPE)
        middle = tl.dot(x_tile, w_middle, middle)
        w_low = (remainder - w_middle.to(tl.float32)).to(DTYPE)
        low = tl.dot(x_tile, w_low, low)
    if not HAS_LORA:
        tl.store(out + rows * n + columns, low + middle + high, (rows < m) & (columns < n))
    else:
        tile_rows = lora_chain.tile_rows(lora, tl.program_id(0) * ROWS + tl.arange(0, ROWS), m)
        first = tl.program_id(1) * COLUMNS
        outputs = first + tl.arange(0, COLUMNS)
        total = lora_chain.continued(low + middle + high, lora, tile_rows, outputs, first, first + COLUMNS - 1, n, 0)
        tl.store(out + rows * n + columns, total, (rows < m) & (columns < n))


def wide_logits(x: torch.Tensor, weight: torch.Tensor, lora: LoraTerm | None = None) -> torch.Tensor:
    """Multiply 16-bit x [T K] by an fp32 weight [N K], giving fp32 [T N]."""
    m, k = x.shape
    n = weight.shape[0]
    # Cutting the weight takes most of the time, so for few rows it is spread over many small blocks.
    rows, columns, depth, warps = (16, 8, 128, 1) if m <= 512 else (64, 64, 64, 4)
    out = x.new_empty((m, n), dtype=torch.float32)
    launcher.run(
        _wide_logits,
        (ceil_div(m, rows), ceil_div(n, columns)),
        x.contiguous(),
        weight.contiguous(),
        out,
        None if lora is None else lora_chain.kernel_term(lora),
        m,
        n,
        k,
        lora is not None,
        rows,
        columns,
        depth,
        num_warps=warps,
        **chaining.early(),
    )
    return out
