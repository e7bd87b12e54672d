"""PyTorch's own attention over the KV cache, for `off` mode. It promises no order."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from samesum.core.numerics.constants import LN_2
from samesum.core.scheduling.steps import pages_for
from samesum.torch_backend.ops.library import define
from samesum.torch_backend.ops.softmax_attention.paged import PAGED_ARGUMENTS, heads_like, keys_and_values
from samesum.torch_backend.ops.softmax_attention.softmax import visible


def _library_paged_attention(
    q: Tensor,
    cache: Tensor,
    extents: Tensor,
    host_extents: Tensor,
    pages: Tensor,
    heads_per_kv: int,
    skipped_heads: int,
    scale: float,
    window: int | None,
) -> Tensor:
    out = q.new_zeros(q.shape)
    if not q.numel():
        return out.flatten(1)

    def attend(queries: Tensor, sequences: slice, length: int, *, is_causal: bool) -> Tensor:
        """Attend with [S T heads d] to these sequences' first `length` keys. Without `is_causal` it builds a mask."""
        lengths = extents[sequences, 2]
        count = queries.shape[1]
        k, v = keys_and_values(cache, pages[sequences, : pages_for(length)], lengths, count, window)
        k = k[:, :, :length]
        v = v[:, :, :length]
        if skipped_heads or q.shape[1] != heads_per_kv * k.shape[1]:  # this rank has only some of a KV head's queries
            kv_of_head = (torch.arange(q.shape[1], device=q.device) + skipped_heads) // heads_per_kv
            k = k[:, kv_of_head]
            v = v[:, kv_of_head]
        mask = None
        if not is_causal:
            positions = lengths[:, None, None, None] + torch.arange(-count, 0, device=q.device)[:, None]
            mask = visible(torch.arange(k.shape[2], device=q.device), positions, window)
        heads = scaled_dot_product_attention(
            queries.transpose(1, 2), k, v, mask, is_causal=is_causal, scale=scale * LN_2, enable_gqa=True
        )
        return heads.transpose(1, 2)

    if len(extents) == len(q):  # a decode step is one call
        out[:, None] = attend(q[:, None], slice(None), pages.shape[1] * cache.shape[3], is_causal=False)
        return out.flatten(1)
    for sequence, (first_row, count, length) in enumerate(host_extents.tolist()):
        rows = slice(first_row, first_row + count)
        if length:
            is_causal = count == length <= (window or length)  # it is a whole prompt, and no window cuts it
            out[None, rows] = attend(q[None, rows], slice(sequence, sequence + 1), length, is_causal=is_causal)
    return out.flatten(1)


library_paged_attention = define(
    f"library_paged_attention({PAGED_ARGUMENTS}, int? window) -> Tensor", cpu=_library_paged_attention, fake=heads_like
)
