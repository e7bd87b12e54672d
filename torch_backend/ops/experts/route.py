"""Chooses each token's experts, and their weights."""

import torch
from torch import Tensor

from samesum.core.numerics.constants import LEAST_SIGMOID_SUM, LOG2_E
from samesum.torch_backend.ops.collectives.all_reduce import finish_wide_sum
from samesum.torch_backend.ops.functions import exp2, pairwise_sum
from samesum.torch_backend.ops.gradients import Backward, Gradients
from samesum.torch_backend.ops.library import define, triton_form


def _best(scores: Tensor, count: int) -> Tensor:
    """Return the indices of each row's `count` best scores. Among equals, the lowest index wins."""
    return scores.sort(dim=1, descending=True, stable=True).indices[:, :count]


def _in_best_groups(scores: Tensor, groups: int, chosen_groups: int, terms: int) -> Tensor:
    """Set the scores outside the best groups to -inf. A group's score is the sum of its best `terms`."""
    grouped = scores.unflatten(1, (groups, -1))
    kept = _best(grouped.topk(terms).values.sum(2), chosen_groups)[:, :, None].expand(-1, -1, grouped.shape[2])
    return torch.full_like(grouped, -torch.inf).scatter_(1, kept, grouped.gather(1, kept)).flatten(1)


def _choose(
    logits: Tensor, chosen: int, normalised: bool, bias: Tensor | None, groups: int, chosen_groups: int
) -> tuple[Tensor, Tensor]:
    """Return the chosen experts' ids [T k] in ascending order, and every expert's share [T E]."""
    if bias is None:
        terms = exp2((logits - logits.amax(1, keepdim=True)) * LOG2_E)
        scores = logits
    else:
        terms = torch.ones_like(logits) / (1 + exp2(logits * -LOG2_E))
        scores = terms + bias
    if groups > 1:
        scores = _in_best_groups(scores, groups, chosen_groups, 1 if bias is None else 2)
    ids = _best(scores, chosen).sort(dim=1).values
    total = pairwise_sum(torch.zeros_like(terms).scatter_(1, ids, terms.gather(1, ids)) if normalised else terms)
    if bias is not None:
        total = total + LEAST_SIGMOID_SUM if normalised else torch.ones_like(total)
    return ids, terms / total.expand_as(terms)


def _route(
    logits: Tensor,
    real: Tensor,
    chosen: int,
    normalised: bool,
    scale: float,
    bias: Tensor | None = None,
    groups: int = 1,
    chosen_groups: int = 1,
) -> Tensor:
    ids, shares = _choose(logits, chosen, normalised, bias, groups, chosen_groups)
    weights = shares.gather(1, ids) * scale
    return torch.cat([ids.int().masked_fill_(real[:, None] == 0, -1), weights.view(torch.int32)], dim=1)


def _routes_like(logits: Tensor, real: Tensor, chosen: int, *_: object) -> Tensor:
    return logits.new_empty((logits.shape[0], 2 * chosen), dtype=torch.int32)


# Turns fp32 logits [T E] into routes, as `RouterSpec` says. With an fp32 `bias`, which only helps to choose, the scores
# are sigmoids. A row where `real` is 0 goes to no expert.
route = define(
    "route(Tensor logits, Tensor real, int chosen, bool normalised, float scale, Tensor? bias=None, int groups=1, "
    "int chosen_groups=1) -> Tensor",
    cpu=_route,
    cuda=triton_form("routing", "route"),
    fake=_routes_like,
)


def _route_backward(
    grad: Tensor,
    logits: Tensor,
    dtype: torch.dtype,
    chosen: int,
    normalised: bool,
    scale: float,
    bias: Tensor | None,
    groups: int,
    chosen_groups: int,
) -> Tensor:
    ids, shares = _choose(logits, chosen, normalised, bias, groups, chosen_groups)
    grad_shares = torch.zeros_like(logits).scatter_(1, ids, grad * scale)
    if normalised:
        shares = torch.zeros_like(shares).scatter_(1, ids, shares.gather(1, ids))
    if normalised or bias is None:  # the shares were divided by their sum
        grad_shares = grad_shares - pairwise_sum(shares * grad_shares)
    slopes = shares if bias is None else shares / (1 + exp2(logits * LOG2_E))
    return (slopes * grad_shares).to(dtype)


# Takes the gradient of the chosen experts' weights, fp32 [T k], and gives that of the logits, in `dtype`.
route_backward = define(
    "route_backward(Tensor grad, Tensor logits, ScalarType dtype, int chosen, bool normalised, float scale, "
    "Tensor? bias, int groups, int chosen_groups) -> Tensor",
    cpu=_route_backward,
    cuda=triton_form("backward.experts", "route_backward"),
    fake=lambda grad, logits, dtype, *_: logits.new_empty(logits.shape, dtype=dtype),
)


def _route_weights(routes: Tensor) -> Tensor:
    return routes[:, routes.shape[1] // 2 :].clone(memory_format=torch.contiguous_format).view(torch.float32)


def _weights_backward(
    grad: Tensor,
    logits: Tensor,
    normalised: bool,
    scale: float,
    bias: Tensor | None,
    groups: int,
    chosen_groups: int,
    group: str,
) -> Gradients:
    grad_logits = route_backward(
        finish_wide_sum(grad, group),  # a rank has the gradients of its own experts' weights, and zeros
        logits,
        dtype=logits.dtype,
        chosen=grad.shape[1],
        normalised=normalised,
        scale=scale,
        bias=bias,
        groups=groups,
        chosen_groups=chosen_groups,
    )
    return {"logits": grad_logits, "bias": None}


# Gives the weights in `routes` as fp32 [T k]. Routes are integers, so this is how autograd gets from the weights back
# to the logits. It takes the arguments that `route` had, and `group` names the ranks that hold the other experts.
route_weights = define(
    "route_weights(Tensor routes) -> Tensor",
    cpu=_route_weights,
    fake=_route_weights,
    backward=Backward(
        _weights_backward,
        "Tensor? logits=None, bool normalised=False, float scale=1.0, Tensor? bias=None, int groups=1, "
        'int chosen_groups=1, str group=""',
    ),
)
