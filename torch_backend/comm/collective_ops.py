"""The collectives as ops. An op's arguments are plain values, so it takes its group and its order by name."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from samesum.core.numerics.orders import as_order
from samesum.torch_backend.library import define

if TYPE_CHECKING:
    from samesum.torch_backend.comm.group import Group

GROUPS: dict[str, "Group"] = {}


def register(group: "Group") -> str:
    GROUPS[name := f"{len(GROUPS)}-of-{group.size}"] = group
    return name


def _to_front(x: Tensor, dim: int) -> Tensor:
    return x.detach().movedim(dim, 0) if dim else x.detach()


def to_dim(x: Tensor, dim: int) -> Tensor:
    return x.movedim(0, dim).contiguous()


def _resized(x: Tensor, dim: int, length: int) -> list[int]:
    return [length if axis == dim % x.dim() else size for axis, size in enumerate(x.shape)]


def padded_rows(x: Tensor, ranks: int, dim: int = 0) -> Tensor:
    """With zeros along `dim`, up to a multiple of `ranks`."""
    missing = -x.shape[dim] % ranks
    return torch.cat([x, x.new_zeros(_resized(x, dim, missing))], dim) if missing else x


def scattered_like(x: Tensor, _: object, group: Any, dim: Any) -> Tensor:
    size = GROUPS[group].size
    return x.new_empty(_resized(x, dim, (x.shape[dim] + size - 1) // size))


def gathered_like(x: Tensor, rows: Any, group: Any, dim: Any) -> Tensor:
    return x.new_empty(_resized(x, dim, GROUPS[group].size * x.shape[dim] if rows is None else rows))


def _own_rows(x: Tensor, name: str, dim: int) -> Tensor:
    group = GROUPS[name]
    own = padded_rows(x.detach(), group.size, dim).tensor_split(group.size, dim)[group.rank]
    return own.clone(memory_format=torch.contiguous_format)


all_reduce = define(
    "all_reduce(Tensor x, str order, str group) -> Tensor",
    cpu=lambda x, order, group: GROUPS[group]._all_reduce(x.detach(), as_order(order)),
    fake=lambda x, *_: x.new_empty(x.shape),
    collective=True,
)
library_all_reduce = define(
    "library_all_reduce(Tensor x, str group) -> Tensor",
    cpu=lambda x, group: GROUPS[group]._library_all_reduce(x.detach()),
    fake=lambda x, *_: x.new_empty(x.shape),
    collective=True,
)
reduce_scatter = define(
    "reduce_scatter(Tensor x, str order, str group, int dim) -> Tensor",
    cpu=lambda x, order, group, dim: to_dim(GROUPS[group]._reduce_scatter(_to_front(x, dim), as_order(order)), dim),
    fake=scattered_like,
    collective=True,
)
all_gather = define(
    "all_gather(Tensor x, SymInt? rows, str group, int dim) -> Tensor",
    cpu=lambda x, rows, group, dim: to_dim(GROUPS[group]._all_gather(_to_front(x, dim), rows), dim),
    fake=gathered_like,
    collective=True,
)
# The rows that reduce_scatter would give this rank, of a tensor that all ranks hold.
own_rows = define(
    "own_rows(Tensor x, str group, int dim) -> Tensor",
    cpu=_own_rows,
    fake=lambda x, group, dim: scattered_like(x, None, group, dim),
)
