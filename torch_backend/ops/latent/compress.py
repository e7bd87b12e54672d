"""The norms of both latents, and the write to the cache."""

import torch
from torch import Tensor

from samesum.torch_backend.ops.cache.rope import turned
from samesum.torch_backend.ops.library import define, triton_form
from samesum.torch_backend.ops.rows.norm import norm_on_cpu

ANGLES = "Tensor positions, Tensor cos, Tensor sin, bool interleaved"


def turned_end(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """[T heads d] -> [T heads r]"""
    end = x[..., -2 * cos.shape[1] :]
    return turned(torch.cat([end[..., 0::2], end[..., 1::2]], -1) if interleaved else end, positions, cos, sin)


def on_cpu(
    x: Tensor, q_norm: Tensor | None, kv_norm: Tensor, eps: float, slots: Tensor, cache: Tensor,
    positions: Tensor, cos: Tensor, sin: Tensor, interleaved: bool,
) -> Tensor:  # fmt: skip
    q, kv = x.tensor_split([x.shape[1] - cache.shape[2]], dim=1)
    end = turned_end(kv[:, None], positions, cos, sin, interleaved)[:, 0]
    rows, real = torch.cat([norm_on_cpu(kv[:, : len(kv_norm)], kv_norm, eps), end], dim=1), slots >= 0
    cache.view(-1, cache.shape[2])[slots[real]] = rows[real]
    return q.clone(memory_format=torch.contiguous_format) if q_norm is None else norm_on_cpu(q, q_norm, eps)


# [T Q+rank+r] -> [T Q]: the queries, or with `q_norm` their normed latent. The rest goes to `slots`.
compress = define(
    "compress(Tensor x, Tensor? q_norm, Tensor kv_norm, float eps, Tensor slots, Tensor(a!) cache, "
    f"{ANGLES}) -> Tensor",
    cpu=on_cpu,
    cuda=triton_form("latent.compress", "compress"),
    fake=lambda x, *given: x.new_empty((x.shape[0], x.shape[1] - given[4].shape[2])),
)
