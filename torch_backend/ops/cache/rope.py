"""RoPE, which also fills the cache."""

from typing import Any

import torch
from torch import Tensor

from samesum.core.numerics.constants import GRADIENT_ROWS, KEY_BLOCK
from samesum.torch_backend.ops.library import define, triton_form
from samesum.torch_backend.ops.rows import sum_rows
from samesum.torch_backend.ops.rows.norm import backward_on_cpu, norm_on_cpu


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


def _backward(
    grad: Tensor, qkv: Tensor | None, q_norm: Any, k_norm: Any, eps: float, positions: Tensor, cos: Tensor, sin: Tensor,
    heads: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    (tokens, count, size), turning = grad.shape, (grad.shape[1] + heads) // 2
    own, by_head = turned(grad[:, :turning], positions, cos, -sin), grad.new_empty((0, size), dtype=torch.float32)
    if qkv is not None:
        weights = torch.cat([q_norm.float().expand(heads, size), k_norm.float().expand(turning - heads, size)])
        own, terms = backward_on_cpu(own, qkv.reshape(tokens, count, size)[:, :turning], weights, eps)
        by_head = sum_rows.on_cpu(terms.flatten(1), None, GRADIENT_ROWS, torch.float32).view(turning, size)
    return torch.cat([own, grad[:, turning:]], dim=1).flatten(1), by_head


def _gradients_like(grad: Tensor, qkv: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    normed = 0 if qkv is None else (grad.shape[1] + rest[-1]) // 2
    return grad.new_empty(grad.shape).flatten(1), grad.new_empty((normed, grad.shape[2]), dtype=torch.float32)


# The gradients of the queries, keys and values [T (heads + 2 kv) d] -> that of `qkv`, which only the norms need. And
# with those, fp32 [(heads + kv) d]: each head's share of its norm's weight's.
rope_backward = define(
    "rope_backward(Tensor grad, Tensor? qkv, Tensor? q_norm, Tensor? k_norm, float eps, Tensor positions, Tensor cos, "
    "Tensor sin, int heads) -> (Tensor, Tensor)",
    cpu=_backward,
    cuda=triton_form("backward.rope", "rope_backward"),
    fake=_gradients_like,
)
