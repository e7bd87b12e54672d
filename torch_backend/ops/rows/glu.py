"""The MLP's other activations, as `ActivationSpec` describes them, and the gradient of all."""

import torch
from torch import Tensor

from samesum.core.model.spec import CLAMPED, SILU
from samesum.core.numerics.constants import GELU, GELU_SLOPE, to_exponent
from samesum.torch_backend.ops.functions import exp2
from samesum.torch_backend.ops.gradients import Rule
from samesum.torch_backend.ops.library import define, triton_form


def on_cpu(x: Tensor, kind: str, alpha: float, limit: float) -> Tensor:
    gate, up = x.float().contiguous().tensor_split(2, dim=-1)
    if kind == CLAMPED:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit) + 1
    exponent = gate * (to_exponent(alpha) if kind == CLAMPED else gate * gate * GELU[0] + GELU[1])
    return (gate / (1 + exp2(exponent)) * up).to(x.dtype)


def _backward(grad: Tensor, x: Tensor, kind: str, alpha: float, limit: float) -> Tensor:
    """Each is the gate times a sigmoid. As in PyTorch, a value at its limit still has a gradient."""
    wide, (gate, up) = grad.float(), x.float().tensor_split(2, dim=-1)
    is_cut = torch.cat([gate > limit, up.abs() > limit], dim=-1) if kind == CLAMPED else None
    if kind == CLAMPED:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit) + 1
    factor: Tensor | float = to_exponent(inner := 1.0 if kind == SILU else alpha)
    if kind not in (SILU, CLAMPED):
        factor, inner = gate * gate * GELU[0] + GELU[1], gate * gate * GELU_SLOPE[0] + GELU_SLOPE[1]  # type: ignore[assignment]
    sigmoid = torch.ones_like(gate) / (1 + exp2(gate * factor))
    slope = sigmoid * (1 + gate * (1 - sigmoid) * inner)
    both = torch.cat([wide * up * slope, wide * (gate * sigmoid)], dim=-1).to(x.dtype)
    return both if is_cut is None else both.masked_fill_(is_cut, 0.0)


# [... F], [... 2F] -> [... 2F]
glu_backward = define(
    "glu_backward(Tensor grad, Tensor x, str kind, float alpha, float limit) -> Tensor",
    cpu=_backward,
    cuda=triton_form("backward.activation", "glu_backward"),
    fake=lambda _, x, *__: x.new_empty(x.shape),
)
# [... 2F], the gate first -> [... F]
glu = define(
    "glu(Tensor x, str kind, float alpha, float limit) -> Tensor",
    cpu=on_cpu,
    cuda=triton_form("activation", "glu"),
    fake=lambda x, *_: x.new_empty((*x.shape[:-1], x.shape[-1] // 2)),
    backward=Rule(lambda _, *given: given, lambda _, *given: (glu_backward(*given),)),
)
