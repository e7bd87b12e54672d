"""The gradients of latent attention's heads in the expanded form, which is ordinary attention with partial RoPE.

Each head gets its own key and value, and runs forward again, so the softmax's weights agree with their own sums. A
head's rotary dimensions move to its front, where ordinary attention has them, and zeros fill the queries, keys and
values to one size. Those zeros end every chain, and so change no bit.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from samesum.core.numerics.constants import KEY_BLOCK
from samesum.core.numerics.formats import next_power_of_two
from samesum.torch_backend.ops.latent.absorbed import SEQUENCE_ARGUMENTS, Sequences
from samesum.torch_backend.ops.library import define
from samesum.torch_backend.ops.softmax_attention import paged
from samesum.torch_backend.ops.softmax_attention.backward import attention_backward
from samesum.torch_backend.ops.softmax_attention.rope_to_cache import rope_backward, rope_to_cache

_LEAST_SIZE = 16  # of a head that a kernel's dot takes


def _by_halves(rotary: Tensor, interleaved: bool) -> Tensor:
    """View rotary dimensions [... r] as [... 2 r/2], with the first of every pair and then the second."""
    return rotary.unflatten(-1, (-1, 2)).mT if interleaved else rotary.unflatten(-1, (2, -1))


def _joined_heads(q: Tensor, keys_and_values: Tensor, rotary_key: Tensor, size: int, interleaved: bool) -> Tensor:
    """Lay out the queries, keys and values as ordinary attention takes them before RoPE: [T 3 H size]."""
    tokens, heads, head_size = q.shape
    rotary_size = rotary_key.shape[1]
    plain_size = head_size - rotary_size
    values = keys_and_values[..., plain_size:]
    qkv = q.new_zeros((tokens, 3, heads, size))
    rotary_parts = _by_halves(qkv[..., :rotary_size], interleaved=False)
    rotary_parts[:, 0] = _by_halves(q[..., plain_size:], interleaved)
    rotary_parts[:, 1] = _by_halves(rotary_key[:, None], interleaved)
    qkv[:, 0, :, rotary_size:head_size] = q[..., :plain_size]
    qkv[:, 1, :, rotary_size:head_size] = keys_and_values[..., :plain_size]
    qkv[:, 2, :, : values.shape[2]] = values
    return qkv


def _gradients_like(
    grad: Tensor, q: Tensor, keys_and_values: Tensor, rotary_key: Tensor, *_: object
) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(keys_and_values.shape), q.new_empty((*q.shape[:2], rotary_key.shape[1]))


def _expanded_attention_backward(
    grad: Tensor, q: Tensor, keys_and_values: Tensor, rotary_key: Tensor, *sequence_arguments: Any
) -> tuple[Tensor, Tensor, Tensor]:
    if not q.numel():
        return _gradients_like(grad, q, keys_and_values, rotary_key)
    sequences = Sequences(*sequence_arguments)
    interleaved = sequences.interleaved
    tokens, heads, head_size = q.shape
    value_size = grad.shape[2]
    rotary_size = rotary_key.shape[1]
    plain_size = head_size - rotary_size
    size = next_power_of_two(max(head_size, value_size, _LEAST_SIZE))
    angles = {"positions": sequences.positions, "cos": sequences.cos, "sin": sequences.sin}
    rope = {**angles, "q_norm": None, "k_norm": None, "eps": 0.0}

    cache = q.new_empty((sequences.cache_pages, 2, heads, KEY_BLOCK, size))
    qkv = _joined_heads(q, keys_and_values, rotary_key, size, interleaved)
    rotated_q = rope_to_cache(qkv.flatten(1), slots=sequences.slots, cache=cache, **rope)
    del qkv
    sums = q.new_empty((tokens, heads, 2), dtype=torch.float32)
    attend = paged.on_gpu if q.is_cuda else paged.on_cpu
    heads_per_kv = 1
    skipped_heads = 0
    layout = (sequences.extents, sequences.host_extents, sequences.pages)
    results = attend(
        rotated_q, cache, *layout, heads_per_kv, skipped_heads, sequences.scale, sequences.version, sums=sums
    )
    grad_rotated = attention_backward(
        pad(grad, (0, size - value_size)),
        q=rotated_q,
        cache=cache,
        heads=results.view(rotated_q.shape),
        sums=sums,
        host_extents=sequences.host_extents,
        head_borders=[0, heads],
        heads_per_kv=heads_per_kv,
        scale=sequences.scale,
        version=sequences.version,
        window=None,
        value_size=value_size,
    )
    del rotated_q, cache, results
    grad_qkv, _ = rope_backward(grad_rotated, heads, qkv=None, **rope)
    dq, dk, dv = grad_qkv.view(tokens, 3, heads, size).unbind(1)

    grad_q, grad_keys_and_values, grad_rotary_keys = _gradients_like(grad, q, keys_and_values, rotary_key)
    grad_q[..., :plain_size] = dq[..., rotary_size:head_size]
    grad_keys_and_values[..., :plain_size] = dk[..., rotary_size:head_size]
    grad_keys_and_values[..., plain_size:] = dv[..., :value_size]
    _by_halves(grad_q[..., plain_size:], interleaved).copy_(_by_halves(dq[..., :rotary_size], interleaved=False))
    _by_halves(grad_rotary_keys, interleaved).copy_(_by_halves(dk[..., :rotary_size], interleaved=False))
    return grad_q, grad_keys_and_values, grad_rotary_keys


# Takes the gradient [T H v] of the heads' results, their queries [T H d], their `keys_and_values` [T H d-r+v] and the
# `rotary_key` [T r] that they share, all from before RoPE. It gives the gradients of those three, and that of the
# last for each head, as [T H r].
expanded_attention_backward = define(
    "expanded_attention_backward(Tensor grad, Tensor q, Tensor keys_and_values, Tensor rotary_key, "
    f"{SEQUENCE_ARGUMENTS}) -> (Tensor grad_q, Tensor grad_keys_and_values, Tensor grad_rotary_keys)",
    cpu=_expanded_attention_backward,
    fake=_gradients_like,
)
