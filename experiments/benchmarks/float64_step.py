"""Computes a step of a dense model in plain float64, as the truth against which whole steps are checked.

It runs on the ranks' own shards and caches.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from samesum.core.numerics.rope import frequencies
from samesum.experiments.benchmarks.attention import unpaged


def _attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Compute causal attention a head at a time: q [S heads T d], k and v [S kv L d] -> [S T (heads d)]."""
    tokens, length = q.shape[2], k.shape[2]
    heads_per_kv = q.shape[1] // k.shape[1]
    future = torch.ones(tokens, length, dtype=torch.bool, device=q.device).triu(length - tokens + 1)
    heads = []
    for head in range(q.shape[1]):
        scores = q[:, head] @ k[:, head // heads_per_kv].mT / q.shape[-1] ** 0.5
        heads.append(scores.masked_fill_(future, -torch.inf).softmax(-1) @ v[:, head // heads_per_kv])
    return torch.cat(heads, dim=-1)


def float64_hidden(model: Any, caches: Sequence[Tensor], tokens: Tensor, keys: int) -> Tensor:
    """Return each sequence's last hidden state [S D], after the final norm.

    The sequences have `keys` tokens each and fill `caches`. `tokens` [S T] are their last ones.
    """
    spec = model.spec.attentions[0]
    embedding = model.model.embed_tokens
    sequences, count = tokens.shape
    positions = torch.arange(keys - count, keys, dtype=torch.float64)
    angles = torch.outer(positions, torch.from_numpy(frequencies(spec.rope, spec.head_size)).double()).to(tokens.device)

    def summed(partial: Tensor) -> Tensor:
        if model.layout.size == 1:
            return partial
        on_host = partial.cpu()
        dist.all_reduce(on_host, group=model.layout.group.process_group)
        return on_host.to(partial.device)

    def norm(x: Tensor, layer: Any) -> Tensor:
        return torch.nn.functional.rms_norm(x, x.shape[-1:], layer.weight.double(), layer.eps)

    def rope(x: Tensor) -> Tensor:
        low, high = x.chunk(2, dim=-1)
        return torch.cat([low * angles.cos() - high * angles.sin(), high * angles.cos() + low * angles.sin()], dim=-1)

    local_rows = (tokens - embedding.first).clamp(0, len(embedding.rows) - 1)
    is_in_shard = local_rows + embedding.first == tokens
    x = summed(embedding.weight[local_rows].double() * is_in_shard[..., None])
    for block, cache in zip(model.blocks, caches, strict=True):
        qkv = norm(x, block.input_layernorm) @ block.self_attn.qkv_proj.weight.double().T
        by_head = qkv.unflatten(-1, (-1, spec.head_size)).transpose(1, 2)
        q, k, v = by_head.split([len(block.self_attn.heads), cache.shape[2], cache.shape[2]], dim=1)
        earlier_k, earlier_v = unpaged(cache, sequences)[:, :, :, : keys - count].double()
        heads = _attend(rope(q), torch.cat([earlier_k, rope(k)], dim=2), torch.cat([earlier_v, v], dim=2))
        x = x + summed(heads @ block.self_attn.o_proj.weight.double().T)
        gate, up = (norm(x, block.post_attention_layernorm) @ block.mlp.gate_up_proj.weight.double().T).chunk(2, dim=-1)
        x = x + summed((torch.nn.functional.silu(gate) * up) @ block.mlp.down_proj.weight.double().T)
    return norm(x[:, -1], model.model.norm)
