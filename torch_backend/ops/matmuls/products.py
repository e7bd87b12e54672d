"""What all matmuls share. On a CPU they have the `exact` arithmetic, which sums a chain in float64."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from samesum.core.numerics import trees
from samesum.core.numerics.trees import Sum
from samesum.torch_backend.comm.distributed import add_in_order
from samesum.torch_backend.ops.library import triton_form

WEIGHT_TILE = 1 << 18  # elements of a weight that are widened at a time, to stay in the processor's cache

_matmul_kernel = triton_form("matmul", "linear")


def exact_product(x: Tensor, weight: Tensor) -> Tensor:
    """Multiply [... K] by a weight [N K] as one chain, into fp32 [... N]. A zero comes out as +0."""
    wide = x.double()
    rows_at_once = max(WEIGHT_TILE // max(weight.shape[1], 1), 64)
    return torch.cat([(wide @ rows.double().T).float() for rows in weight.split(rows_at_once)], dim=-1) + 0.0


def join_leaves(leaves: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Add the bias to the first of the fp32 leaves, round each to `dtype`, and add them pairwise in that dtype."""
    if bias is not None:
        leaves[0] += bias
    return add_in_order(leaves.to(dtype), Sum(trees.pairwise(len(leaves)), narrow=True))


def product_in_leaves(x: Tensor, weight: Tensor, bias: Tensor | None, borders: Sequence[int]) -> Tensor:
    """Multiply [... K] by a weight [N K], with a chain between each two `borders`. An empty chain is -0.0."""
    if x.is_cuda:
        return _matmul_kernel(x, weight, bias, borders)
    leaves = x.new_full((len(borders) - 1, *x.shape[:-1], len(weight)), -0.0, dtype=torch.float32)
    for leaf, (start, stop) in zip(leaves, pairwise(borders), strict=True):
        if stop > start:
            leaf.copy_(exact_product(x[..., start:stop], weight[:, start:stop]))
    return join_leaves(leaves, bias, x.dtype)


def product_like(x: Tensor, weight: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Return an empty tensor with the shape of a product. Its dtype defaults to that of x."""
    return x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=dtype)


def rounded_like(x: Tensor, parameter: Any) -> Any:
    """Round a weight or a bias to the dtype of x. None stays None."""
    return parameter if parameter is None or parameter.dtype == x.dtype else parameter.to(x.dtype)
