# mypy: disable-error-code="no-untyped-def"
"""The gradients of the gated activations. Each of those is gate * sigmoid(f(gate)) * up, for its own f."""

import torch
import triton
import triton.language as tl

from samesum.core.model.spec import CLAMPED, GELU_TANH, SILU
from samesum.core.numerics.constants import GELU, GELU_SLOPE, to_exponent
from samesum.core.numerics.formats import ceil_div
from samesum.torch_backend.kernels import chaining, launcher
from samesum.torch_backend.kernels.activation import TILE
from samesum.torch_backend.kernels.functions import exp2

_GELU = tl.constexpr(GELU)
_GELU_SLOPE = tl.constexpr(GELU_SLOPE)


@triton.jit
def _glu_backward(grads, x, grad_x, width, exponent_factor, alpha, limit, TILE: tl.constexpr):
    """Compute the gradients of a tile of one row's gate and up projection in fp32, and round each once.

    With an `exponent_factor`, f is alpha * gate. Without one it is GELU's cubic. A value that `limit` clamps gets 0.
    """
    chaining.follow_and_lead()
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    offsets = 2 * row * width + columns
    inside = columns < width
    grad = tl.load(grads + row * width + columns, inside).to(tl.float32)
    raw_gate = tl.load(x + offsets, inside).to(tl.float32)
    raw_up = tl.load(x + offsets + width, inside).to(tl.float32)

    # Repeat the forward pass. `slope` is the derivative of f.
    gate, up = raw_gate, raw_up
    if limit is not None:
        gate = tl.minimum(gate, limit, tl.PropagateNan.ALL)
        up = tl.maximum(tl.minimum(up, limit, tl.PropagateNan.ALL), -limit, tl.PropagateNan.ALL) + 1.0
    if exponent_factor is None:
        exponent = gate * (gate * gate * _GELU[0] + _GELU[1])
        slope = gate * gate * _GELU_SLOPE[0] + _GELU_SLOPE[1]
    else:
        exponent = gate * exponent_factor
        slope = alpha
    sigmoid = tl.div_rn(1.0, 1.0 + exp2(exponent, False))

    grad_gate = grad * up * (sigmoid * (1.0 + gate * (1.0 - sigmoid) * slope))
    grad_up = grad * (gate * sigmoid)
    if limit is not None:
        grad_gate = tl.where(raw_gate > limit, 0.0, grad_gate)
        grad_up = tl.where(tl.abs(raw_up) > limit, 0.0, grad_up)
    tl.store(grad_x + offsets, grad_gate, inside)
    tl.store(grad_x + offsets + width, grad_up, inside)


def glu_backward(grad: torch.Tensor, x: torch.Tensor, kind: str, alpha: float, limit: float) -> torch.Tensor:
    """Return the gradient of `x` [... 2F], the gate and then the up projection, from `grad` [... F].

    `alpha` and `limit` matter only to the clamped kind.
    """
    grad_x = x.new_empty(x.shape)
    width = grad.shape[-1]
    if kind == SILU:
        alpha = 1.0
    exponent_factor = None if kind == GELU_TANH else to_exponent(alpha)
    launcher.run(
        _glu_backward,
        (x.shape[:-1].numel(), ceil_div(width, TILE)),
        grad.contiguous(),
        x.contiguous(),
        grad_x,
        width,
        exponent_factor,
        alpha,
        limit if kind == CLAMPED else None,
        TILE,
        **chaining.early(),
    )
    return grad_x
