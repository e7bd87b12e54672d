"""`attention` on whole sequences, through a cache of its own."""

from collections.abc import Sequence

import torch
from torch import Tensor

from samesum.core.numerics.constants import KEY_BLOCK, score_scale
from samesum.core.serving.batches import whole_sequences
from samesum.core.serving.steps import pages_for
from samesum.torch_backend.arrays import to_torch
from samesum.torch_backend.ops.cache.attention import attention
from samesum.torch_backend.ops.library import define


def _attend(
    q: Tensor, k: Tensor, v: Tensor, lengths: Sequence[int], scale: float | None, version: int, window: int | None
) -> Tensor:
    arrays = whole_sequences(lengths)
    slots, extents, pages = (to_torch(x, q.device) for x in (arrays.slots, arrays.extents, arrays.pages))
    cache = q.new_empty((sum(map(pages_for, lengths)), 2, k.shape[1], KEY_BLOCK, k.shape[2]))
    cache[slots // KEY_BLOCK, :, :, slots % KEY_BLOCK] = torch.stack([k, v], dim=1)
    layout = (extents, to_torch(arrays.extents), pages, q.shape[1] // k.shape[1], 0)
    return attention(q, cache, *layout, score_scale(q.shape[2], scale), version, window).view(q.shape)


# [T H d], [T Hkv d] twice -> [T H d]. `scale` multiplies q.k, and defaults to 1 / sqrt(d).
attend = define(
    "attend(Tensor q, Tensor k, Tensor v, SymInt[] lengths, float? scale, int version, int? window) -> Tensor",
    cpu=_attend,
    fake=lambda q, *_: q.new_empty(q.shape),
)
