"""Moves, pads and allocates the dimension along which a tensor's tokens are split between the ranks."""

from typing import Any

import torch
from torch import Tensor

from samesum.torch_backend.comm.channel import CHANNELS


def to_front(x: Tensor, dim: int) -> Tensor:
    """Return a detached view of `x`, with `dim` moved to the front."""
    return x.detach().movedim(dim, 0) if dim else x.detach()


def to_dim(x: Tensor, dim: int) -> Tensor:
    """Undo `to_front`: move dimension 0 to `dim`, and make the result contiguous."""
    return x.movedim(0, dim).contiguous()


def _shape_with(x: Tensor, dim: int, length: int) -> list[int]:
    """Return the shape of `x`, with `length` in place of its size along `dim`."""
    return [length if axis == dim % x.dim() else size for axis, size in enumerate(x.shape)]


def resized_rows(x: Tensor, rows: int, dim: int) -> Tensor:
    """Append zeros along `dim`, until `x` has `rows` there. It must not have more."""
    missing = rows - x.shape[dim]
    return torch.cat([x, x.new_zeros(_shape_with(x, dim, missing))], dim) if missing else x


def padded_rows(x: Tensor, ranks: int, dim: int = 0) -> Tensor:
    """Append zeros along `dim`, up to a multiple of `ranks`."""
    return resized_rows(x, x.shape[dim] + -x.shape[dim] % ranks, dim)


def scattered_like(x: Tensor, order: object, group: Any, dim: Any) -> Tensor:
    """Allocate the result of `reduce_scatter`, which has a rank's share of `dim`, rounded up."""
    ranks = CHANNELS[group].size
    return x.new_empty(_shape_with(x, dim, (x.shape[dim] + ranks - 1) // ranks))


def gathered_like(x: Tensor, rows: Any, group: Any, dim: Any) -> Tensor:
    """Allocate the result of `all_gather`, which has `rows` along `dim`, or those of all ranks if that is None."""
    if rows is None:
        rows = CHANNELS[group].size * x.shape[dim]
    return x.new_empty(_shape_with(x, dim, rows))
