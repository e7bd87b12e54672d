"""Dispatch and combine as ops, for experts that are spread over a group. `expert_ops` describes the routes.

Each rank sends at most `capacity` rows, and `borders` has each rank's first expert. On symmetric memory a row travels
only to the ranks that need it. Other transports take an all-gather and an ordered reduce-scatter, with the same bits.
"""

from collections.abc import Sequence

from torch import Tensor
from torch.nn.functional import pad

from samesum.torch_backend.arrays import describe
from samesum.torch_backend.comm import collective_ops
from samesum.torch_backend.comm.collective_ops import GROUPS
from samesum.torch_backend.comm.fused_ops import fitting
from samesum.torch_backend.library import define, triton_form

_dispatch_kernel = triton_form("collectives.dispatch", "dispatch")
_combine_kernel = triton_form("collectives.dispatch", "combine")


def _arrivals_like(x: Tensor, routes: Tensor, capacity: int, _: object, name: str) -> tuple[Tensor, Tensor]:
    rows = GROUPS[name].size * capacity
    return x.new_empty((rows, x.shape[1])), routes.new_empty((rows, routes.shape[1]))


def _dispatch(x: Tensor, routes: Tensor, capacity: int, borders: Sequence[int], name: str) -> tuple[Tensor, Tensor]:
    group, x = GROUPS[name], x.contiguous()
    if group.transport != "symmetric":
        padding = (0, 0, 0, capacity - len(x))
        return group.all_gather(pad(x, padding)), group.all_gather(pad(routes, padding, value=-1))
    arrivals = _arrivals_like(x, routes, capacity, borders, name)
    out, out_routes = (y.unflatten(0, (group.size, capacity)) for y in arrivals)
    chunks = fitting(group, capacity, 2 * group.size * max(out[0, 0].nbytes, out_routes[0, 0].nbytes))

    def move() -> None:
        for rows in chunks:
            _dispatch_kernel(
                x[rows], routes[rows], borders, out[:, rows], out_routes[:, rows], group._symmetric.workspace
            )

    group._call(f"dispatch to {describe(out)}", move)
    return arrivals


def _combine(partial: Tensor, arrived: Tensor, routes: Tensor, borders: Sequence[int], name: str) -> Tensor:
    group = GROUPS[name]
    if group.transport != "symmetric":
        return collective_ops.reduce_scatter(partial, "pairwise-narrow", name, 0)[: len(routes)]
    out = partial.new_empty((len(routes), partial.shape[1]))
    partial, arrived = (y.unflatten(0, (group.size, -1)) for y in (partial, arrived))
    chunks = fitting(group, partial.shape[1], group.size * partial[0, 0].nbytes)

    def move() -> None:
        for rows in chunks:
            _combine_kernel(
                partial[:, rows], arrived[:, rows], routes[rows], borders, out[rows], group._symmetric.workspace
            )

    group._call(f"combine of {describe(partial)}", move)
    return out


# [own W] and its routes -> the rows from all ranks [ranks*capacity W], and their routes
dispatch = define(
    "dispatch(Tensor x, Tensor routes, SymInt capacity, int[] borders, str group) -> (Tensor, Tensor)",
    cpu=_dispatch,
    fake=_arrivals_like,
    collective=True,
)
# partial [ranks*capacity D], with the routes that arrived and those that were sent -> [own D]
combine = define(
    "combine(Tensor partial, Tensor arrived, Tensor routes, int[] borders, str group) -> Tensor",
    cpu=_combine,
    fake=lambda partial, _, routes, *__: partial.new_empty((routes.shape[0], partial.shape[1])),
    collective=True,
)
