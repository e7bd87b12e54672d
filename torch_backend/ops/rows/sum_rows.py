"""Sums over tokens in a fixed order, for the gradient of a bias, a norm's weight or an embedding."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad

from samesum.torch_backend.ops.functions import pairwise_sum
from samesum.torch_backend.ops.library import define, triton_form


def on_cpu(x: Tensor, bounds: Tensor | None, block: int, dtype: torch.dtype) -> Tensor:
    """Compute `sum_rows`."""
    borders = [0, len(x)] if bounds is None else bounds.tolist()
    out = x.new_zeros((len(borders) - 1, x.shape[1]), dtype=dtype)
    for group, (start, stop) in enumerate(pairwise(borders)):
        if stop <= start:
            continue
        total = x.new_zeros(x.shape[1], dtype=torch.float32)
        for rows in x[start:stop].split(block):
            whole_block = pad(rows.T.float(), (0, block - len(rows)))
            total += pairwise_sum(whole_block)[:, 0]
        out[group] = total
    return out


def _fake(x: Tensor, bounds: Tensor | None, block: int, dtype: torch.dtype) -> Tensor:
    groups = 1 if bounds is None else len(bounds) - 1
    return x.new_empty((groups, x.shape[1]), dtype=dtype)


# Sums each group of rows: [T n] -> `dtype` [groups n]. A group lies between two neighbours in `bounds` [groups+1], and
# without `bounds` all rows are one group. Each `block` of a group's rows is summed pairwise in fp32, the blocks are
# added to +0 from left to right, and the total is rounded once.
sum_rows = define(
    "sum_rows(Tensor x, Tensor? bounds, int block, ScalarType dtype) -> Tensor",
    cpu=on_cpu,
    cuda=triton_form("backward.sums", "sum_rows"),
    fake=_fake,
)
