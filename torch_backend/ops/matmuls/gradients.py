"""The two matmuls of a projection's backward pass."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad

from samesum.core.numerics.constants import GRADIENT_COLUMNS
from samesum.torch_backend.ops.library import define, triton_form
from samesum.torch_backend.ops.matmuls.linear import linear
from samesum.torch_backend.ops.matmuls.logits import WEIGHT_TILE, exact_product

_in_place_of_copies = triton_form("backward.matmul", "linear_in_parts")


def _transposed_like(weights: Sequence[Tensor], groups: int, dtype: torch.dtype) -> Tensor:
    return weights[0].new_empty((groups * weights[0].shape[1], sum(map(len, weights)) // groups), dtype=dtype)


def _transposed(weights: Sequence[Tensor], groups: int, dtype: torch.dtype) -> Tensor:
    parts = [x.to(dtype).unflatten(0, (groups, len(x) // groups)).mT for x in weights]
    return torch.cat(parts, dim=2).flatten(0, 1).contiguous()


# Each [groups * N, K] -> [groups * K, all N] of `dtype`
transposed = define(
    "transposed(Tensor[] weights, int groups, ScalarType dtype) -> Tensor",
    cpu=_transposed,
    cuda=triton_form("backward.matmul", "transposed"),
    fake=_transposed_like,
)


def by_leaf(x: Tensor, cuts: Sequence[int], leaves: int) -> tuple[Tensor, list[int]]:
    """The columns of x as the chains take them, and the chains' borders. See `input_gradient`."""
    parts = [list(pairwise(cuts[first : first + leaves + 1])) for first in range(0, len(cuts) - 1, leaves)]
    pieces = [
        [pad(x[:, start:stop], (0, (start - stop) % GRADIENT_COLUMNS)) for start, stop in own]
        for own in zip(*parts, strict=True)
    ]
    borders = accumulate((sum(piece.shape[1] for piece in own) for own in pieces), initial=0)
    return torch.cat([piece for own in pieces for piece in own], dim=1), list(borders)


def _input_gradient(grad: Tensor, weights: Sequence[Tensor], cuts: Sequence[int], leaves: int) -> Tensor:
    weight = transposed(weights, 1, grad.dtype)
    if len(cuts) == leaves + 1:
        return linear(grad, weight, None, cuts)
    if grad.is_cuda and (out := _in_place_of_copies(grad, weight, cuts, leaves)) is not None:
        return out
    (grad, borders), (weight, _) = by_leaf(grad, cuts, leaves), by_leaf(weight, cuts, leaves)
    return linear(grad, weight, None, borders)


# [T N], and weights that make [N K] -> [T K]. `cuts` cut N into parts, such as the gate and the up projection, and each
# of those into `leaves`. A leaf's chain takes its piece of each part in turn, padded with zeros.
input_gradient = define(
    "input_gradient(Tensor grad, Tensor[] weights, int[] cuts, int leaves) -> Tensor",
    cpu=_input_gradient,
    fake=lambda grad, weights, *_: grad.new_empty((grad.shape[0], weights[0].shape[1])),
)


def _weight_gradient(grad: Tensor, x: Tensor, bounds: Tensor | None, dtype: torch.dtype) -> Tensor:
    borders = [0, len(x)] if bounds is None else bounds.tolist()
    out = x.new_zeros((len(borders) - 1, grad.shape[1], x.shape[1]), dtype=dtype)
    for own, (start, stop) in zip(out, pairwise(borders), strict=True):
        if stop > start and own.numel():
            wide, rows = x[start:stop].T.double(), max(WEIGHT_TILE // (stop - start), 256)
            for part, columns in zip(own.split(rows), grad[start:stop].T.split(rows), strict=True):
                part.copy_(exact_product(columns, wide))
    return out.flatten(0, 1)


def _weights_like(grad: Tensor, x: Tensor, bounds: Tensor | None, dtype: torch.dtype) -> Tensor:
    return x.new_empty(((1 if bounds is None else len(bounds) - 1) * grad.shape[1], x.shape[1]), dtype=dtype)


# [T N], [T K] -> [groups * N, K]: one chain over the rows between each two `bounds`, or over all
weight_gradient = define(
    "weight_gradient(Tensor grad, Tensor x, Tensor? bounds, ScalarType dtype) -> Tensor",
    cpu=_weight_gradient,
    cuda=triton_form("backward.matmul", "weight_gradient"),
    fake=_weights_like,
)
