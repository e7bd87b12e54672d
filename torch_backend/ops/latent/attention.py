"""Attends over the cached latents, with the same blocks, segments and roundings as ordinary attention."""

import torch
from torch import Tensor

from samesum.core.scheduling.steps import pages_for
from samesum.torch_backend.ops.library import define, triton_form
from samesum.torch_backend.ops.softmax_attention.softmax import QUERY_TILE, online_softmax


def on_cpu(
    q: Tensor,
    cache: Tensor,
    extents: Tensor,
    host_extents: Tensor,
    pages: Tensor,
    rank: int,
    scale: float,
    version: int,
) -> Tensor:
    """Compute `latent_attention` by sequence. All heads share their keys, so they count as further rows of one head."""
    tokens, heads = q.shape[:2]
    out = q.new_zeros((tokens, heads, rank))
    for (first_row, row_count, length), sequence_pages in zip(extents.tolist(), pages, strict=True):
        if not (length and heads):
            continue
        used_pages = sequence_pages[: pages_for(length)].long()
        keys = cache[used_pages].flatten(0, 1)[None, None]
        keys[:, :, length:] = 0  # the unused slots of the last page may hold anything
        values = keys[..., :rank]
        for offsets in torch.arange(row_count).split(QUERY_TILE):
            rows = first_row + offsets
            queries = q[rows].flatten(0, 1)[None, None]
            positions = (length - row_count + offsets).repeat_interleave(heads)[:, None]
            attended, _ = online_softmax(queries, keys, values, positions, scale, version, window=None, sinks=None)
            out[rows] = attended.view(len(offsets), heads, rank)
    return out


def _fake(
    q: Tensor, cache: Tensor, extents: Tensor, host_extents: Tensor, pages: Tensor, rank: int, *_: object
) -> Tensor:
    return q.new_empty((q.shape[0], q.shape[1], rank))


# Computes causal attention for the queries from `absorb`: [T heads rank+r] -> [T heads rank].
# A token's row of the cache is its key for every head, and the latent in that row is its value.
latent_attention = define(
    "latent_attention(Tensor q, Tensor cache, Tensor extents, Tensor host_extents, Tensor pages, int rank, "
    "float scale, int version) -> Tensor",
    cpu=on_cpu,
    cuda=triton_form("latent.attention", "latent_attention"),
    fake=_fake,
)
