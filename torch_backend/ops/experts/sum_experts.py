"""Adds a token's weighted outputs in ascending order of the experts, leaf by leaf."""

from collections.abc import Sequence

import torch
from torch import Tensor

from samesum.torch_backend.ops.functions import pairwise_sum
from samesum.torch_backend.ops.gradients import Backward, Gradients
from samesum.torch_backend.ops.library import define, triton_form
from samesum.torch_backend.ops.matmuls.products import join_leaves


def _sum_experts(outputs: Tensor, places: Tensor, routes: Tensor, borders: Sequence[int]) -> Tensor:
    ids, weights = routes.tensor_split(2, dim=1)
    leaves = torch.full((len(borders) - 1, len(routes), outputs.shape[1]), -0.0, dtype=torch.float32)
    leaf_of_choice = torch.bucketize(ids.contiguous(), torch.tensor(borders), right=True) - 1
    for choice in range(places.shape[1]):
        tokens = (places[:, choice] >= 0).nonzero()[:, 0]
        terms = outputs[places[tokens, choice]].float() * weights[tokens, choice, None].view(torch.float32)
        leaves[leaf_of_choice[tokens, choice], tokens] += terms
    return join_leaves(leaves, None, outputs.dtype)


def _sum_experts_backward(grad: Tensor, outputs: Tensor, places: Tensor, routes: Tensor) -> tuple[Tensor, Tensor]:
    is_local = places >= 0
    weights = routes[:, places.shape[1] :].view(torch.float32)
    grad_by_pair = grad[is_local.nonzero()[:, 0]].float()
    grad_outputs = torch.zeros_like(outputs)
    grad_outputs[places[is_local]] = (grad_by_pair * weights[is_local][:, None]).to(grad.dtype)
    grad_weights = grad.new_zeros(places.shape, dtype=torch.float32)
    grad_weights[is_local] = pairwise_sum(grad_by_pair * outputs[places[is_local]].float())[:, 0]
    return grad_outputs, grad_weights


def _gradients_like(grad: Tensor, outputs: Tensor, places: Tensor, routes: Tensor) -> tuple[Tensor, Tensor]:
    return outputs.new_empty(outputs.shape), outputs.new_empty(places.shape, dtype=torch.float32)


# Takes [T D], and gives the gradients of the outputs [P D] and of the weights, fp32 [T k].
# The weight of another rank's expert gets 0.
sum_experts_backward = define(
    "sum_experts_backward(Tensor grad, Tensor outputs, Tensor places, Tensor routes) "
    "-> (Tensor grad_outputs, Tensor grad_weights)",
    cpu=_sum_experts_backward,
    cuda=triton_form("backward.experts", "sum_experts_backward"),
    fake=_gradients_like,
)


def _backward(grad: Tensor, outputs: Tensor, places: Tensor, routes: Tensor) -> Gradients:
    grad_outputs, grad_weights = sum_experts_backward(grad, outputs, places, routes)
    return {"outputs": grad_outputs, "weights": grad_weights}


# Sums the sorted outputs [P D] into a partial [T D], over the leaves between these `borders` of expert ids.
# `weights` is the result of `route_weights`, which gets the gradient of the weights in `routes`.
sum_experts = define(
    "sum_experts(Tensor outputs, Tensor places, Tensor routes, int[] borders) -> Tensor",
    cpu=_sum_experts,
    cuda=triton_form("experts", "sum_experts"),
    fake=lambda outputs, places, *_: outputs.new_empty((places.shape[0], outputs.shape[1])),
    backward=Backward(_backward, "Tensor? weights=None"),
)
