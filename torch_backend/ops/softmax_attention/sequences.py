"""Attention on whole sequences, with a backward pass. It runs the engine's kernels over a cache of its own.

The rows may also be the branches of a `PrefixTree`. Each is then a prefill behind the pages of its path.
"""

from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from samesum.core.model.shards import kv_copies
from samesum.core.numerics.constants import KEY_BLOCK, LEAVES, score_scale
from samesum.core.scheduling.batches import whole_sequences
from samesum.core.scheduling.steps import pages_for
from samesum.torch_backend.arrays import table_on, to_torch
from samesum.torch_backend.ops.collectives.all_reduce import finish_wide_sum
from samesum.torch_backend.ops.gradients import Backward, Gradients, Wanted
from samesum.torch_backend.ops.library import define
from samesum.torch_backend.ops.rows.sum_rows import sum_rows
from samesum.torch_backend.ops.rows.times_by_row import multiply_rows, times_by_row
from samesum.torch_backend.ops.softmax_attention import paged
from samesum.torch_backend.ops.softmax_attention.backward import attention_backward
from samesum.torch_backend.ops.softmax_attention.rope_to_cache import rope_backward, rope_to_cache, write_to_cache
from samesum.torch_backend.ops.softmax_attention.sinks import sinks_gradient


def _results_like(
    qkv: Tensor, head_size: int, head_borders: Sequence[int], heads_per_kv: int, cache_pages: int, *_: object
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    kv_heads = len({copy.kv_head for copy in kv_copies(head_borders, heads_per_kv)})
    q = qkv.new_empty((qkv.shape[0], head_borders[-1] - head_borders[0], head_size))
    sums = qkv.new_empty((*q.shape[:2], 2), dtype=torch.float32)
    return paged.heads_like(q), sums, q, qkv.new_empty((cache_pages, 2, kv_heads, KEY_BLOCK, head_size))


def _without_copies(qkv: Tensor, head_size: int, heads: int, copied_heads: Sequence[int]) -> Tensor:
    """Keep only the first copy of each KV head. `copied_heads` has the head of each copy."""
    first_copies = [copied_heads.index(kv_head) for kv_head in dict.fromkeys(copied_heads)]
    if len(first_copies) == len(copied_heads):
        return qkv
    keys = [heads + copy for copy in first_copies]
    values = [key + len(copied_heads) for key in keys]
    kept = table_on(qkv.device, (*range(heads), *keys, *values))
    return qkv.unflatten(1, (-1, head_size)).index_select(1, kept).flatten(1)


def _attention(
    qkv: Tensor,
    head_size: int,
    head_borders: Sequence[int],
    heads_per_kv: int,
    cache_pages: int,
    slots: Tensor,
    extents: Tensor,
    host_extents: Tensor,
    pages: Tensor,
    scale: float | None,
    version: int,
    window: int | None,
    positions: Tensor | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 0.0,
    query_scales: Tensor | None = None,
    sinks: Tensor | None = None,
    first_head: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    heads = head_borders[-1] - head_borders[0]
    copied_heads = [copy.kv_head for copy in kv_copies(head_borders, heads_per_kv)]
    kv_heads = len(set(copied_heads))
    qkv = _without_copies(qkv, head_size, heads, copied_heads).contiguous()
    cache = qkv.new_empty((cache_pages, 2, kv_heads, KEY_BLOCK, head_size))
    if positions is None:
        q, k, v = qkv.unflatten(1, (-1, head_size)).split([heads, kv_heads, kv_heads], dim=1)
        q = q.clone(memory_format=torch.contiguous_format)
        write_to_cache(cache, slots, k, v)
    else:
        q = rope_to_cache(qkv, positions, slots, cos, sin, q_norm, k_norm, eps, cache)
    if query_scales is not None:
        multiply_rows(q, query_scales, out=q)
    sums = q.new_empty((len(q), heads, 2), dtype=torch.float32)
    attend = paged.on_gpu if q.is_cuda else paged.on_cpu
    skipped_heads = head_borders[0]
    scale = score_scale(head_size, scale)
    held_sinks = None if sinks is None else sinks[first_head : first_head + heads]
    layout = (extents, host_extents, pages)
    out = attend(q, cache, *layout, heads_per_kv, skipped_heads, scale, version, window, held_sinks, sums=sums)
    return out, sums, q, cache


def _sum_head_norms(by_head: Tensor, head_borders: Sequence[int], heads_per_kv: int) -> Tensor:
    leaves = len(head_borders) - 1
    copies = kv_copies(head_borders, heads_per_kv)
    query_bounds = [border - head_borders[0] for border in head_borders]
    copy_counts = [sum(copy.leaf == leaf for copy in copies) for leaf in range(leaves)]
    key_bounds = [query_bounds[-1] + stop for stop in accumulate(copy_counts)]
    leaf_bounds = table_on(by_head.device, (*query_bounds, *key_bounds))
    by_leaf = sum_rows(by_head, bounds=leaf_bounds, block=1, dtype=torch.float32)
    norm_bounds = table_on(by_head.device, (0, leaves, 2 * leaves))
    return sum_rows(by_leaf, bounds=norm_bounds, block=LEAVES, dtype=torch.float32)


# Sums fp32 [(heads + copies) d], each head's term of its norm's gradient, into [2 d], for the queries' norm and the
# keys'. A leaf adds its heads in turn, and the leaves meet pairwise.
sum_head_norms = define(
    "sum_head_norms(Tensor by_head, int[] head_borders, int heads_per_kv) -> Tensor",
    cpu=_sum_head_norms,
    fake=lambda by_head, *_: by_head.new_empty((2, by_head.shape[1])),
)


def _backward(
    grad_heads: Tensor,
    wanted: Wanted,
    heads: Tensor,
    sums: Tensor,
    q: Tensor,
    cache: Tensor,
    qkv: Tensor | None,
    head_size: int,
    head_borders: Sequence[int],
    heads_per_kv: int,
    host_extents: Tensor,
    scale: float | None,
    version: int,
    window: int | None,
    positions: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    eps: float,
    query_scales: Tensor | None,
    sinks: Tensor,
    first_head: int,
    group: str,
) -> Gradients:
    grad_heads = grad_heads.reshape(q.shape)
    heads = heads.view(q.shape)
    gradients = {}
    if "sinks" in wanted:
        summed = sinks_gradient(grad_heads, heads, sums, sinks, first_head=first_head, version=version, group=group)
        gradients["sinks"] = summed.to(wanted["sinks"])
    grad_rotated = attention_backward(
        grad_heads,
        q=q,
        cache=cache,
        heads=heads,
        sums=sums,
        host_extents=host_extents,
        head_borders=head_borders,
        heads_per_kv=heads_per_kv,
        scale=score_scale(head_size, scale),
        version=version,
        window=window,
    )
    if query_scales is not None:
        grad_q = grad_rotated[:, : q.shape[1]]
        grad_rotated = torch.cat([times_by_row(grad_q, query_scales), grad_rotated[:, q.shape[1] :]], dim=1)
    if positions is None:
        return gradients | {"qkv": grad_rotated.flatten(1)}
    grad_qkv, by_head = rope_backward(
        grad_rotated, q.shape[1], qkv, q_norm=q_norm, k_norm=k_norm, eps=eps, positions=positions, cos=cos, sin=sin
    )
    if "q_norm" not in wanted and "k_norm" not in wanted:
        return gradients | {"qkv": grad_qkv}
    grad_norms = finish_wide_sum(sum_head_norms(by_head, head_borders, heads_per_kv), group)
    return gradients | {"qkv": grad_qkv, "q_norm": grad_norms[0], "k_norm": grad_norms[1]}


def _unsaved(arguments: Mapping[str, Any]) -> list[str]:
    """Name what the backward pass will not read: only the heads' norms need `qkv`."""
    return ["qkv"] if arguments["q_norm"] is None else []


# Takes [T (heads + 2 copies) d], with a key and a value for each of `kv_copies(head_borders, heads_per_kv)`, and gives
# `heads` [T (heads d)]. The other results are for the backward pass, and `sums` has each row's largest score and the
# sum of its weights. `head_borders` are those of this rank's leaves, and count from the first query head that reads
# its first KV head. With `positions`, it first does what `rope_to_cache` does. `group` names the ranks that share the
# norms' weights, if there are others. After RoPE, it multiplies the queries by any `query_scales` [T], as
# `times_by_row` does. `sinks` are those of all ranks of `group`, among which this rank's start at `first_head`.
# `scale` multiplies q.k, and defaults to 1 / sqrt(d). The op turns it into a `score_scale`, because torch.compile
# makes NaN of that NumPy arithmetic when the head size is symbolic.
attention = define(
    "attention(Tensor qkv, int head_size, int[] head_borders, int heads_per_kv, SymInt cache_pages, Tensor slots, "
    "Tensor extents, Tensor host_extents, Tensor pages, float? scale, int version, int? window, "
    "Tensor? positions=None, Tensor? cos=None, Tensor? sin=None, Tensor? q_norm=None, Tensor? k_norm=None, "
    "float eps=0.0, Tensor? query_scales=None, Tensor? sinks=None, int first_head=0) "
    "-> (Tensor heads, Tensor sums, Tensor q, Tensor cache)",
    cpu=_attention,
    fake=_results_like,
    backward=Backward(_backward, 'str group=""', _unsaved),
)


def _lay_out_sequences(x: Tensor, lengths: Sequence[int]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    arrays = whole_sequences(lengths)
    slots, extents, pages = (to_torch(array, x.device) for array in (arrays.slots, arrays.extents, arrays.pages))
    return slots, extents, to_torch(arrays.extents.copy()), pages


def _layout_like(x: Tensor, lengths: Sequence[int]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    extents = x.new_empty((len(lengths), 3), dtype=torch.int32)
    longest = reduce(torch.sym_max, lengths) if lengths else 1
    pages = extents.new_empty((len(lengths), pages_for(longest)))
    return x.new_empty(x.shape[0], dtype=torch.int64), extents, torch.empty_like(extents, device="cpu"), pages


# Lays out the rows of x, which are whole sequences of these lengths, on consecutive pages.
lay_out_sequences = define(
    "lay_out_sequences(Tensor x, SymInt[] lengths) "
    "-> (Tensor slots, Tensor extents, Tensor host_extents, Tensor pages)",
    cpu=_lay_out_sequences,
    fake=_layout_like,
)
