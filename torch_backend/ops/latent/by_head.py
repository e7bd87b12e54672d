"""The key and value projections, which act on each head's queries and results. An output is one rounded chain."""

import torch
from torch import Tensor

from samesum.torch_backend.ops.latent.compress import ANGLES, turned_end
from samesum.torch_backend.ops.library import define, triton_form


def _products(x: Tensor, weights: Tensor) -> Tensor:
    """[T heads K], [heads K N] -> [T heads N]"""
    return ((x.double().transpose(0, 1) @ weights.double()).float() + 0.0).to(x.dtype).transpose(0, 1)


def _absorb(
    q: Tensor, weight: Tensor, size: int, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: bool
) -> Tensor:
    if not (heads := q.shape[1] // size):
        return _absorbed_like(q, weight, size, positions, cos)
    q, keys, plain = q.unflatten(1, (heads, size)), weight.unflatten(0, (heads, -1)), size - 2 * cos.shape[1]
    return torch.cat([_products(q[..., :plain], keys[:, :plain]), turned_end(q, positions, cos, sin, interleaved)], 2)


def _absorbed_like(q: Tensor, weight: Tensor, size: int, _: Tensor, cos: Tensor, *__: object) -> Tensor:
    return q.new_empty((q.shape[0], q.shape[1] // size, weight.shape[1] + 2 * cos.shape[1]))


def _values(x: Tensor, weight: Tensor, size: int) -> Tensor:
    if not x.shape[1]:
        return _values_like(x, weight, size)
    return _products(x, weight.unflatten(0, (x.shape[1], -1))[:, -size:].mT).flatten(1).contiguous()


def _values_like(x: Tensor, _: Tensor, size: int) -> Tensor:
    return x.new_empty((x.shape[0], x.shape[1] * size))


# Queries [T (heads size)] -> [T heads rank+r], which stand against the rows of the cache
absorb = define(
    f"absorb(Tensor q, Tensor weight, int size, {ANGLES}) -> Tensor",
    cpu=_absorb,
    cuda=triton_form("latent.by_head", "absorb"),
    fake=_absorbed_like,
)
# [T heads rank] -> [T (heads size)]
head_values = define(
    "head_values(Tensor x, Tensor weight, int size) -> Tensor",
    cpu=_values,
    cuda=triton_form("latent.by_head", "head_values"),
    fake=_values_like,
)
