"""Causal attention over a layer's KV cache, as the engine runs it."""

from collections import defaultdict

import torch
from torch import Tensor

from samesum.core.scheduling.steps import pages_for
from samesum.torch_backend.ops.library import define, triton_form
from samesum.torch_backend.ops.softmax_attention.planned import attend_by_plan
from samesum.torch_backend.ops.softmax_attention.softmax import QUERY_TILE, online_softmax, visible

on_gpu = triton_form("attention", "attention")


def keys_and_values(
    cache: Tensor, pages: Tensor, lengths: Tensor, queries: int = 1, window: int | None = None
) -> tuple[Tensor, Tensor]:
    """Read the keys and the values of S sequences from their `pages` [S n], each as [S kv_heads L d].

    Those that a sequence's last `queries` tokens cannot see are zero, because a page's unused rows may hold anything.
    """
    both = cache.index_select(0, pages.flatten()).unflatten(0, pages.shape).permute(2, 0, 3, 1, 4, 5).flatten(3, 4)
    keys = torch.arange(both.shape[3], device=cache.device)
    is_stale = ~visible(keys, lengths[:, None] - 1, window and window + queries - 1)
    k, v = both.masked_fill(is_stale[:, None, :, None], 0)
    return k, v


def on_cpu(
    q: Tensor,
    cache: Tensor,
    extents: Tensor,
    host_extents: Tensor,
    pages: Tensor,
    heads_per_kv: int,
    skipped_heads: int,
    scale: float,
    version: int,
    window: int | None = None,
    sinks: Tensor | None = None,
    plan: Tensor | None = None,
    sums: Tensor | None = None,
) -> Tensor:
    """Compute `paged_attention`. As the kernel can, it also fills `sums` with `online_softmax`'s second result."""
    out = torch.zeros_like(q, memory_format=torch.contiguous_format)
    kv_of_head = (torch.arange(q.shape[1]) + skipped_heads) // heads_per_kv
    planned: set[int] = set()
    if plan is not None and q.numel():
        planned = attend_by_plan(
            out,
            q,
            read_keys=lambda page: cache[page, 0, kv_of_head],
            read_values=lambda page: cache[page, 1, kv_of_head],
            lengths=extents[:, 2],
            plan=plan,
            scale=scale,
            version=version,
            window=window,
            sinks=sinks,
        )

    # Sequences of one shape go together, which saves many small ops in decode.
    sequences_by_shape = defaultdict(list)
    for sequence, (queries, length) in enumerate(extents[:, 1:].tolist() if q.numel() else ()):
        if length and sequence not in planned:
            sequences_by_shape[queries, pages_for(length)].append(sequence)

    for (queries, page_count), sequences in sequences_by_shape.items():
        first_rows, _, lengths = extents[sequences].long().T
        k, v = keys_and_values(cache, pages[sequences, :page_count], lengths, queries, window)
        k = k.index_select(1, kv_of_head)
        v = v.index_select(1, kv_of_head)
        for offsets in torch.arange(queries).split(QUERY_TILE):
            rows = first_rows[:, None] + offsets
            positions = (lengths[:, None] - queries + offsets)[:, None, :, None]
            heads, row_sums = online_softmax(q[rows].transpose(1, 2), k, v, positions, scale, version, window, sinks)
            out[rows] = heads.transpose(1, 2)
            if sums is not None:
                sums[rows] = row_sums.transpose(1, 2)
    return out.flatten(1)


def heads_like(q: Tensor, *_: object) -> Tensor:
    """Return an empty tensor with the shape of attention's result."""
    return q.new_empty((q.shape[0], q.shape[1] * q.shape[2]))


PAGED_ARGUMENTS = (
    "Tensor q, Tensor cache, Tensor extents, Tensor host_extents, Tensor pages, int heads_per_kv, int skipped_heads, "
    "float scale"
)
# Attends with queries [T heads d], and gives [T (heads d)]. Earlier ranks hold `skipped_heads` of the query heads that
# read this rank's first KV head. `scale` turns q.k into an exponent of 2, and `version` is the bits version.
# A sequence of length 0 is padding, and its rows may come out as anything. With a `plan`, decode reads the pages
# that sequences share once. It must have all the sequences of one token that the batch starts with, but for padding.
paged_attention = define(
    f"paged_attention({PAGED_ARGUMENTS}, int version, int? window=None, Tensor? sinks=None, Tensor? plan=None) "
    "-> Tensor",
    cpu=on_cpu,
    cuda=on_gpu,
    fake=heads_like,
)
