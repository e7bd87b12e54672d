"""Sorts a rank's (token, expert) pairs by expert."""

import torch
from torch import Tensor

from samesum.torch_backend.ops.library import define, triton_form


def on_cpu(routes: Tensor, first: int, count: int) -> tuple[Tensor, Tensor]:
    """Compute `sort_pairs`."""
    experts = routes[:, : routes.shape[1] // 2] - first
    is_local = (experts >= 0) & (experts < count)
    local_experts = experts[is_local]
    places = torch.full_like(experts, -1)
    places[is_local] = local_experts.argsort(stable=True).argsort().int()  # the inverse of the sorting permutation
    bounds = torch.bincount(local_experts + 1, minlength=max(count, 1) + 1).cumsum(0).int()
    return places, bounds


def _fake(routes: Tensor, first: int, count: int) -> tuple[Tensor, Tensor]:
    places = routes.new_empty((routes.shape[0], routes.shape[1] // 2))
    bounds = routes.new_empty(max(count, 1) + 1)
    return places, bounds


# Sorts the pairs of the `count` experts that start at `first`: routes [T 2k] -> places [T k] and bounds [count+1].
# Each expert's pairs stay in the order of their tokens. If `count` is 0, `bounds` describes one expert with no rows.
sort_pairs = define(
    "sort_pairs(Tensor routes, int first, int count) -> (Tensor places, Tensor bounds)",
    cpu=on_cpu,
    cuda=triton_form("routing", "sort_pairs"),
    fake=_fake,
)
