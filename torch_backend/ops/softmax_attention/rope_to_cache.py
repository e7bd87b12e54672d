"""The heads' norms and RoPE, as one op that also writes the keys and values to the cache."""

import torch
from torch import Tensor

from samesum.core.numerics.constants import GRADIENT_ROWS, KEY_BLOCK
from samesum.torch_backend.ops.library import define, triton_form
from samesum.torch_backend.ops.rows import sum_rows
from samesum.torch_backend.ops.rows.norm import backward_on_cpu, norm_on_cpu
from samesum.torch_backend.ops.softmax_attention.gates import without_gates


def rotated(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate the pairs (i, i + r/2) of the first r columns of [T heads d] in fp32, and round once.

    The tables are [positions r/2].
    """
    half = cos.shape[1]
    low, high, unrotated = x.float().tensor_split([half, 2 * half], dim=-1)
    cos = cos[positions, None]
    sin = sin[positions, None]
    return torch.cat([low * cos - high * sin, high * cos + low * sin, unrotated], dim=-1).to(x.dtype)


def write_to_cache(cache: Tensor, slots: Tensor, k: Tensor, v: Tensor) -> None:
    """Write keys and values [T kv_heads d] to their slots, none of which may be padding."""
    cache[slots // KEY_BLOCK, :, :, slots % KEY_BLOCK] = torch.stack([k, v], dim=1)


def _query_heads(qkv: Tensor, cache: Tensor, gated: bool) -> int:
    """Count the query heads in the joined projection."""
    _, _, kv_heads, _, head_size = cache.shape
    return (qkv.shape[1] // head_size - 2 * kv_heads) // (2 if gated else 1)


def _rope_to_cache(
    qkv: Tensor,
    positions: Tensor,
    slots: Tensor,
    cos: Tensor,
    sin: Tensor,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    eps: float,
    cache: Tensor,
    gated: bool = False,
) -> Tensor:
    _, _, kv_heads, _, head_size = cache.shape
    heads = _query_heads(qkv, cache, gated)
    if gated:
        qkv = without_gates(qkv, heads, head_size)
    q, k, v = qkv.view(len(qkv), heads + 2 * kv_heads, head_size).split([heads, kv_heads, kv_heads], dim=1)
    if q_norm is not None and k_norm is not None:
        q = norm_on_cpu(q, q_norm, eps)
        k = norm_on_cpu(k, k_norm, eps)
    q, k = rotated(torch.cat([q, k], dim=1), positions, cos, sin).split_with_sizes([heads, kv_heads], dim=1)
    is_real = slots >= 0
    if not is_real.all():
        slots, k, v = (by_token[is_real] for by_token in (slots, k, v))
    write_to_cache(cache, slots, k, v)
    return q.clone(memory_format=torch.contiguous_format)


def _queries_like(
    qkv: Tensor,
    positions: Tensor,
    slots: Tensor,
    cos: Tensor,
    sin: Tensor,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    eps: float,
    cache: Tensor,
    gated: bool = False,
) -> Tensor:
    return qkv.new_empty((qkv.shape[0], _query_heads(qkv, cache, gated), cache.shape[4]))


# Takes [T (heads + 2 kv_heads) d], writes the keys and values to `slots`, and gives the queries [T heads d].
# It takes the weights [d] of both norms, or of neither. The tables' width says how many columns it rotates.
# With `gated`, a gate follows each query in `qkv`, and is skipped.
rope_to_cache = define(
    "rope_to_cache(Tensor qkv, Tensor positions, Tensor slots, Tensor cos, Tensor sin, Tensor? q_norm, Tensor? k_norm, "
    "float eps, Tensor(a!) cache, bool gated=False) -> Tensor",
    cpu=_rope_to_cache,
    cuda=triton_form("rope", "rope"),
    fake=_queries_like,
)


def _rope_backward(
    grad: Tensor,
    heads: int,
    qkv: Tensor | None,
    q_norm: Tensor,
    k_norm: Tensor,
    eps: float,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
) -> tuple[Tensor, Tensor]:
    head_size = grad.shape[2]
    qk_heads = (grad.shape[1] + heads) // 2
    grad_qk = rotated(grad[:, :qk_heads], positions, cos, -sin)
    grad_norms = grad.new_empty((0, head_size), dtype=torch.float32)
    if qkv is not None:
        weights = torch.cat([q_norm.float().expand(heads, -1), k_norm.float().expand(qk_heads - heads, -1)])
        grad_qk, terms = backward_on_cpu(grad_qk, qkv.reshape(grad.shape)[:, :qk_heads], weights, eps)
        grad_norms = sum_rows.on_cpu(terms.flatten(1), None, GRADIENT_ROWS, torch.float32).view(qk_heads, head_size)
    return torch.cat([grad_qk, grad[:, qk_heads:]], dim=1).flatten(1), grad_norms


def _gradients_like(grad: Tensor, heads: int, qkv: Tensor | None, *_: object) -> tuple[Tensor, Tensor]:
    normed_heads = 0 if qkv is None else (grad.shape[1] + heads) // 2
    return grad.new_empty(grad.shape).flatten(1), grad.new_empty((normed_heads, grad.shape[2]), dtype=torch.float32)


_backward_kernel = triton_form("backward.rope", "rope_backward")

# Takes the gradients of the queries, keys and values [T (heads + 2 kv_heads) d], and gives that of `qkv`. Only the
# norms need `qkv` itself. With them, `grad_norms` is fp32 [(heads + kv_heads) d]: each head's term of the gradient of
# its norm's weight.
rope_backward = define(
    "rope_backward(Tensor grad, int heads, Tensor? qkv, Tensor? q_norm, Tensor? k_norm, float eps, Tensor positions, "
    "Tensor cos, Tensor sin) -> (Tensor grad_qkv, Tensor grad_norms)",
    cpu=_rope_backward,
    cuda=lambda grad, heads, *others: _backward_kernel(grad, *others, heads),
    fake=_gradients_like,
)
