# mypy: disable-error-code="no-untyped-def"
"""The gated activations and the logits' soft cap.

Each activation is gate / (1 + 2^exponent) * up, computed in fp32 and rounded once to the dtype.
"""

import torch
import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from samesum.core.model.spec import CLAMPED
from samesum.core.numerics.constants import GELU, to_exponent
from samesum.core.numerics.formats import ceil_div
from samesum.torch_backend.kernels import chaining, launcher
from samesum.torch_backend.kernels.functions import LOG2_E, exp2

TILE = 1024
_GELU = tl.constexpr(GELU)


@triton.jit
def _branchless_divide(gate, divisor):
    """Compute `tl.div_rn` without its branch, which keeps a thread's divisions from overlapping.

    The divisor must be from 1 to 2^127. A test holds that the two agree for every 16-bit gate.
    """
    ptx: tl.constexpr = "rcp.approx.ftz.f32 $0, $1;"
    # The two factors of 0.25 keep the approximate reciprocal of a large divisor from being flushed to zero.
    inverse = tl.inline_asm_elementwise(ptx, "=f,f", [divisor * 0.25], tl.float32, is_pure=True, pack=1) * 0.25
    inverse = tl.fma(inverse, tl.fma(divisor * -1.0, inverse, 1.0), inverse)  # one step of Newton's method
    estimate = gate * inverse
    remainder = tl.fma(divisor * -1.0, estimate, gate)
    return tl.where(tl.abs(remainder) > 0, tl.fma(remainder, inverse, estimate), estimate)


@triton.jit
def gated(gate, up):
    """Compute SwiGLU, silu(gate) * up, in fp32, and round it once to the gate's dtype."""
    gate_fp32 = gate.to(tl.float32)
    divisor = 1.0 + exp2(gate_fp32 * -LOG2_E, CUBIC=False)
    if gate.dtype != tl.float32 and cuda_capability_geq(9):
        silu = _branchless_divide(gate_fp32, divisor)
    else:
        silu = tl.div_rn(gate_fp32, divisor)
    return (silu * up.to(tl.float32)).to(gate.dtype)


@triton.jit
def _clamped_or_gelu(gate, up, factor, limit):
    """Compute gpt-oss's clamped SwiGLU if there is a `limit`, and otherwise gelu_tanh(gate) * up. Round once."""
    gate_fp32 = gate.to(tl.float32)
    up_fp32 = up.to(tl.float32)
    if limit is not None:
        gate_fp32 = tl.minimum(gate_fp32, limit, tl.PropagateNan.ALL)
        up_fp32 = tl.maximum(tl.minimum(up_fp32, limit, tl.PropagateNan.ALL), -limit, tl.PropagateNan.ALL) + 1.0
        exponent = gate_fp32 * factor
    else:
        exponent = gate_fp32 * (gate_fp32 * gate_fp32 * _GELU[0] + _GELU[1])
    return (tl.div_rn(gate_fp32, 1.0 + exp2(exponent, CUBIC=False)) * up_fp32).to(gate.dtype)


@triton.jit
def _swiglu(x, out, width, factor, limit, TILE: tl.constexpr):
    """Store the activation of one tile of a row. A row of x holds `width` gates, and then as many up projections."""
    chaining.follow_and_lead()
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    gate = tl.load(x + 2 * row * width + columns, columns < width)
    up = tl.load(x + (2 * row + 1) * width + columns, columns < width)
    values = gated(gate, up) if factor is None else _clamped_or_gelu(gate, up, factor, limit)
    tl.store(out + row * width + columns, values, columns < width)


@triton.jit
def capped(logits, factor, cap):
    """Compute cap * tanh(logits / cap) in fp32, with tanh y = 2 / (1 + e^-2y) - 1. `factor` is `to_exponent(2/cap)`."""
    return (tl.div_rn(2.0, 1.0 + exp2(logits * factor, CUBIC=False)) - 1.0) * cap


@triton.jit
def _soft_cap(logits, out, count, factor, cap, TILE: tl.constexpr):
    """Store `capped` of one tile of the flattened logits."""
    chaining.follow_and_lead()
    index = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    tl.store(out + index, capped(tl.load(logits + index, index < count), factor, cap), index < count)


def swiglu(x: torch.Tensor, factor: float | None = None, limit: float | None = None) -> torch.Tensor:
    """Apply SwiGLU to x [... 2F], whose first half is the gate, giving [... F].

    A `factor` selects GELU instead. With a `limit` too, it selects the clamped form, whose exponent is gate * factor.
    """
    width = x.shape[-1] // 2
    out = x.new_empty((*x.shape[:-1], width))
    grid = (x.shape[:-1].numel(), ceil_div(width, TILE))
    launcher.run(_swiglu, grid, x.contiguous(), out, width, factor, limit, TILE, **chaining.early())
    return out


def glu(x: torch.Tensor, kind: str, alpha: float, limit: float) -> torch.Tensor:
    """Apply the activation of this `kind`, clamped or GELU, to x [... 2F], giving [... F]."""
    return swiglu(x, factor=to_exponent(alpha), limit=limit if kind == CLAMPED else None)


def soft_cap(logits: torch.Tensor, cap: float) -> torch.Tensor:
    """Return cap * tanh(logits / cap), for fp32 logits of any shape."""
    out = logits.new_empty(logits.shape)
    count = logits.numel()
    factor = to_exponent(2 / cap)
    grid = (ceil_div(count, TILE),)
    launcher.run(_soft_cap, grid, logits.contiguous(), out, count, factor, cap, TILE, **chaining.early())
    return out
