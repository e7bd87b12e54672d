# mypy: disable-error-code="no-untyped-def"
"""gate / (1 + e^-gate) * up in fp32, rounded once."""

import torch
import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from samesum.core.numerics.formats import ceil_div
from samesum.torch_backend.kernels import chaining, launcher
from samesum.torch_backend.kernels.functions import LOG2_E, exp2

TILE = 1024


@triton.jit
def _quotient(gate, divisor):
    """`tl.div_rn` without its branch, which keeps a thread's divisions from overlapping. The divisor is 1 to 2^127.

    A test holds that the two agree for every 16-bit gate.
    """
    ptx: tl.constexpr = "rcp.approx.ftz.f32 $0, $1;"
    inverse = tl.inline_asm_elementwise(ptx, "=f,f", [divisor * 0.25], tl.float32, is_pure=True, pack=1) * 0.25
    inverse = tl.fma(inverse, tl.fma(divisor * -1.0, inverse, 1.0), inverse)
    rough = gate * inverse
    rest = tl.fma(divisor * -1.0, rough, gate)
    return tl.where(tl.abs(rest) > 0, tl.fma(rest, inverse, rough), rough)


@triton.jit
def gated(gate, up):
    """In the dtype."""
    wide = gate.to(tl.float32)
    divisor = 1.0 + exp2(wide * -LOG2_E, False)
    silu = _quotient(wide, divisor) if gate.dtype != tl.float32 and cuda_capability_geq(9) else tl.div_rn(wide, divisor)
    return (silu * up.to(tl.float32)).to(gate.dtype)


@triton.jit
def _swiglu(x, out, width, TILE: tl.constexpr):
    chaining.follow_and_lead()
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    gate = tl.load(x + 2 * row * width + columns, columns < width)
    up = tl.load(x + (2 * row + 1) * width + columns, columns < width)
    tl.store(out + row * width + columns, gated(gate, up), columns < width)


def swiglu(x: torch.Tensor) -> torch.Tensor:
    width = x.shape[-1] // 2
    out = x.new_empty((*x.shape[:-1], width))
    grid = (x.shape[:-1].numel(), ceil_div(width, TILE))
    launcher.run(_swiglu, grid, x.contiguous(), out, width, TILE, **chaining.early())
    return out
