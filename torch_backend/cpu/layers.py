"""The row-wise ops. `ops` has their shapes."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from samesum.core.numerics import trees
from samesum.core.numerics.constants import KEY_BLOCK, LOG2_E
from samesum.core.numerics.trees import Sum
from samesum.torch_backend.comm.distributed import add_in_order
from samesum.torch_backend.cpu.functions import exp2, inverse_rms

WEIGHT_TILE = 1 << 18  # elements of a weight that are widened at a time, to stay in the cache


def logits(x: Tensor, head: Tensor) -> Tensor:
    wide, rows = x.double(), max(WEIGHT_TILE // max(head.shape[1], 1), 64)
    return torch.cat([(wide @ part.double().T).float() for part in head.split(rows)], dim=-1) + 0.0


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, borders: Sequence[int]) -> Tensor:
    leaves = x.new_full((len(borders) - 1, *x.shape[:-1], len(weight)), -0.0, dtype=torch.float32)
    for leaf, (start, stop) in zip(leaves, pairwise(borders), strict=True):
        if stop > start:
            leaf.copy_(logits(x[..., start:stop], weight[:, start:stop]))
    return join_leaves(leaves, bias, x.dtype)


def join_leaves(leaves: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    if bias is not None:
        leaves[0] += bias
    return add_in_order(leaves.to(dtype), Sum(trees.pairwise(len(leaves)), narrow=True))


def norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float().contiguous()
    return (wide * inverse_rms(wide, eps) * weight.float()).to(x.dtype)


def add_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    residual = (x.float() + residual.float()).to(x.dtype).contiguous()
    return norm(residual, weight, eps), residual


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.float().contiguous().tensor_split(2, dim=-1)
    return (gate / (1 + exp2(gate * -LOG2_E)) * up).to(x.dtype)


def rope(
    qkv: Tensor,
    positions: Tensor,
    slots: Tensor,
    cos: Tensor,
    sin: Tensor,
    norms: Tensor | None,
    eps: float,
    cache: Tensor,
) -> Tensor:
    kv_heads, size = cache.shape[2], cache.shape[4]
    heads = qkv.shape[1] // size - 2 * kv_heads
    q, k, v = qkv.view(len(qkv), heads + 2 * kv_heads, size).split([heads, kv_heads, kv_heads], dim=1)
    if norms is not None:
        q, k = norm(q, norms[0], eps), norm(k, norms[1], eps)
    cos, sin = cos[positions, None], sin[positions, None]

    def turn(x: Tensor) -> Tensor:
        low, high = x.float().tensor_split(2, dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(x.dtype)

    real = slots >= 0
    cache[slots[real] // KEY_BLOCK, :, :, slots[real] % KEY_BLOCK] = torch.stack([turn(k), v], dim=1)[real]
    return turn(q)
