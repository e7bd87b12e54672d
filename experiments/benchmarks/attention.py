"""Our attention on its paged cache, against each SDPA back end on contiguous keys and values."""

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
    """A cache whose sequences have consecutive pages -> keys and values [2 S kv L d]."""
    return cache.unflatten(0, (sequences, -1)).permute(2, 0, 3, 1, 4, 5).flatten(3, 4).contiguous()


def _sdpa(back_end: SDPBackend, q: Tensor, caches: Sequence[Any], causal: bool, call: int) -> Tensor:
    k, v = caches[call % len(caches)]
    with sdpa_kernel(back_end):
        return scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)


def places_of(sequences: int, tokens: int, keys: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """The extents on both sides, and consecutive pages."""
    extents = torch.tensor([[i * tokens, tokens, keys] for i in range(sequences)], dtype=torch.int32)
    pages = torch.arange(sequences * keys // KEY_BLOCK, dtype=torch.int32, device=device).view(sequences, -1)
    return extents.to(device), extents, pages


def attention_candidates(
    group: Group, spec: AttentionSpec, sequences: int, tokens: int, keys: int
) -> tuple[Candidates, int]:
    """Each sequence has 1 token, or as many as keys. In decode the peer also gets a KV head's queries as rows."""
    device, page_count = group.device, sequences * keys // KEY_BLOCK
    q = gaussian(sequences * tokens, spec.heads, spec.head_size, seed=0, device=device)
    cache = gaussian(page_count, 2, spec.kv_heads, KEY_BLOCK, spec.head_size, seed=1, device=device)
    caches, theirs = (rotated(x) if tokens == 1 else [x] for x in (cache, unpaged(cache, sequences)))
    layout = (*places_of(sequences, tokens, keys, device), spec.heads_per_kv, 0, spec.score_scale, chosen_version())
    candidates = {"ours": lambda call: ops.attention(q, caches[call % len(caches)], *layout)}

    ours = candidates["ours"](0).view(sequences, tokens, spec.heads, -1).transpose(1, 2)
    forms = {"": q.unflatten(0, (sequences, tokens)).transpose(1, 2)}
    if tokens == 1:
        forms[", grouped"] = q.view(sequences, spec.kv_heads, spec.heads_per_kv, -1)
    for name, back_end in BACK_ENDS.items():
        for form, queries in forms.items():
            peer = partial(_sdpa, back_end, queries, theirs, tokens > 1)
            with warnings.catch_warnings(action="ignore"), suppress(RuntimeError):  # it does not take these inputs
                require_close(ours[:, :, ::61], peer(0).reshape(ours.shape)[:, :, ::61], keys, roundings=4)
                candidates[name + form] = peer
    return candidates, max(len(caches), 4)


def attention(group: Group, spec: AttentionSpec, sequences: int, tokens: int, keys: int) -> Row:
    return comparison(group, time_in_graphs(group, *attention_candidates(group, spec, sequences, tokens, keys)))


def window(group: Group, spec: AttentionSpec, tokens: int, size: int) -> Row:
    """A prefill, against our own with no window. Up to the window's size the two must agree."""
    q = gaussian(tokens, spec.heads, spec.head_size, seed=0, device=group.device)
    cache = gaussian(tokens // KEY_BLOCK, 2, spec.kv_heads, KEY_BLOCK, spec.head_size, seed=1, device=group.device)
    given = (q, cache, *places_of(1, tokens, tokens, group.device), spec.heads_per_kv, 0, spec.score_scale)
    candidates: Candidates = {
        "ours": lambda _: ops.attention(*given, chosen_version(), size),
        "no window": lambda _: ops.attention(*given, chosen_version()),
    }
    assert_same_bits(*(call(0)[:size] for call in candidates.values()))
    return comparison(group, time_in_graphs(group, candidates, 4))


def latent(group: Group, spec: AttentionSpec, sequences: int, tokens: int, keys: int) -> Row:
    """Attention over the latents alone. In prefill the peer is SDPA on expanded keys and values, as engines run it."""
    assert spec.latent
    rank, width, device = spec.latent.kv_rank, spec.latent.width, group.device
    q = gaussian(sequences * tokens, spec.heads, width, seed=0, device=device) / 2
    cache = gaussian(sequences * keys // KEY_BLOCK, KEY_BLOCK, width, seed=1, device=device)
    caches, places = rotated(cache) if tokens == 1 else [cache], places_of(sequences, tokens, keys, device)
    layout = (*places, rank, spec.score_scale, chosen_version())
    candidates: Any = {"ours": lambda call: ops.latent_attention(q, caches[call % len(caches)], *layout)}
    rows = cache.view(sequences, keys, width)[-1].float()
    expected = (q[-1].float() @ rows.T * spec.score_scale * LN_2).softmax(-1) @ rows[:, :rank]
    require_close(candidates["ours"](0)[-1], expected.bfloat16(), keys, roundings=4)
    if tokens == 1:
        [time] = medians(samples := time_in_graphs(group, candidates, max(len(caches), 4))).values()
        return {"kind": kind_of(group), "value": cache.nbytes / time / 1000, "unit": "GB/s", "samples": samples}
    sizes = (spec.head_size, spec.head_size, spec.value_size)
    queries, *both = (gaussian(1, spec.heads, keys, size, seed=2, device=device) for size in sizes)
    for name, back_end in BACK_ENDS.items():
        with warnings.catch_warnings(action="ignore"), suppress(RuntimeError):  # it does not take these inputs
            (peer := partial(_sdpa, back_end, queries, [both], True))(0)
            candidates[f"{name}, expanded"] = peer
    if len(candidates) == 1:
        raise SkipTest("no SDPA back end here takes keys and values of two sizes")
    return comparison(group, time_in_graphs(group, candidates, 4))
