"""The collectives as ops. An op's arguments are plain values, so it takes its group and its order by name."""

from typing import TYPE_CHECKING

from torch import Tensor

from samesum.core.numerics.orders import as_order
from samesum.torch_backend.library import define

if TYPE_CHECKING:
    from samesum.torch_backend.comm.group import Group

GROUPS: dict[str, "Group"] = {}


def register(group: "Group") -> str:
    GROUPS[name := f"{len(GROUPS)}-of-{group.size}"] = group
    return name


def _scattered(x: Tensor, _: str, group: str) -> Tensor:
    size = GROUPS[group].size
    return x.new_empty(((x.shape[0] + size - 1) // size, *x.shape[1:]))


def _gathered(x: Tensor, rows: int | None, group: str) -> Tensor:
    return x.new_empty((GROUPS[group].size * x.shape[0] if rows is None else rows, *x.shape[1:]))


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
    "reduce_scatter(Tensor x, str order, str group) -> Tensor",
    cpu=lambda x, order, group: GROUPS[group]._reduce_scatter(x.detach(), as_order(order)),
    fake=_scattered,
    collective=True,
)
all_gather = define(
    "all_gather(Tensor x, SymInt? rows, str group) -> Tensor",
    cpu=lambda x, rows, group: GROUPS[group]._all_gather(x.detach(), rows),
    fake=_gathered,
    collective=True,
)
