# mypy: disable-error-code="no-untyped-def"
"""The activations, as gate / (1 + 2^exponent) * up in fp32, rounded once. And the logits' soft cap."""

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
def _otherwise_gated(gate, up, factor, limit):
    """Clamped if there is a `limit`, and otherwise GELU."""
    wide, other = gate.to(tl.float32), up.to(tl.float32)
    if limit is not None:
        wide = tl.minimum(wide, limit, tl.PropagateNan.ALL)
        other = tl.maximum(tl.minimum(other, limit, tl.PropagateNan.ALL), -limit, tl.PropagateNan.ALL) + 1.0
        exponent = wide * factor
    else:
        exponent = wide * (wide * wide * _GELU[0] + _GELU[1])
    return (tl.div_rn(wide, 1.0 + exp2(exponent, False)) * other).to(gate.dtype)


@triton.jit
def _swiglu(x, out, width, factor, limit, TILE: tl.constexpr):
    chaining.follow_and_lead()
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    gate = tl.load(x + 2 * row * width + columns, columns < width)
    up = tl.load(x + (2 * row + 1) * width + columns, columns < width)
    values = gated(gate, up) if factor is None else _otherwise_gated(gate, up, factor, limit)
    tl.store(out + row * width + columns, values, columns < width)


@triton.jit
def capped(logits, factor, cap):
    return (tl.div_rn(2.0, 1.0 + exp2(logits * factor, False)) - 1.0) * cap


@triton.jit
def _soft_cap(logits, out, count, factor, cap, TILE: tl.constexpr):
    chaining.follow_and_lead()
    index = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    tl.store(out + index, capped(tl.load(logits + index, index < count), factor, cap), index < count)


def swiglu(x: torch.Tensor, factor: float | None = None, limit: float | None = None) -> torch.Tensor:
    width = x.shape[-1] // 2
    out = x.new_empty((*x.shape[:-1], width))
    grid = (x.shape[:-1].numel(), ceil_div(width, TILE))
    launcher.run(_swiglu, grid, x.contiguous(), out, width, factor, limit, TILE, **chaining.early())
    return out


def glu(x: torch.Tensor, kind: str, alpha: float, limit: float) -> torch.Tensor:
    return swiglu(x, to_exponent(alpha), limit if kind == CLAMPED else None)


def soft_cap(logits: torch.Tensor, cap: float) -> torch.Tensor:
    out, count = logits.new_empty(logits.shape), logits.numel()
    arguments = (logits.contiguous(), out, count, to_exponent(2 / cap), cap, TILE)
    launcher.run(_soft_cap, (ceil_div(count, TILE),), *arguments, **chaining.early())
    return out
