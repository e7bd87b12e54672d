"""cap tanh(x / cap), with tanh y = 2 / (1 + e^-2y) - 1."""

import torch
from torch import Tensor

from samesum.core.numerics.constants import to_exponent
from samesum.torch_backend.ops.functions import exp2
from samesum.torch_backend.ops.gradients import Rule
from samesum.torch_backend.ops.library import define, triton_form


def on_cpu(logits: Tensor, cap: float) -> Tensor:
    return (torch.full_like(logits, 2) / (1 + exp2(logits * to_exponent(2 / cap))) - 1) * cap


def backward_on_cpu(grad: Tensor, capped: Tensor, cap: float) -> Tensor:
    tanh = capped / torch.full_like(capped, cap)
    return grad * (1 - tanh * tanh)


soft_cap_backward = define(
    "soft_cap_backward(Tensor grad, Tensor capped, float cap) -> Tensor",
    cpu=backward_on_cpu,
    fake=lambda grad, *_: torch.empty_like(grad),
)
# In fp32.
soft_cap = define(
    "soft_cap(Tensor logits, float cap) -> Tensor",
    cpu=on_cpu,
    cuda=triton_form("activation", "soft_cap"),
    fake=lambda logits, _: logits.new_empty(logits.shape),
    backward=Rule(lambda capped, _, cap: (capped, cap), lambda _, *given: (soft_cap_backward(*given),)),
)
