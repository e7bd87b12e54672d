"""PyTorch's own attention, for `off` mode. It promises no order."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from samesum.core.numerics.constants import LN_2
from samesum.core.scheduling.steps import pages_for
from samesum.torch_backend.ops.cache.attention import ARGUMENTS, heads_like, keys_and_values, visible
from samesum.torch_backend.ops.library import define


def _attention(
    q: Tensor,
    cache: Tensor,
    extents: Tensor,
    host_extents: Tensor,
    pages: Tensor,
    group: int,
    skipped: int,
    scale: float,
    window: int | None,
) -> Tensor:
    out = q.new_zeros(q.shape)
    if not q.numel():
        return out.flatten(1)

    def attend(queries: Tensor, sequences: slice, length: int, *, fresh: bool) -> Tensor:
        """[S T heads d] -> the same."""
        lengths, count = extents[sequences, 2], queries.shape[1]
        both = keys_and_values(cache, pages[sequences, : pages_for(length)], lengths, count, window)
        k, v = (x[:, :, :length] for x in both)
        if skipped or q.shape[1] != group * k.shape[1]:  # this rank has only some of a KV head's queries
            kv_of_head = (torch.arange(q.shape[1], device=q.device) + skipped) // group
            k, v = k[:, kv_of_head], v[:, kv_of_head]
        mask = None
        if not fresh:
            positions = lengths[:, None, None, None] + torch.arange(-count, 0, device=q.device)[:, None]
            mask = visible(torch.arange(k.shape[2], device=q.device), positions, window)
        heads = scaled_dot_product_attention(
            queries.transpose(1, 2), k, v, mask, is_causal=fresh, scale=scale * LN_2, enable_gqa=True
        )
        return heads.transpose(1, 2)

    if len(extents) == len(q):
        out[:, None] = attend(q[:, None], slice(None), pages.shape[1] * cache.shape[3], fresh=False)
    else:
        for sequence, (first, count, length) in enumerate(host_extents.tolist()):
            rows = slice(first, first + count)
            if length:
                fresh = count == length <= (window or length)
                out[None, rows] = attend(q[None, rows], slice(sequence, sequence + 1), length, fresh=fresh)
    return out.flatten(1)


library_attention = define(f"library_attention({ARGUMENTS}, int? window) -> Tensor", cpu=_attention, fake=heads_like)
