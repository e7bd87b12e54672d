"""Norms the latents of the queries and of the keys and values, and writes the latter to the cache."""

import torch
from torch import Tensor

from samesum.torch_backend.ops.library import define, triton_form
from samesum.torch_backend.ops.rows.norm import norm_on_cpu
from samesum.torch_backend.ops.softmax_attention.rope_to_cache import rotated

ROPE_ARGUMENTS = "Tensor positions, Tensor cos, Tensor sin, bool interleaved"


def rotary_part(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Return each head's last r columns after RoPE: [T heads d] -> [T heads r]."""
    rotary = x[..., -2 * cos.shape[1] :]
    if interleaved:
        rotary = torch.cat([rotary[..., 0::2], rotary[..., 1::2]], dim=-1)
    return rotated(rotary, positions, cos, sin)


def on_cpu(
    x: Tensor,
    q_norm: Tensor | None,
    kv_norm: Tensor,
    eps: float,
    slots: Tensor,
    cache: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
) -> Tensor:
    """Compute `compress`."""
    cache_width = cache.shape[2]
    q, kv = x.tensor_split([x.shape[1] - cache_width], dim=1)
    latent = norm_on_cpu(kv[:, : len(kv_norm)], kv_norm, eps)
    rotary_key = rotary_part(kv[:, None], positions, cos, sin, interleaved)[:, 0]
    cache_rows = torch.cat([latent, rotary_key], dim=1)
    has_slot = slots >= 0
    cache.view(-1, cache_width)[slots[has_slot]] = cache_rows[has_slot]
    if q_norm is None:
        return q.clone(memory_format=torch.contiguous_format)
    return norm_on_cpu(q, q_norm, eps)


def _fake(
    x: Tensor, q_norm: Tensor | None, kv_norm: Tensor, eps: float, slots: Tensor, cache: Tensor, *_: object
) -> Tensor:
    return x.new_empty((x.shape[0], x.shape[1] - cache.shape[2]))


# Returns the first Q columns, which are the queries, or with `q_norm` their normed latent: [T Q+rank+r] -> [T Q].
# The next `rank` columns are normed with `kv_norm`, and the last r get RoPE. Both go to the token's entry of `slots` in
# the cache, unless that is negative.
compress = define(
    "compress(Tensor x, Tensor? q_norm, Tensor kv_norm, float eps, Tensor slots, Tensor(a!) cache, "
    f"{ROPE_ARGUMENTS}) -> Tensor",
    cpu=on_cpu,
    cuda=triton_form("latent.compress", "compress"),
    fake=_fake,
)
