"""The gated activations of an MLP, as `ActivationSpec` describes them. Each is gate * sigmoid(...) * up, in fp32."""

import torch
from torch import Tensor

from samesum.core.model.spec import CLAMPED, SILU
from samesum.core.numerics.constants import GELU, GELU_SLOPE, LOG2_E, to_exponent
from samesum.torch_backend.ops.functions import exp2
from samesum.torch_backend.ops.gradients import Backward, Gradients
from samesum.torch_backend.ops.library import define, triton_form


def _gate_and_up(x: Tensor, kind: str, limit: float) -> tuple[Tensor, Tensor]:
    """Split [... 2F] into its fp32 halves, and clamp them if the activation does."""
    gate, up = x.float().contiguous().tensor_split(2, dim=-1)
    if kind == CLAMPED:
        return gate.clamp(max=limit), up.clamp(-limit, limit) + 1
    return gate, up


def _exponent_factor(gate: Tensor, kind: str, alpha: float) -> Tensor | float:
    """Return the factor f for which the activation's sigmoid is 1 / (1 + 2^(gate * f))."""
    if kind == SILU:
        return -LOG2_E
    return to_exponent(alpha) if kind == CLAMPED else gate * gate * GELU[0] + GELU[1]


def _glu(x: Tensor, kind: str, alpha: float, limit: float) -> Tensor:
    gate, up = _gate_and_up(x, kind, limit)
    return (gate / (1 + exp2(gate * _exponent_factor(gate, kind, alpha))) * up).to(x.dtype)


def _half_like(x: Tensor, *_: object) -> Tensor:
    return x.new_empty((*x.shape[:-1], x.shape[-1] // 2))


def _glu_backward(grad: Tensor, x: Tensor, kind: str, alpha: float, limit: float) -> Tensor:
    gate, up = _gate_and_up(x, kind, limit)
    sigmoid = torch.ones_like(gate) / (1 + exp2(gate * _exponent_factor(gate, kind, alpha)))
    inner_slope: Tensor | float = 1.0 if kind == SILU else alpha  # of the sigmoid's argument
    if kind not in (SILU, CLAMPED):
        inner_slope = gate * gate * GELU_SLOPE[0] + GELU_SLOPE[1]
    slope = sigmoid * (1 + gate * (1 - sigmoid) * inner_slope)
    wide_grad = grad.float()
    grad_gate_up = torch.cat([wide_grad * up * slope, wide_grad * (gate * sigmoid)], dim=-1).to(x.dtype)
    if kind == CLAMPED:  # as in PyTorch, a value that equals its limit still has a gradient
        raw_gate, raw_up = x.float().tensor_split(2, dim=-1)
        grad_gate_up.masked_fill_(torch.cat([raw_gate > limit, raw_up.abs() > limit], dim=-1), 0.0)
    return grad_gate_up


# Takes the gradient [... F] of any activation's result and its input [... 2F], and gives the input's gradient.
glu_backward = define(
    "glu_backward(Tensor grad, Tensor x, str kind, float alpha, float limit) -> Tensor",
    cpu=_glu_backward,
    cuda=triton_form("backward.activation", "glu_backward"),
    fake=lambda grad, x, *_: x.new_empty(x.shape),
)


def _backward(grad: Tensor, x: Tensor, kind: str, alpha: float, limit: float) -> Gradients:
    return {"x": glu_backward(grad, x, kind=kind, alpha=alpha, limit=limit)}


# Turns [... 2F], with the gate first, into silu(gate) * up, [... F].
swiglu = define(
    "swiglu(Tensor x) -> Tensor",
    cpu=lambda x: _glu(x, SILU, alpha=1.0, limit=0.0),
    cuda=triton_form("activation", "swiglu"),
    fake=_half_like,
    backward=Backward(lambda grad, x: _backward(grad, x, SILU, alpha=1.0, limit=0.0)),
)
# The same for the other kinds of activation.
glu = define(
    "glu(Tensor x, str kind, float alpha, float limit) -> Tensor",
    cpu=_glu,
    cuda=triton_form("activation", "glu"),
    fake=_half_like,
    backward=Backward(_backward),
)


def activate(x: Tensor, kind: str, alpha: float, limit: float) -> Tensor:
    """Apply an activation of any kind. SwiGLU has an op of its own, which the passes can join to a matmul."""
    return swiglu(x) if kind == SILU else glu(x, kind=kind, alpha=alpha, limit=limit)
