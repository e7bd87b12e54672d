"""The sum of a shared expert and the routed ones."""

import torch
from torch import Tensor

from samesum.torch_backend.ops.functions import pairwise_sum, sigmoid
from samesum.torch_backend.ops.gradients import Backward, Gradients
from samesum.torch_backend.ops.library import define, triton_form

# Adds two tensors, and rounds once. It is an op of ours so that the passes can find it.
plus = define(
    "plus(Tensor x, Tensor y) -> Tensor",
    cpu=torch.add,
    fake=lambda x, y: x.new_empty(x.shape),
    backward=Backward(lambda grad: {"x": grad, "y": grad}),
)


def _gated_plus(x: Tensor, y: Tensor, logits: Tensor) -> Tensor:
    return (x.float() + y.float() * sigmoid(logits)).to(x.dtype).contiguous()


def _gated_plus_backward(grad: Tensor, y: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    factors = sigmoid(logits)
    grad_y = (grad.float() * factors).to(y.dtype).contiguous()
    grad_logits = pairwise_sum(grad.float() * y.float()) * (factors * (1 - factors))
    return grad_y, grad_logits


# Takes the gradient of `gated_plus`' result, and gives that of y and the fp32 one of the logits.
gated_plus_backward = define(
    "gated_plus_backward(Tensor grad, Tensor y, Tensor logits) -> (Tensor grad_y, Tensor grad_logits)",
    cpu=_gated_plus_backward,
    cuda=triton_form("backward.sigmoid_gates", "gated_plus_backward"),
    fake=lambda grad, y, logits: (y.new_empty(y.shape), logits.new_empty(logits.shape)),
)


def _gated_backward(grad: Tensor, y: Tensor, logits: Tensor) -> Gradients:
    grad_y, grad_logits = gated_plus_backward(grad, y, logits)
    return {"x": grad, "y": grad_y, "logits": grad_logits}


# Computes x + y * sigmoid(logits) in fp32, and rounds once. x and y are [T D], and the logits are fp32 [T 1].
gated_plus = define(
    "gated_plus(Tensor x, Tensor y, Tensor logits) -> Tensor",
    cpu=_gated_plus,
    cuda=triton_form("sigmoid_gates", "gated_plus"),
    fake=lambda x, y, logits: x.new_empty(x.shape),
    backward=Backward(_gated_backward),
)
