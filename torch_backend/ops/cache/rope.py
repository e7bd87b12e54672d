"""RoPE, which also fills the cache."""

import torch
from torch import Tensor

from samesum.core.numerics.constants import KEY_BLOCK
from samesum.torch_backend.ops.library import define, triton_form
from samesum.torch_backend.ops.rows.norm import norm_on_cpu


def turned(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    (low, high), cos, sin = x.float().tensor_split(2, dim=-1), cos[positions, None], sin[positions, None]
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(x.dtype)


def on_cpu(
    qkv: Tensor,
    positions: Tensor,
    slots: Tensor,
    cos: Tensor,
    sin: Tensor,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    eps: float,
    cache: Tensor,
) -> Tensor:
    kv_heads, size = cache.shape[2], cache.shape[4]
    heads = qkv.shape[1] // size - 2 * kv_heads
    q, k, v = qkv.view(len(qkv), heads + 2 * kv_heads, size).split([heads, kv_heads, kv_heads], dim=1)
    if q_norm is not None and k_norm is not None:
        q, k = norm_on_cpu(q, q_norm, eps), norm_on_cpu(k, k_norm, eps)
    real, both = slots >= 0, torch.stack([turned(k, positions, cos, sin), v], dim=1)
    cache[slots[real] // KEY_BLOCK, :, :, slots[real] % KEY_BLOCK] = both[real]
    return turned(q, positions, cos, sin)


def _queries(qkv: Tensor, *arguments: Tensor) -> Tensor:
    kv_heads, _, size = arguments[-1].shape[2:]
    return qkv.new_empty((qkv.shape[0], qkv.shape[1] // size - 2 * kv_heads, size))


# [T (heads + 2 kv) d] -> queries [T heads d]. Keys and values go to `slots` (page * 64 + row; nowhere if negative).
# It takes both norms' weights [d], or neither.
rope = define(
    "rope(Tensor qkv, Tensor positions, Tensor slots, Tensor cos, Tensor sin, Tensor? q_norm, Tensor? k_norm, "
    "float eps, Tensor(a!) cache) -> Tensor",
    cpu=on_cpu,
    cuda=triton_form("rope", "rope"),
    fake=_queries,
)
