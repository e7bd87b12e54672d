"""Attention's gradients. The weights are computed again, from each row's largest score and sum.

dQ is a chain over the keys. dK and dV are a chain over a leaf's query heads, and within each over the queries. Both
count their blocks from the start of the sequence. The scale multiplies a finished chain.

In a `PrefixTree`, dQ takes the keys of the row's path. dK and dV take the key's own branch and then each later one
whose path holds the key, and each branch starts a new group of 16.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from samesum.core.model.shards import kv_copies
from samesum.core.numerics.constants import LN_2, LOG2_E, fp32
from samesum.core.numerics.formats import dtype_name
from samesum.core.numerics.versions import softmax_power
from samesum.core.training.prefix_tree import PrefixTree
from samesum.torch_backend.ops.functions import log, pairwise_sum
from samesum.torch_backend.ops.library import define, triton_form
from samesum.torch_backend.ops.softmax_attention.softmax import unrounded_weights, visible

SCORES_AT_ONCE = 1 << 16  # so many stay in the processor's cache


def log_sums_and_deltas(grad: Tensor, heads: Tensor, sums: Tensor) -> tuple[Tensor, Tensor]:
    """Return the base-2 log of each row's softmax sum, and its result's dot product with its gradient: both [T H 1]."""
    return sums[..., :1] + log(sums[..., 1:]) * LOG2_E, pairwise_sum(grad.float() * heads.float())


def _chains_of_one_kv_head(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    log_sums: Tensor,
    deltas: Tensor,
    scale: float,
    power: str,
    window: int | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return a branch's dQ, and its terms of its path's dK and dV, for one copy of a KV head, in float64 and unscaled.

    `grad` and `q` are [heads T d], for the last T of the path's L positions, and `k` and `v` are [L d]. `log_sums` and
    `deltas` are [heads T 1]: the base-2 log of a row's softmax sum, and the dot product of its result with that
    result's gradient.
    """
    dtype = q.dtype
    grad, q, k, v = (x.double() for x in (grad, q, k, v))
    dq, dk, dv = map(torch.zeros_like, (q, k, v))
    rows_at_once = max(SCORES_AT_ONCE // q.shape[:2].numel(), 16)
    start = len(k) - q.shape[1]
    for first in range(start, len(k), rows_at_once):
        stop = min(first + rows_at_once, len(k))
        rows = slice(first - start, stop - start)
        keys = slice(max(first + 1 - (window or stop), 0), stop)
        is_visible = visible(torch.arange(keys.start, stop), torch.arange(first, stop)[:, None], window)
        dots = (q[:, rows] @ k[keys].T).float()
        weights = unrounded_weights(dots, scale, log_sums[:, rows], power).where(is_visible, 0.0)
        grad_weights = (grad[:, rows] @ v[keys].T).float()
        grad_scores = (weights * (grad_weights - deltas[:, rows])).to(dtype).double()
        dq[:, rows] = grad_scores @ k[keys]
        dk[keys] += grad_scores.flatten(0, 1).T @ q[:, rows].flatten(0, 1)
        dv[keys] += weights.to(dtype).double().flatten(0, 1).T @ grad[:, rows].flatten(0, 1)
    return dq, dk, dv


def _gradients_like(
    grad: Tensor,
    q: Tensor,
    cache: Tensor,
    heads: Tensor,
    sums: Tensor,
    host_extents: Tensor,
    head_borders: Sequence[int],
    heads_per_kv: int,
    *_: object,
) -> Tensor:
    return q.new_empty((q.shape[0], q.shape[1] + 2 * len(kv_copies(head_borders, heads_per_kv)), q.shape[2]))


def _attention_backward(
    grad: Tensor,
    q: Tensor,
    cache: Tensor,
    heads: Tensor,
    sums: Tensor,
    host_extents: Tensor,
    head_borders: Sequence[int],
    heads_per_kv: int,
    scale: float,
    version: int,
    window: int | None,
    value_size: int | None = None,
) -> Tensor:
    copies = kv_copies(head_borders, heads_per_kv)
    out = _gradients_like(grad, q, cache, heads, sums, host_extents, head_borders, heads_per_kv)
    dq, dk, dv = out.split([q.shape[1], len(copies), len(copies)], dim=1)
    natural_scale = fp32(scale * LN_2)
    log_sums, deltas = log_sums_and_deltas(grad, heads, sums)

    tree = PrefixTree.of_extents(host_extents.tolist())
    branches = list(zip(tree.first_rows, tree.lengths, tree.paths(), tree.page_paths(), strict=True))
    for index, copy in enumerate(copies):
        query_heads = slice(copy.first - head_borders[0], copy.stop - head_borders[0])
        dk_sums, dv_sums = q.new_zeros((2, len(q), q.shape[2]), dtype=torch.float64)
        for first_row, length, path, pages in branches:
            if not length:
                continue
            rows = slice(first_row, first_row + length)
            k, v = cache[torch.from_numpy(pages), :, copy.kv_head].transpose(0, 1).flatten(1, 2)[:, : len(path)]
            copy_dq, copy_dk, copy_dv = _chains_of_one_kv_head(
                grad[rows, query_heads].transpose(0, 1),
                q[rows, query_heads].transpose(0, 1),
                k,
                v,
                log_sums=log_sums[rows, query_heads].transpose(0, 1),
                deltas=deltas[rows, query_heads].transpose(0, 1),
                scale=scale,
                power=softmax_power(dtype_name(q.dtype), version),
                window=window,
            )
            dq[rows, query_heads] = (copy_dq.float() + 0.0).transpose(0, 1) * natural_scale
            dk_sums.index_add_(0, torch.from_numpy(path), copy_dk)
            dv_sums.index_add_(0, torch.from_numpy(path), copy_dv)
        dk[:, index] = (dk_sums.float() + 0.0) * natural_scale
        dv[:, index] = dv_sums.float() + 0.0
    return out


# Takes the gradient of `heads` [T H d], for whole sequences or a tree's branches on consecutive pages. It gives
# [T (H + 2 copies) d]: dQ, and dK and dV for each of `kv_copies(head_borders, heads_per_kv)`. The arguments are those
# of `attention`. A `value_size` promises that the later columns of the values and of `grad` are zeros.
attention_backward = define(
    "attention_backward(Tensor grad, Tensor q, Tensor cache, Tensor heads, Tensor sums, Tensor host_extents, "
    "int[] head_borders, int heads_per_kv, float scale, int version, int? window, int? value_size=None) -> Tensor",
    cpu=_attention_backward,
    cuda=triton_form("backward.attention", "attention_backward"),
    fake=_gradients_like,
)
