"""A matmul whose K is cut into chains, which meet pairwise."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from samesum.core.numerics import trees
from samesum.core.numerics.trees import Sum
from samesum.torch_backend.comm.distributed import add_in_order
from samesum.torch_backend.ops.library import define, triton_form
from samesum.torch_backend.ops.matmuls.logits import exact_product


def on_cpu(x: Tensor, weight: Tensor, bias: Tensor | None, borders: Sequence[int]) -> Tensor:
    leaves = x.new_full((len(borders) - 1, *x.shape[:-1], len(weight)), -0.0, dtype=torch.float32)
    for leaf, (start, stop) in zip(leaves, pairwise(borders), strict=True):
        if stop > start:
            leaf.copy_(exact_product(x[..., start:stop], weight[:, start:stop]))
    return join_leaves(leaves, bias, x.dtype)


def join_leaves(leaves: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    if bias is not None:
        leaves[0] += bias
    return add_in_order(leaves.to(dtype), Sum(trees.pairwise(len(leaves)), narrow=True))


def product_like(x: Tensor, weight: Tensor, *factors: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=factors[3] if len(factors) > 3 else None)


# [... K], [N K] -> [... N], with a chain between each two of 2, 3, 5 or 9 `borders`.
linear = define(
    "linear(Tensor x, Tensor weight, Tensor? bias, int[] borders) -> Tensor",
    cpu=on_cpu,
    cuda=triton_form("matmul", "linear"),
    fake=product_like,
)
library_linear = define(
    "library_linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor", cpu=torch.nn.functional.linear, fake=product_like
)
