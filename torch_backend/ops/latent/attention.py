"""Attention over the latents, with the blocks, segments and roundings of any other."""

import torch
from torch import Tensor

from samesum.core.scheduling.steps import pages_for
from samesum.torch_backend.ops.cache.attention import QUERY_TILE, online_softmax
from samesum.torch_backend.ops.library import define, triton_form


def on_cpu(
    q: Tensor, cache: Tensor, extents: Tensor, _: Tensor, pages: Tensor, rank: int, scale: float, version: int
) -> Tensor:
    out, heads = q.new_zeros((*q.shape[:2], rank)), q.shape[1]
    for (first, count, length), own in zip(extents.tolist(), pages, strict=True):
        if not (length and heads):
            continue
        keys = cache[own[: pages_for(length)].long()].flatten(0, 1)[None, None]
        keys[:, :, length:] = 0
        for offsets in torch.arange(count).split(QUERY_TILE):
            queries = q[first + offsets].flatten(0, 1)[None, None]
            positions = (length - count + offsets).repeat_interleave(heads)[:, None]
            found, _ = online_softmax(queries, keys, keys[..., :rank], positions, scale, version, None, None)
            out[first + offsets] = found.view(len(offsets), heads, rank)
    return out


# [T heads rank+r] -> [T heads rank]. A token's row of the cache is every head's key, and its latent their value.
latent_attention = define(
    "latent_attention(Tensor q, Tensor cache, Tensor extents, Tensor host_extents, Tensor pages, int rank, "
    "float scale, int version) -> Tensor",
    cpu=on_cpu,
    cuda=triton_form("latent.attention", "latent_attention"),
    fake=lambda q, *given: q.new_empty((q.shape[0], q.shape[1], given[4])),
)
