"""Applies each head's key projection to its queries, and its value projection to its results.

Each output is one chain, which is rounded to the input's dtype. A wider weight is rounded to that first.
"""

import torch
from torch import Tensor

from samesum.torch_backend.ops.latent.compress import ROPE_ARGUMENTS, rotary_part
from samesum.torch_backend.ops.library import define, triton_form


def _matmul_by_head(x: Tensor, weights: Tensor) -> Tensor:
    """Multiply each head's rows by its own matrix: [T heads K], [heads K N] -> [T heads N]."""
    products = (x.double().transpose(0, 1) @ weights.to(x.dtype).double()).float() + 0.0  # a chain never ends in -0.0
    return products.to(x.dtype).transpose(0, 1)


def _absorb_on_cpu(
    q: Tensor, weight: Tensor, size: int, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: bool
) -> Tensor:
    heads = q.shape[1] // size
    if not heads:
        return _absorb_fake(q, weight, size, positions, cos)
    q = q.unflatten(1, (heads, size))
    non_rotary = size - 2 * cos.shape[1]
    key_weights = weight.unflatten(0, (heads, -1))[:, :non_rotary]
    latent_queries = _matmul_by_head(q[..., :non_rotary], key_weights)
    return torch.cat([latent_queries, rotary_part(q, positions, cos, sin, interleaved)], dim=2)


def _absorb_fake(q: Tensor, weight: Tensor, size: int, positions: Tensor, cos: Tensor, *_: object) -> Tensor:
    return q.new_empty((q.shape[0], q.shape[1] // size, weight.shape[1] + 2 * cos.shape[1]))


# Turns queries with heads of `size` columns into ones whose keys are the rows of the cache:
# [T (heads size)] -> [T heads rank+r]. A head's last r columns get RoPE, and the others go through its key projection.
absorb = define(
    f"absorb(Tensor q, Tensor weight, int size, {ROPE_ARGUMENTS}) -> Tensor",
    cpu=_absorb_on_cpu,
    cuda=triton_form("latent.by_head", "absorb"),
    fake=_absorb_fake,
)


def _head_values_on_cpu(x: Tensor, weight: Tensor, size: int) -> Tensor:
    heads = x.shape[1]
    if not heads:
        return _head_values_fake(x, weight, size)
    value_weights = weight.unflatten(0, (heads, -1))[:, -size:]
    return _matmul_by_head(x, value_weights.mT).flatten(1).contiguous()


def _head_values_fake(x: Tensor, weight: Tensor, size: int) -> Tensor:
    return x.new_empty((x.shape[0], x.shape[1] * size))


# Projects each head's result of `latent_attention` to its `size` values: [T heads rank] -> [T (heads size)].
head_values = define(
    "head_values(Tensor x, Tensor weight, int size) -> Tensor",
    cpu=_head_values_on_cpu,
    cuda=triton_form("latent.by_head", "head_values"),
    fake=_head_values_fake,
)
