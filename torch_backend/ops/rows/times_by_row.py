"""A multiplier for each row, such as the queries' scale at each position."""

import torch
from torch import Tensor

from samesum.torch_backend.ops.library import define


def multiply_rows(x: Tensor, factors: Tensor, *, out: Tensor) -> Tensor:
    """Fill `out`, which may be x, with x [T heads d] times `factors` [T]. It multiplies in fp32, and rounds once."""
    return torch.mul(x, factors[:, None, None], out=out)


# Multiplies x [T heads d] by fp32 `factors` [T], and rounds once.
times_by_row = define(
    "times_by_row(Tensor x, Tensor factors) -> Tensor",
    cpu=lambda x, factors: multiply_rows(x, factors, out=x.new_empty(x.shape)),
    fake=lambda x, factors: x.new_empty(x.shape),
)
