"""The experts' local ops. `expert_ops` has their shapes."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from samesum.core.numerics.constants import LOG2_E
from samesum.torch_backend.cpu.functions import exp2, pairwise_sum
from samesum.torch_backend.cpu.layers import join_leaves, linear
from samesum.torch_backend.cpu.scaled import scaled_linear


def route(logits: Tensor, real: Tensor, chosen: int, normalised: bool, scale: float) -> Tensor:
    ids = logits.sort(dim=1, descending=True, stable=True).indices[:, :chosen].sort(dim=1).values
    terms = exp2((logits - logits.amax(1, keepdim=True)) * LOG2_E)
    taken = terms.gather(1, ids)
    total = pairwise_sum(torch.zeros_like(terms).scatter_(1, ids, taken) if normalised else terms)
    weights = taken / total.expand_as(taken) * scale
    return torch.cat([ids.int().masked_fill_(real[:, None] == 0, -1), weights.view(torch.int32)], dim=1)


def sort_pairs(routes: Tensor, first: int, count: int) -> tuple[Tensor, Tensor]:
    ids = routes[:, : routes.shape[1] // 2] - first
    ours = (ids >= 0) & (ids < count)
    places = torch.full_like(ids, -1)
    places[ours] = ids[ours].argsort(stable=True).argsort().int()
    return places, torch.bincount(ids[ours] + 1, minlength=max(count, 1) + 1).cumsum(0).int()


def spread(x: Tensor, places: Tensor, most: int) -> Tensor:
    out, ours = x.new_empty((len(x) * most, x.shape[1])).zero_(), places >= 0
    out[places[ours]] = x[ours.nonzero()[:, 0]]
    return out


def grouped_linear(x: Tensor, bounds: Tensor, weight: Tensor, scales: Tensor | None, dtype: torch.dtype) -> Tensor:
    experts = len(bounds) - 1
    out, borders = x.new_zeros((len(x), len(weight) // experts), dtype=dtype), [0, weight.shape[1]]
    for expert, (start, stop) in enumerate(pairwise(bounds.tolist())):
        if stop > start:
            factors = (x[start:stop], weight.chunk(experts)[expert], None, borders)
            out[start:stop] = (
                linear(*factors) if scales is None else scaled_linear(*factors, scales.chunk(experts)[expert], dtype)
            )
    return out


def sum_experts(outputs: Tensor, places: Tensor, routes: Tensor, borders: Sequence[int]) -> Tensor:
    ids, weights = routes.tensor_split(2, dim=1)
    leaves = torch.full((len(borders) - 1, len(routes), outputs.shape[1]), -0.0)
    leaf_of = torch.bucketize(ids.contiguous(), torch.tensor(borders), right=True) - 1
    for slot in range(places.shape[1]):
        tokens = (places[:, slot] >= 0).nonzero()[:, 0]
        terms = outputs[places[tokens, slot]].float() * weights[tokens, slot, None].view(torch.float32)
        leaves[leaf_of[tokens, slot], tokens] += terms
    return join_leaves(leaves, None, outputs.dtype)
