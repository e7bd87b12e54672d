"""A multiplier of the model."""

import torch

from samesum.torch_backend.ops.library import define

# x times an fp32 number, rounded once
times = define(
    "times(Tensor x, float factor) -> Tensor",
    cpu=lambda x, factor: (x.float() * factor).to(x.dtype),
    cuda=torch.mul,
    fake=lambda x, _: x.new_empty(x.shape),
)
