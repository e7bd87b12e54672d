"""A multiplier of the model."""

from typing import Any

import torch

from samesum.torch_backend.ops.gradients import Rule
from samesum.torch_backend.ops.library import define

# x times an fp32 number, rounded once
times: Any = define(
    "times(Tensor x, float factor) -> Tensor",
    cpu=lambda x, factor: (x.float() * factor).to(x.dtype),
    cuda=torch.mul,
    fake=lambda x, _: x.new_empty(x.shape),
    backward=Rule(lambda _, __, factor: (factor,), lambda _, grad, factor: (times(grad, factor),)),
)
