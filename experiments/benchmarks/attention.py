"""Our attention on its paged cache, against each SDPA back end on contiguous keys and values."""

import warnings
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from samesum.core.model.spec import AttentionSpec
from samesum.core.numerics.constants import KEY_BLOCK
from samesum.core.numerics.versions import chosen_version
from samesum.experiments.benchmarks.suite import Row, gaussian, require_close, rotated
from samesum.experiments.harness.timing import Candidates, comparison, time_in_graphs
from samesum.torch_backend import Group, ops

BACK_ENDS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "memory-efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def unpaged(cache: Tensor, sequences: int) -> Tensor:
    """A cache whose sequences have consecutive pages -> keys and values [2 S kv L d]."""
    return cache.unflatten(0, (sequences, -1)).permute(2, 0, 3, 1, 4, 5).flatten(3, 4).contiguous()


def _sdpa(back_end: SDPBackend, q: Tensor, caches: list[Tensor], causal: bool, call: int) -> Tensor:
    k, v = caches[call % len(caches)]
    with sdpa_kernel(back_end):
        return scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)


def attention_candidates(
    group: Group, spec: AttentionSpec, sequences: int, tokens: int, keys: int
) -> tuple[Candidates, int]:
    """Each sequence has 1 token, or as many as keys. In decode the peer also gets a KV head's queries as rows."""
    device, page_count = group.device, sequences * keys // KEY_BLOCK
    q = gaussian(sequences * tokens, spec.heads, spec.head_size, seed=0, device=device)
    cache = gaussian(page_count, 2, spec.kv_heads, KEY_BLOCK, spec.head_size, seed=1, device=device)
    caches, theirs = (rotated(x) if tokens == 1 else [x] for x in (cache, unpaged(cache, sequences)))
    extents = torch.tensor([[i * tokens, tokens, keys] for i in range(sequences)], dtype=torch.int32)
    pages = torch.arange(page_count, dtype=torch.int32, device=device).view(sequences, -1)
    layout = (extents.to(device), extents, pages, spec.heads_per_kv, 0, spec.score_scale, chosen_version())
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
