"""The shapes of tensors whose tokens are split between the ranks."""

from typing import Any

import torch
from torch import Tensor

from samesum.torch_backend.comm.channel import CHANNELS


def to_front(x: Tensor, dim: int) -> Tensor:
    return x.detach().movedim(dim, 0) if dim else x.detach()


def to_dim(x: Tensor, dim: int) -> Tensor:
    return x.movedim(0, dim).contiguous()


def _resized(x: Tensor, dim: int, length: int) -> list[int]:
    return [length if axis == dim % x.dim() else size for axis, size in enumerate(x.shape)]


def resized_rows(x: Tensor, rows: int, dim: int) -> Tensor:
    """With zeros along `dim`, up to so many."""
    missing = rows - x.shape[dim]
    return torch.cat([x, x.new_zeros(_resized(x, dim, missing))], dim) if missing else x


def padded_rows(x: Tensor, ranks: int, dim: int = 0) -> Tensor:
    """Up to a multiple of `ranks`."""
    return resized_rows(x, x.shape[dim] + -x.shape[dim] % ranks, dim)


def scattered_like(x: Tensor, _: object, group: Any, dim: Any) -> Tensor:
    size = CHANNELS[group].size
    return x.new_empty(_resized(x, dim, (x.shape[dim] + size - 1) // size))


def gathered_like(x: Tensor, rows: Any, group: Any, dim: Any) -> Tensor:
    return x.new_empty(_resized(x, dim, CHANNELS[group].size * x.shape[dim] if rows is None else rows))
