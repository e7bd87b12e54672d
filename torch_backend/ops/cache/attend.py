"""`attention` on whole sequences, through a cache of its own."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samesum.core.numerics.constants import KEY_BLOCK, score_scale
from samesum.core.scheduling.batches import whole_sequences
from samesum.core.scheduling.steps import pages_for
from samesum.torch_backend.arrays import to_torch
from samesum.torch_backend.ops.cache.attention import attention_with_sums, sums_like
from samesum.torch_backend.ops.cache.attention_backward import attention_backward
from samesum.torch_backend.ops.gradients import Rule
from samesum.torch_backend.ops.library import define


def _paged(k: Tensor, v: Tensor, lengths: Sequence[int]) -> tuple[Tensor, ...]:
    """The cache, the extents on both sides, and the pages."""
    arrays = whole_sequences(lengths)
    slots, extents, pages = (to_torch(x, k.device) for x in (arrays.slots, arrays.extents, arrays.pages))
    cache = k.new_empty((sum(map(pages_for, lengths)), 2, k.shape[1], KEY_BLOCK, k.shape[2]))
    cache[slots // KEY_BLOCK, :, :, slots % KEY_BLOCK] = torch.stack([k, v], dim=1)
    return cache, extents, to_torch(arrays.extents), pages


def _attend(
    q: Tensor, k: Tensor, v: Tensor, lengths: Sequence[int], scale: float | None, *rest: int | None
) -> tuple[Tensor, Tensor]:
    places = (*_paged(k, v, lengths), q.shape[1] // k.shape[1], 0)
    heads, sums = attention_with_sums(q, *places, score_scale(q.shape[2], scale), *rest)
    return heads.view(q.shape), sums


def _backward(
    grad: Tensor, heads: Tensor, sums: Tensor, q: Tensor, k: Tensor, v: Tensor, lengths: Sequence[int],
    scale: float | None, *rest: int | None,
) -> Tensor:  # fmt: skip
    (cache, _, extents, _), (_, count, size) = _paged(k, v, lengths), q.shape
    how = ([0, count], count // k.shape[1], score_scale(size, scale), *rest)
    return attention_backward(grad, q, cache, heads, sums, extents, *how)


def _apart(_: object, grads: Sequence[Tensor], *kept: Any) -> Sequence[Tensor]:
    return attend_backward(grads[0], *kept).split([x.shape[1] for x in kept[2:5]], dim=1)


_ARGUMENTS = "Tensor q, Tensor k, Tensor v, SymInt[] lengths, float? scale, int version, int? window"
attend_backward = define(
    f"attend_backward(Tensor grad, Tensor heads, Tensor sums, {_ARGUMENTS}) -> Tensor",
    cpu=_backward,
    fake=lambda _, __, ___, q, k, *rest: q.new_empty((q.shape[0], q.shape[1] + 2 * k.shape[1], q.shape[2])),
)
# [T H d], [T Hkv d] twice -> [T H d], and the rows' sums. `scale` multiplies q.k, and defaults to 1 / sqrt(d).
attend = define(
    f"attend({_ARGUMENTS}) -> (Tensor, Tensor)",
    cpu=_attend,
    fake=lambda q, *_: (q.new_empty(q.shape), sums_like(q)),
    backward=Rule(lambda results, *given: (*results, *given), _apart),
)
