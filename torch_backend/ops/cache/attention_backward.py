"""Attention's gradients. The weights are computed again, from each row's largest score and sum.

dQ is a chain over the keys. dK and dV are a chain over a leaf's query heads, and within each over the queries. Both
count their blocks from the start of the sequence. The scale multiplies a finished chain.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from samesum.core.model.shards import kv_copies
from samesum.core.numerics.constants import LN_2, LOG2_E, fp32
from samesum.core.numerics.formats import dtype_name
from samesum.core.numerics.versions import softmax_power
from samesum.core.scheduling.steps import pages_for
from samesum.torch_backend.ops.cache.attention import raw_weights, visible
from samesum.torch_backend.ops.functions import log, pairwise_sum
from samesum.torch_backend.ops.library import define, triton_form

SCORES = 1 << 16  # at a time, to stay in the cache


def _of_one_copy(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, tops: Tensor, along: Tensor, scale: float, power: str,
    window: int | None,
) -> tuple[Tensor, ...]:  # fmt: skip
    """[heads L d] twice, [L d] twice, and [heads L 1] twice -> the chains of dQ, dK and dV, in float64"""
    dtype, (grad, q, k, v) = q.dtype, (x.double() for x in (grad, q, k, v))
    of_q, of_k, of_v, tile = *map(torch.zeros_like, (q, k, v)), max(SCORES // q.shape[:2].numel(), 16)
    for first in range(0, len(k), tile):
        rows = slice(first, stop := min(first + tile, len(k)))
        keys = slice(max(first + 1 - (window or stop), 0), stop)
        seen = visible(torch.arange(keys.start, stop), torch.arange(first, stop)[:, None], window)
        weights = raw_weights((q[:, rows] @ k[keys].T).float(), scale, tops[:, rows], power).where(seen, 0.0)
        scores = (weights * ((grad[:, rows] @ v[keys].T).float() - along[:, rows])).to(dtype).double()
        of_q[:, rows] = scores @ k[keys]
        of_k[keys] += scores.flatten(0, 1).T @ q[:, rows].flatten(0, 1)
        of_v[keys] += weights.to(dtype).double().flatten(0, 1).T @ grad[:, rows].flatten(0, 1)
    return of_q, of_k, of_v


def gradients_like(q: Tensor, borders: Sequence[int], group: int) -> Tensor:
    return q.new_empty((q.shape[0], q.shape[1] + 2 * len(kv_copies(borders, group)), q.shape[2]))


def _on_cpu(
    grad: Tensor, q: Tensor, cache: Tensor, heads: Tensor, sums: Tensor, host_extents: Tensor,
    borders: Sequence[int], group: int, scale: float, version: int, window: int | None,
) -> Tensor:  # fmt: skip
    out, copies, page = gradients_like(q, borders, group), kv_copies(borders, group), 0
    factor, power = fp32(scale * LN_2), softmax_power(dtype_name(q.dtype), version)
    tops, along = sums[..., :1] + log(sums[..., 1:]) * LOG2_E, pairwise_sum(grad.float() * heads.float())
    for first, _, length in host_extents.tolist():
        rows, pages, page = (
            slice(first, first + length),
            cache[page : page + pages_for(length)],
            page + pages_for(length),
        )
        for index, copy in enumerate(copies if length else ()):
            own = slice(copy.first - borders[0], copy.stop - borders[0])
            k, v = pages[:, :, copy.kv_head].transpose(0, 1).flatten(1, 2)[:, :length]
            by_head = [x[rows, own].transpose(0, 1) for x in (grad, q, tops, along)]
            found = _of_one_copy(by_head[0], by_head[1], k, v, by_head[2], by_head[3], scale, power, window)
            of_q, of_k, of_v = (x.float() + 0.0 for x in found)
            out[rows, own], out[rows, q.shape[1] + index] = of_q.transpose(0, 1) * factor, of_k * factor
            out[rows, q.shape[1] + len(copies) + index] = of_v
    return out


# For whole sequences on consecutive pages: the gradient of `heads` [T H d] -> [T (H + 2 copies) d], those of the
# queries, and of the keys and the values of each of `kv_copies(borders, group)`. The first border is `skipped`.
attention_backward = define(
    "attention_backward(Tensor grad, Tensor q, Tensor cache, Tensor heads, Tensor sums, Tensor host_extents, "
    "int[] borders, int group, float scale, int version, int? window) -> Tensor",
    cpu=_on_cpu,
    cuda=triton_form("backward.attention", "attention_backward"),
    fake=lambda _, q, *rest: gradients_like(q, rest[4], rest[5]),
)
