"""Adds a token's weighted outputs in ascending id, leaf by leaf."""

from collections.abc import Sequence

import torch
from torch import Tensor

from samesum.torch_backend.ops.functions import pairwise_sum
from samesum.torch_backend.ops.library import define, triton_form
from samesum.torch_backend.ops.matmuls.linear import join_leaves


def on_cpu(outputs: Tensor, places: Tensor, routes: Tensor, borders: Sequence[int]) -> Tensor:
    ids, weights = routes.tensor_split(2, dim=1)
    leaves = torch.full((len(borders) - 1, len(routes), outputs.shape[1]), -0.0, dtype=torch.float32)
    leaf_of = torch.bucketize(ids.contiguous(), torch.tensor(borders), right=True) - 1
    for slot in range(places.shape[1]):
        tokens = (places[:, slot] >= 0).nonzero()[:, 0]
        terms = outputs[places[tokens, slot]].float() * weights[tokens, slot, None].view(torch.float32)
        leaves[leaf_of[tokens, slot], tokens] += terms
    return join_leaves(leaves, None, outputs.dtype)


# [P D] -> partial [T D], over the leaves between these `borders` of expert ids
sum_experts = define(
    "sum_experts(Tensor outputs, Tensor places, Tensor routes, int[] borders) -> Tensor",
    cpu=on_cpu,
    cuda=triton_form("experts", "sum_experts"),
    fake=lambda outputs, places, *_: outputs.new_empty((places.shape[0], outputs.shape[1])),
)


def _backward(grad: Tensor, outputs: Tensor, places: Tensor, routes: Tensor) -> tuple[Tensor, Tensor]:
    of_outputs, of_weights = torch.zeros_like(outputs), grad.new_zeros(places.shape, dtype=torch.float32)
    ours, weights = places >= 0, routes[:, places.shape[1] :].view(torch.float32)
    arrived = grad[ours.nonzero()[:, 0]].float()
    of_outputs[places[ours]] = (arrived * weights[ours][:, None]).to(grad.dtype)
    of_weights[ours] = pairwise_sum(arrived * outputs[places[ours]].float())[:, 0]
    return of_outputs, of_weights


# [T D] -> the gradients of the outputs [P D], and of the weights, fp32 [T k], with 0 for another rank's
sum_experts_backward = define(
    "sum_experts_backward(Tensor grad, Tensor outputs, Tensor places, Tensor routes) -> (Tensor, Tensor)",
    cpu=_backward,
    cuda=triton_form("backward.experts", "sum_experts_backward"),
    fake=lambda _, x, places, __: (x.new_empty(x.shape), x.new_empty(places.shape, dtype=torch.float32)),
)
