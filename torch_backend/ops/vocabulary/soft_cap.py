"""A soft bound on the logits: cap * tanh(x / cap), with tanh y = 2 / (1 + e^-2y) - 1."""

import torch
from torch import Tensor

from samesum.core.numerics.constants import to_exponent
from samesum.torch_backend.ops.functions import exp2
from samesum.torch_backend.ops.gradients import Backward
from samesum.torch_backend.ops.library import define, triton_form
from samesum.torch_backend.ops.rows.times import scaled


def _soft_cap(logits: Tensor, cap: float) -> Tensor:
    return (torch.full_like(logits, 2) / (1 + exp2(logits * to_exponent(2 / cap))) - 1) * cap


def _soft_cap_backward(grad: Tensor, capped: Tensor, cap: float) -> Tensor:
    tanh = capped / torch.full_like(capped, cap)
    return grad * (1 - tanh * tanh)


# Gives the gradient of the logits from that of the capped logits. As an op, its roundings survive a compiler.
soft_cap_backward = define(
    "soft_cap_backward(Tensor grad, Tensor capped, float cap) -> Tensor",
    cpu=_soft_cap_backward,
    fake=lambda grad, capped, cap: torch.empty_like(grad),
)
# Caps fp32 logits.
soft_cap = define(
    "soft_cap(Tensor logits, float cap) -> Tensor",
    cpu=_soft_cap,
    cuda=triton_form("activation", "soft_cap"),
    fake=lambda logits, cap: logits.new_empty(logits.shape),
    backward=Backward(lambda grad, result, cap: {"logits": soft_cap_backward(grad, result, cap)}),
)


def scaled_and_capped(product: Tensor, scale: float, cap: float | None) -> Tensor:
    """Turn the head's product into the model's logits."""
    logits = scaled(product, scale)
    return soft_cap(logits, cap) if cap else logits
