"""A constant multiplier of the model, such as Gemma's scale of the embedding."""

from typing import Any

import torch
from torch import Tensor

from samesum.torch_backend.ops.gradients import Backward
from samesum.torch_backend.ops.library import define

# Multiplies x by an fp32 number, and rounds once.
times: Any = define(
    "times(Tensor x, float factor) -> Tensor",
    cpu=lambda x, factor: (x.float() * factor).to(x.dtype),
    cuda=torch.mul,
    fake=lambda x, factor: x.new_empty(x.shape),
    backward=Backward(lambda grad, factor: {"x": times(grad, factor)}),
)


def scaled(x: Tensor, factor: float) -> Tensor:
    """Return `times(x, factor)`, with no kernel for a factor of 1."""
    return x if factor == 1 else times(x, factor)
