"""The sum of a shared expert and the routed ones."""

import torch

from samesum.torch_backend.ops.gradients import Backward
from samesum.torch_backend.ops.library import define

# Adds two tensors, and rounds once. It is an op of ours so that the passes can find it.
plus = define(
    "plus(Tensor x, Tensor y) -> Tensor",
    cpu=torch.add,
    fake=lambda x, y: x.new_empty(x.shape),
    backward=Backward(lambda grad: {"x": grad, "y": grad}),
)
