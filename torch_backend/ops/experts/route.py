"""Chooses each token's experts."""

import torch
from torch import Tensor

from samesum.core.numerics.constants import LOG2_E
from samesum.torch_backend.ops.functions import exp2, pairwise_sum
from samesum.torch_backend.ops.library import define, triton_form


def on_cpu(logits: Tensor, real: Tensor, chosen: int, normalised: bool, scale: float) -> Tensor:
    ids = logits.sort(dim=1, descending=True, stable=True).indices[:, :chosen].sort(dim=1).values
    terms = exp2((logits - logits.amax(1, keepdim=True)) * LOG2_E)
    taken = terms.gather(1, ids)
    total = pairwise_sum(torch.zeros_like(terms).scatter_(1, ids, taken) if normalised else terms)
    weights = taken / total.expand_as(taken) * scale
    return torch.cat([ids.int().masked_fill_(real[:, None] == 0, -1), weights.view(torch.int32)], dim=1)


# fp32 [T E] -> routes. A row where `real` is 0 goes to no expert.
route = define(
    "route(Tensor logits, Tensor real, int chosen, bool normalised, float scale) -> Tensor",
    cpu=on_cpu,
    cuda=triton_form("experts", "route"),
    fake=lambda logits, _, chosen, *__: logits.new_empty((logits.shape[0], 2 * chosen), dtype=torch.int32),
)
