"""Sorts a rank's (token, expert) pairs by expert."""

import torch
from torch import Tensor

from samesum.torch_backend.ops.library import define, triton_form


def on_cpu(routes: Tensor, first: int, count: int) -> tuple[Tensor, Tensor]:
    ids = routes[:, : routes.shape[1] // 2] - first
    ours = (ids >= 0) & (ids < count)
    places = torch.full_like(ids, -1)
    places[ours] = ids[ours].argsort(stable=True).argsort().int()
    return places, torch.bincount(ids[ours] + 1, minlength=max(count, 1) + 1).cumsum(0).int()


# -> places and bounds, for the `count` experts from `first` on. With none, `bounds` has one that is empty.
sort_pairs = define(
    "sort_pairs(Tensor routes, int first, int count) -> (Tensor, Tensor)",
    cpu=on_cpu,
    cuda=triton_form("routing", "sort_pairs"),
    fake=lambda routes, _, count: (
        routes.new_empty((routes.shape[0], routes.shape[1] // 2)),
        routes.new_empty(max(count, 1) + 1),
    ),
)
