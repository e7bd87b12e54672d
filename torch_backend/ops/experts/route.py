"""Chooses each token's experts."""

import torch
from torch import Tensor

from samesum.core.numerics.constants import LEAST_SIGMOID_SUM, LOG2_E
from samesum.torch_backend.ops.functions import exp2, pairwise_sum
from samesum.torch_backend.ops.library import define, triton_form


def _best(scores: Tensor, count: int) -> Tensor:
    return scores.sort(dim=1, descending=True, stable=True).indices[:, :count]


def _in_best_groups(scores: Tensor, groups: int, chosen: int, terms: int) -> Tensor:
    grouped = scores.unflatten(1, (groups, -1))
    kept = _best(grouped.topk(terms).values.sum(2), chosen)[:, :, None].expand(-1, -1, grouped.shape[2])
    return torch.full_like(grouped, -torch.inf).scatter_(1, kept, grouped.gather(1, kept)).flatten(1)


def _choose(
    logits: Tensor, chosen: int, normalised: bool, bias: Tensor | None, groups: int, chosen_groups: int
) -> tuple[Tensor, Tensor]:
    """The ids [T k], and every expert's share [T E]."""
    if bias is None:
        scores, terms = logits, exp2((logits - logits.amax(1, keepdim=True)) * LOG2_E)
    else:
        terms = torch.ones_like(logits) / (1 + exp2(logits * -LOG2_E))
        scores = terms + bias
    if groups > 1:
        scores = _in_best_groups(scores, groups, chosen_groups, 1 if bias is None else 2)
    ids = _best(scores, chosen).sort(dim=1).values
    taken = terms.gather(1, ids)
    total = pairwise_sum(torch.zeros_like(terms).scatter_(1, ids, taken) if normalised else terms)
    if bias is not None:
        total = total + LEAST_SIGMOID_SUM if normalised else torch.ones_like(total)
    return ids, terms / total.expand_as(terms)


def on_cpu(
    logits: Tensor, real: Tensor, chosen: int, normalised: bool, scale: float,
    bias: Tensor | None = None, groups: int = 1, chosen_groups: int = 1,
) -> Tensor:  # fmt: skip
    ids, shares = _choose(logits, chosen, normalised, bias, groups, chosen_groups)
    weights = shares.gather(1, ids) * scale
    return torch.cat([ids.int().masked_fill_(real[:, None] == 0, -1), weights.view(torch.int32)], dim=1)


# fp32 [T E] -> routes, as `RouterSpec` says. With an fp32 `bias` the scores are sigmoids. A row where `real` is 0 goes
# to no expert.
route = define(
    "route(Tensor logits, Tensor real, int chosen, bool normalised, float scale, Tensor? bias=None, int groups=1, "
    "int chosen_groups=1) -> Tensor",
    cpu=on_cpu,
    cuda=triton_form("routing", "route"),
    fake=lambda logits, _, chosen, *__: logits.new_empty((logits.shape[0], 2 * chosen), dtype=torch.int32),
)


def _backward(
    grad: Tensor, logits: Tensor, dtype: torch.dtype, chosen: int, normalised: bool, scale: float, bias: Tensor | None,
    *groups: int,
) -> Tensor:  # fmt: skip
    ids, shares = _choose(logits, chosen, normalised, bias, *groups)
    scaled = torch.zeros_like(logits).scatter_(1, ids, grad * scale)
    if normalised:
        shares = torch.zeros_like(shares).scatter_(1, ids, shares.gather(1, ids))
    if normalised or bias is None:
        scaled = scaled - pairwise_sum(shares * scaled)
    return ((shares if bias is None else shares / (1 + exp2(logits * LOG2_E))) * scaled).to(dtype)


# The gradient of the chosen experts' weights, fp32 [T k] -> that of the logits, in `dtype`
route_backward = define(
    "route_backward(Tensor grad, Tensor logits, ScalarType dtype, int chosen, bool normalised, float scale, "
    "Tensor? bias, int groups, int chosen_groups) -> Tensor",
    cpu=_backward,
    cuda=triton_form("backward.experts", "route_backward"),
    fake=lambda _, logits, dtype, *__: logits.new_empty(logits.shape, dtype=dtype),
)
