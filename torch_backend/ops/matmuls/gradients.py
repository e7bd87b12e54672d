"""The ops of a matmul's backward pass, which give the gradients of its input, its weight and its bias."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from samesum.core.numerics.constants import GRADIENT_ROWS
from samesum.torch_backend.lora import lora_term
from samesum.torch_backend.ops.gradients import Gradients, Wanted
from samesum.torch_backend.ops.library import define, triton_form
from samesum.torch_backend.ops.matmuls.products import (
    LORA_ARGUMENTS,
    WEIGHT_TILE,
    exact_product,
    flat_rows,
    product_in_leaves,
)
from samesum.torch_backend.ops.matmuls.regrouping import regrouped_by_leaf
from samesum.torch_backend.ops.rows.sum_rows import sum_rows

_product_without_transposing = triton_form("backward.matmul", "linear_without_transposing")
_product_without_regrouping = triton_form("backward.matmul", "linear_in_parts")
_transposed_on_gpu = triton_form("backward.matmul", "transposed")


def _transposed(weights: Sequence[Tensor], groups: int, dtype: torch.dtype) -> Tensor:
    by_group = [weight.to(dtype).unflatten(0, (groups, len(weight) // groups)).mT for weight in weights]
    return torch.cat(by_group, dim=2).flatten(0, 1).contiguous()


def _transposed_like(weights: Sequence[Tensor], groups: int, dtype: torch.dtype) -> Tensor:
    outputs = sum(weight.shape[0] for weight in weights) // groups
    return weights[0].new_empty((groups * weights[0].shape[1], outputs), dtype=dtype)


# Transposes each group of each weight [groups*N K], and puts the weights side by side: [groups*K, all N] of `dtype`.
transposed = define(
    "transposed(Tensor[] weights, int groups, ScalarType dtype) -> Tensor",
    cpu=_transposed,
    cuda=_transposed_on_gpu,
    fake=_transposed_like,
)


def _input_gradient(grad: Tensor, weights: Sequence[Tensor], cuts: Sequence[int], leaves: int, *lora: Any) -> Tensor:
    term = lora_term(*lora)
    if grad.is_cuda and (product := _product_without_transposing(grad, weights, cuts, leaves, term)) is not None:
        return product
    weight = (_transposed_on_gpu if grad.is_cuda else _transposed)(weights, 1, grad.dtype)
    if len(cuts) == leaves + 1:  # there is one projection, so each leaf's columns are already together
        return product_in_leaves(grad, weight, None, cuts, term)
    if grad.is_cuda and (product := _product_without_regrouping(grad, weight, cuts, leaves, term)) is not None:
        return product
    grad, borders = regrouped_by_leaf(grad, cuts, leaves)
    weight, _ = regrouped_by_leaf(weight, cuts, leaves)
    return product_in_leaves(grad, weight, None, borders, term)


# Multiplies [T N] by weights that together are [N K], into [T K]. `cuts` divide N into projections, such as the gate
# and the up projection, and each of those into `leaves`. A leaf's chain takes its piece of each projection in turn,
# padded with zeros, and goes on over an adapter's term as in `linear`. The leaves meet pairwise. If there
# are several projections, the last cut may leave out the last columns.
input_gradient = define(
    f"input_gradient(Tensor grad, Tensor[] weights, int[] cuts, int leaves, {LORA_ARGUMENTS}) -> Tensor",
    cpu=_input_gradient,
    fake=lambda grad, weights, *_: grad.new_empty((grad.shape[0], weights[0].shape[1])),
)


def _weight_gradient(grad: Tensor, x: Tensor, bounds: Tensor | None, dtype: torch.dtype) -> Tensor:
    borders = [0, len(x)] if bounds is None else bounds.tolist()
    out = x.new_zeros((len(borders) - 1, grad.shape[1], x.shape[1]), dtype=dtype)
    for grad_weight, (start, stop) in zip(out, pairwise(borders), strict=True):
        if stop > start and grad_weight.numel():
            inputs = x[start:stop].T.double()
            rows_at_once = max(WEIGHT_TILE // (stop - start), 256)
            grad_columns = grad[start:stop].T.split(rows_at_once)
            for rows, columns in zip(grad_weight.split(rows_at_once), grad_columns, strict=True):
                rows.copy_(exact_product(columns, inputs))
    return out.flatten(0, 1)


def _weight_gradient_like(grad: Tensor, x: Tensor, bounds: Tensor | None, dtype: torch.dtype) -> Tensor:
    groups = 1 if bounds is None else len(bounds) - 1
    return x.new_empty((groups * grad.shape[1], x.shape[1]), dtype=dtype)


# Multiplies [T N] and [T K] into [groups*N K]. A group is one chain over the rows between two `bounds`, or over all.
weight_gradient = define(
    "weight_gradient(Tensor grad, Tensor x, Tensor? bounds, ScalarType dtype) -> Tensor",
    cpu=_weight_gradient,
    cuda=triton_form("backward.matmul", "weight_gradient"),
    fake=_weight_gradient_like,
)


def bias_gradient(grad: Tensor, dtype: torch.dtype, bounds: Tensor | None = None) -> Tensor:
    """Sum [... N] over its rows, into [groups*N]. The groups are those of `weight_gradient`."""
    return sum_rows(flat_rows(grad), bounds=bounds, block=GRADIENT_ROWS, dtype=dtype).flatten()


def parameter_gradients(grad: Tensor, x: Tensor | None, wanted: Wanted, bounds: Tensor | None = None) -> Gradients:
    """Return those that are wanted of the gradients of a matmul's `weight` and `bias`."""
    gradients = {}
    if "weight" in wanted:
        assert x is not None
        gradients["weight"] = weight_gradient(flat_rows(grad), flat_rows(x), bounds=bounds, dtype=wanted["weight"])
    if "bias" in wanted:
        gradients["bias"] = bias_gradient(grad, wanted["bias"], bounds)
    return gradients
