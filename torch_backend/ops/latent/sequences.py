"""Latent attention on whole sequences, or on the branches of a `PrefixTree`, with a backward pass.

The forward pass runs the engine's kernels, in the absorbed form, over a cache of its own. It keeps only its inputs,
because the backward pass takes the expanded form.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samesum.core.numerics.constants import KEY_BLOCK
from samesum.torch_backend.ops.collectives.all_reduce import finish_leaf_sum
from samesum.torch_backend.ops.gradients import Backward, Gradients, Wanted
from samesum.torch_backend.ops.latent.absorbed import SEQUENCE_ARGUMENTS, Sequences, absorbed_attention
from samesum.torch_backend.ops.latent.compress import compress
from samesum.torch_backend.ops.latent.expanded import expanded_attention_backward
from samesum.torch_backend.ops.library import define
from samesum.torch_backend.ops.matmuls.gradients import input_gradient, parameter_gradients
from samesum.torch_backend.ops.matmuls.linear import linear
from samesum.torch_backend.ops.rows.norm import norm, norm_backward


def _attend_to_latents(
    q: Tensor,
    kv: Tensor,
    kv_norm: Tensor,
    weight: Tensor,
    eps: float,
    head_size: int,
    value_size: int,
    *sequence_arguments: Any,
) -> Tensor:
    sequences = Sequences(*sequence_arguments)
    cache = kv.new_empty((sequences.cache_pages, KEY_BLOCK, kv.shape[1]))
    compress(kv, q_norm=None, kv_norm=kv_norm, eps=eps, slots=sequences.slots, cache=cache, **sequences.rope)
    return absorbed_attention(
        q, cache, weight, sequences, head_size=head_size, value_size=value_size, rank=len(kv_norm)
    )


def _heads_like(
    q: Tensor, kv: Tensor, kv_norm: Tensor, weight: Tensor, eps: float, head_size: int, value_size: int, *_: object
) -> Tensor:
    return q.new_empty((q.shape[0], q.shape[1] // head_size * value_size))


def _sum_of_heads(grad: Tensor, weight: Tensor, head_borders: Sequence[int]) -> Tensor:
    """Multiply [T H n] by a weight [H*n K] into a partial [T K], with a chain for each leaf of heads."""
    cuts = [grad.shape[2] * border for border in head_borders]
    return input_gradient(grad.flatten(1), [weight], cuts=cuts, leaves=len(cuts) - 1)


def _backward(
    grad: Tensor,
    wanted: Wanted,
    q: Tensor,
    kv: Tensor,
    kv_norm: Tensor,
    weight: Tensor,
    eps: float,
    head_size: int,
    value_size: int,
    sequences: Sequences,
    head_borders: Sequence[int],
    group: str,
) -> Gradients:
    """Go back through the expanded form. Every rank ends with the whole gradients of `kv` and `kv_norm`."""
    heads = head_borders[-1]
    rank = kv_norm.shape[0]
    rotary_size = kv.shape[1] - rank
    raw_latents = kv[:, :rank].contiguous()
    latents = norm(raw_latents, kv_norm, eps)
    keys_and_values = linear(latents, weight, bias=None, borders=[0, rank])
    grad_q, grad_keys_and_values, grad_rotary_keys = expanded_attention_backward(
        grad.unflatten(1, (heads, value_size)),
        q.unflatten(1, (heads, head_size)),
        keys_and_values.unflatten(1, (heads, head_size - rotary_size + value_size)),
        kv[:, rank:],
        *sequences,
    )
    gradients = {"q": grad_q.flatten(1)} | parameter_gradients(grad_keys_and_values.flatten(1), latents, wanted)
    if "kv" not in wanted and "kv_norm" not in wanted:
        return gradients

    # Each head has a copy of the rotary key, which is a projection by an identity matrix.
    identities = torch.eye(rotary_size, dtype=kv.dtype, device=kv.device).repeat(heads, 1)
    partials = [
        _sum_of_heads(grad_keys_and_values, weight, head_borders),
        _sum_of_heads(grad_rotary_keys, identities, head_borders),
    ]
    grad_latents, grad_rotary_key = finish_leaf_sum(torch.cat(partials, dim=1), group).split([rank, rotary_size], dim=1)
    norm_weight = kv_norm.to(torch.promote_types(kv_norm.dtype, wanted.get("kv_norm", kv_norm.dtype)))
    grad_raw, grad_norm = norm_backward(
        grad_latents.contiguous(), raw_latents, norm_weight, eps=eps, grad_residual=None
    )
    return gradients | {"kv": torch.cat([grad_raw, grad_rotary_key], dim=1), "kv_norm": grad_norm}


# Runs `compress`, `absorb`, `latent_attention` and `head_values` on this rank's queries [T (heads d)] and on `kv`
# [T rank+r], and gives [T (heads v)]. `head_borders` are those of this rank's leaves, counted from its first head, and
# `group` names the ranks that hold the other heads, if there are any.
attend_to_latents = define(
    "attend_to_latents(Tensor q, Tensor kv, Tensor kv_norm, Tensor weight, float eps, int head_size, int value_size, "
    f"{SEQUENCE_ARGUMENTS}) -> Tensor",
    cpu=_attend_to_latents,
    fake=_heads_like,
    backward=Backward(_backward, 'int[]? head_borders=None, str group=""'),
)
