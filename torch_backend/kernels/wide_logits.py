# mypy: disable-error-code="no-untyped-def"
"""16-bit rows times a float32 weight, on the tensor cores.

The weight is cut into three terms of the rows' dtype, which in bf16 lose nothing. Each has its own chain, and the
chains are added in fp32 from the least up. One chain of fp32 FMAs would take longer than all the rest of a layer.
"""

import torch
import triton
import triton.language as tl

from samesum.core.numerics.formats import ceil_div
from samesum.torch_backend.kernels import chaining, launcher


@triton.jit(do_not_specialize=["m"])
def _wide_logits(x, weight, out, m, n, k, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr):
    chaining.follow_and_lead()
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    columns, zeros = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :], tl.zeros((ROWS, COLUMNS), tl.float32)
    high, middle, low = zeros, zeros, zeros
    for first in tl.range(0, k, DEPTH, num_stages=4):
        depth = first + tl.arange(0, DEPTH)
        own = tl.load(x + rows * k + depth[None, :], (rows < m) & (depth[None, :] < k), other=0)
        whole = tl.load(weight + columns * k + depth[:, None], (columns < n) & (depth[:, None] < k), other=0)
        rest = whole - whole.to(own.dtype).to(tl.float32)
        high = tl.dot(own, whole.to(own.dtype), high)
        middle = tl.dot(own, rest.to(own.dtype), middle)
        low = tl.dot(own, (rest - rest.to(own.dtype).to(tl.float32)).to(own.dtype), low)
    tl.store(out + rows * n + columns, low + middle + high, (rows < m) & (columns < n))


def wide_logits(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    (m, k), n = x.shape, len(weight)
    rows, columns, depth, warps = (16, 8, 128, 1) if m <= 512 else (64, 64, 64, 4)  # cutting takes the time
    out = x.new_empty((m, n), dtype=torch.float32)
    launcher.run(
        _wide_logits, (ceil_div(m, rows), ceil_div(n, columns)), x.contiguous(), weight.contiguous(), out, m, n, k,
        rows, columns, depth, num_warps=warps, **chaining.early(),
    )  # fmt: skip
    return out
