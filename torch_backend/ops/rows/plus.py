"""The sum of a shared expert and the routed ones."""

import torch

from samesum.torch_backend.ops.gradients import Rule
from samesum.torch_backend.ops.library import define

# Rounded once
plus = define(
    "plus(Tensor x, Tensor y) -> Tensor",
    cpu=torch.add,
    fake=lambda x, _: x.new_empty(x.shape),
    backward=Rule(lambda *_: (), lambda _, grad: (grad, grad)),
)
