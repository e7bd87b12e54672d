"""Copies each token to its sorted rows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from samesum.torch_backend.ops.collectives.all_reduce import finish_leaf_sum
from samesum.torch_backend.ops.experts.sum_experts import sum_experts
from samesum.torch_backend.ops.gradients import Backward, Gradients
from samesum.torch_backend.ops.library import define, triton_form

_BITS_OF_ONE = 0x3F800000  # in fp32


def _spread(x: Tensor, places: Tensor, rows_per_token: int) -> Tensor:
    out = x.new_empty((len(x) * rows_per_token, x.shape[1])).zero_()
    is_local = places >= 0
    out[places[is_local]] = x[is_local.nonzero()[:, 0]]
    return out


def _backward(grad: Tensor, places: Tensor, routes: Tensor, borders: Sequence[int], group: str) -> Gradients:
    """Add a token's rows in the order of the experts' outputs, with weights of 1."""
    unweighted = torch.cat([routes[:, : places.shape[1]], torch.full_like(places, _BITS_OF_ONE)], dim=1)
    return {"x": finish_leaf_sum(sum_experts(grad, places, unweighted, borders), group)}


# Copies [T W] to the sorted rows [T*rows_per_token W], where a token has at most `rows_per_token` pairs on this rank.
# `routes` and `borders` are those of `sum_experts`, and `group` names the ranks that hold the other experts.
spread = define(
    "spread(Tensor x, Tensor places, int rows_per_token) -> Tensor",
    cpu=_spread,
    cuda=triton_form("routing", "spread"),
    fake=lambda x, places, rows_per_token: x.new_empty((x.shape[0] * rows_per_token, x.shape[1])),
    backward=Backward(_backward, 'Tensor? routes=None, int[]? borders=None, str group=""'),
)
