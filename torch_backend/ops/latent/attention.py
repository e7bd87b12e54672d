"""Attends over the cached latents, with the same blocks, segments and roundings as ordinary attention."""

import torch
from torch import Tensor

from samesum.core.scheduling.steps import pages_for
from samesum.torch_backend.ops.library import define, triton_form
from samesum.torch_backend.ops.softmax_attention.planned import attend_by_plan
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
    plan: Tensor | None = None,
) -> Tensor:
    """Compute `latent_attention` by sequence. All heads share their keys, so they count as further rows of one head."""
    tokens, heads = q.shape[:2]
    out = q.new_zeros((tokens, heads, rank))
    planned: set[int] = set()
    if plan is not None and heads:
        planned = attend_by_plan(
            out,
            q,
            read_keys=lambda page: cache[page, None],
            read_values=lambda page: cache[page, None, :, :rank],
            lengths=extents[:, 2],
            plan=plan,
            scale=scale,
            version=version,
        )
    for sequence, (first_row, row_count, length) in enumerate(extents.tolist()):
        if not (length and heads) or sequence in planned:
            continue
        used_pages = pages[sequence, : pages_for(length)].long()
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
# `plan` is as in `paged_attention`.
latent_attention = define(
    "latent_attention(Tensor q, Tensor cache, Tensor extents, Tensor host_extents, Tensor pages, int rank, "
    "float scale, int version, Tensor? plan=None) -> Tensor",
    cpu=on_cpu,
    cuda=triton_form("latent.attention", "latent_attention"),
    fake=_fake,
)
