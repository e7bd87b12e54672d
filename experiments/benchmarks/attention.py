"""Times our attention on its paged cache against each SDPA back end on contiguous keys and values."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any
from unittest import SkipTest

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from samesum.core.model.spec import AttentionSpec
from samesum.core.numerics.constants import KEY_BLOCK, LN_2
from samesum.core.numerics.versions import chosen_version
from samesum.experiments.benchmarks.suite import Row, gaussian, require_close, rotated
from samesum.experiments.harness.timing import Candidates, comparison, kind_of, medians, time_in_graphs
from samesum.testing import assert_same_bits
from samesum.torch_backend import Group, ops

BACK_ENDS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "memory-efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def unpaged(cache: Tensor, sequences: int) -> Tensor:
    """Copy a cache whose sequences have consecutive pages into keys and values [2 S kv L d]."""
    return cache.unflatten(0, (sequences, -1)).permute(2, 0, 3, 1, 4, 5).flatten(3, 4).contiguous()


def _sdpa(back_end: SDPBackend, q: Tensor, caches: Sequence[Any], causal: bool, call: int) -> Tensor:
    """Call one SDPA back end, on the copy of the keys and values whose turn it is."""
    k, v = caches[call % len(caches)]
    with sdpa_kernel(back_end):
        return scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)


def places_of(sequences: int, tokens: int, keys: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Return the extents on the device, the extents on the host, and a table of consecutive pages."""
    extents = torch.tensor([[i * tokens, tokens, keys] for i in range(sequences)], dtype=torch.int32)
    pages = torch.arange(sequences * keys // KEY_BLOCK, dtype=torch.int32, device=device).view(sequences, -1)
    return extents.to(device), extents, pages


def attention_candidates(
    group: Group, spec: AttentionSpec, sequences: int, tokens: int, keys: int
) -> tuple[Candidates, int]:
    """Return our attention and each SDPA back end that takes these inputs, and the calls for a graph.

    Each sequence has one token (decode), or as many tokens as keys (prefill). In decode, the baselines are also tried
    with the queries of a KV head as rows.
    """
    device = group.device
    page_count = sequences * keys // KEY_BLOCK
    q = gaussian(sequences * tokens, spec.heads, spec.head_size, seed=0, device=device)
    cache = gaussian(page_count, 2, spec.kv_heads, KEY_BLOCK, spec.head_size, seed=1, device=device)
    caches, unpaged_caches = (rotated(x) if tokens == 1 else [x] for x in (cache, unpaged(cache, sequences)))
    layout = (*places_of(sequences, tokens, keys, device), spec.heads_per_kv, 0, spec.score_scale, chosen_version())
    candidates = {"ours": lambda call: ops.paged_attention(q, caches[call % len(caches)], *layout)}

    ours = candidates["ours"](0).view(sequences, tokens, spec.heads, -1).transpose(1, 2)
    forms = {"": q.unflatten(0, (sequences, tokens)).transpose(1, 2)}
    if tokens == 1:
        forms[", grouped"] = q.view(sequences, spec.kv_heads, spec.heads_per_kv, -1)
    for name, back_end in BACK_ENDS.items():
        for form, queries in forms.items():
            baseline = partial(_sdpa, back_end, queries, unpaged_caches, tokens > 1)
            with warnings.catch_warnings(action="ignore"), suppress(RuntimeError):  # A back end may refuse.
                require_close(ours[:, :, ::61], baseline(0).reshape(ours.shape)[:, :, ::61], keys, roundings=4)
                candidates[name + form] = baseline
    return candidates, max(len(caches), 4)


def attention(group: Group, spec: AttentionSpec, sequences: int, tokens: int, keys: int) -> Row:
    """Time one case of attention against the fastest SDPA back end."""
    return comparison(group, time_in_graphs(group, *attention_candidates(group, spec, sequences, tokens, keys)))


def window(group: Group, spec: AttentionSpec, tokens: int, size: int) -> Row:
    """Time a prefill with a window of `size` against our own with none. The first `size` tokens must agree."""
    q = gaussian(tokens, spec.heads, spec.head_size, seed=0, device=group.device)
    cache = gaussian(tokens // KEY_BLOCK, 2, spec.kv_heads, KEY_BLOCK, spec.head_size, seed=1, device=group.device)
    arguments = (q, cache, *places_of(1, tokens, tokens, group.device), spec.heads_per_kv, 0, spec.score_scale)
    candidates: Candidates = {
        "ours": lambda _: ops.paged_attention(*arguments, chosen_version(), size),
        "no window": lambda _: ops.paged_attention(*arguments, chosen_version()),
    }
    assert_same_bits(*(call(0)[:size] for call in candidates.values()))
    return comparison(group, time_in_graphs(group, candidates, 4))


def latent(group: Group, spec: AttentionSpec, sequences: int, tokens: int, keys: int) -> Row:
    """Time attention over the latents alone.

    In prefill the baseline is SDPA on expanded keys and values, as engines run it. Decode has no baseline, and reports
    the rate at which it reads the cache.
    """
    assert spec.latent
    rank, width = spec.latent.kv_rank, spec.latent.width
    device = group.device
    q = gaussian(sequences * tokens, spec.heads, width, seed=0, device=device) / 2
    cache = gaussian(sequences * keys // KEY_BLOCK, KEY_BLOCK, width, seed=1, device=device)
    caches = rotated(cache) if tokens == 1 else [cache]
    places = places_of(sequences, tokens, keys, device)
    layout = (*places, rank, spec.score_scale, chosen_version())
    candidates: Any = {"ours": lambda call: ops.latent_attention(q, caches[call % len(caches)], *layout)}
    last_latents = cache.view(sequences, keys, width)[-1].float()
    expected = (q[-1].float() @ last_latents.T * spec.score_scale * LN_2).softmax(-1) @ last_latents[:, :rank]
    require_close(candidates["ours"](0)[-1], expected.bfloat16(), keys, roundings=4)
    if tokens == 1:
        samples = time_in_graphs(group, candidates, max(len(caches), 4))
        time = medians(samples)["ours"]
        return {"kind": kind_of(group), "value": cache.nbytes / time / 1000, "unit": "GB/s", "samples": samples}
    sizes = (spec.head_size, spec.head_size, spec.value_size)
    queries, *keys_and_values = (gaussian(1, spec.heads, keys, size, seed=2, device=device) for size in sizes)
    for name, back_end in BACK_ENDS.items():
        with warnings.catch_warnings(action="ignore"), suppress(RuntimeError):  # A back end may refuse.
            baseline = partial(_sdpa, back_end, queries, [keys_and_values], True)
            baseline(0)
            candidates[f"{name}, expanded"] = baseline
    if len(candidates) == 1:
        raise SkipTest("no SDPA back end here takes keys and values of two sizes")
    return comparison(group, time_in_graphs(group, candidates, 4))
