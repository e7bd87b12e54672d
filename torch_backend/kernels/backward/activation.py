# mypy: disable-error-code="no-untyped-def"
"""The activations' gradients, in fp32 and rounded once. Each is the gate times a sigmoid."""

import torch
import triton
import triton.language as tl

from samesum.core.model.spec import CLAMPED, GELU_TANH, SILU
from samesum.core.numerics.constants import GELU, GELU_SLOPE, to_exponent
from samesum.core.numerics.formats import ceil_div
from samesum.torch_backend.kernels import chaining, launcher
from samesum.torch_backend.kernels.activation import TILE
from samesum.torch_backend.kernels.functions import exp2

_GELU, _SLOPE = tl.constexpr(GELU), tl.constexpr(GELU_SLOPE)


@triton.jit
def _glu_backward(grads, x, out, width, factor, alpha, limit, TILE: tl.constexpr):
    """With no `factor` it is GELU."""
    chaining.follow_and_lead()
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    places, inside = 2 * row * width + columns, columns < width
    grad = tl.load(grads + row * width + columns, inside).to(tl.float32)
    given_gate, given_up = (
        tl.load(x + places, inside).to(tl.float32),
        tl.load(x + places + width, inside).to(tl.float32),
    )
    gate, up = given_gate, given_up
    if limit is not None:
        gate = tl.minimum(gate, limit, tl.PropagateNan.ALL)
        up = tl.maximum(tl.minimum(up, limit, tl.PropagateNan.ALL), -limit, tl.PropagateNan.ALL) + 1.0
    if factor is None:
        exponent, inner = gate * (gate * gate * _GELU[0] + _GELU[1]), gate * gate * _SLOPE[0] + _SLOPE[1]
    else:
        exponent, inner = gate * factor, alpha
    sigmoid = tl.div_rn(1.0, 1.0 + exp2(exponent, False))
    of_gate, of_up = grad * up * (sigmoid * (1.0 + gate * (1.0 - sigmoid) * inner)), grad * (gate * sigmoid)
    if limit is not None:
        of_gate, of_up = tl.where(given_gate > limit, 0.0, of_gate), tl.where(tl.abs(given_up) > limit, 0.0, of_up)
    tl.store(out + places, of_gate, inside)
    tl.store(out + places + width, of_up, inside)


def glu_backward(grad: torch.Tensor, x: torch.Tensor, kind: str, alpha: float, limit: float) -> torch.Tensor:
    out, width, alpha = x.new_empty(x.shape), grad.shape[-1], 1.0 if kind == SILU else alpha
    launcher.run(
        _glu_backward, (x.shape[:-1].numel(), ceil_div(width, TILE)), grad.contiguous(), x.contiguous(), out, width,
        None if kind == GELU_TANH else to_exponent(alpha), alpha, limit if kind == CLAMPED else None, TILE,
        **chaining.early(),
    )  # fmt: skip
    return out
