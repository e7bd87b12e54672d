"""Dispatch and combine as ops, for experts that are spread over the ranks. `experts` describes the routes.

Each rank sends at most `capacity` rows, and `borders` has each rank's first expert. On symmetric memory a row travels
only to the ranks that need it. Other transports take an all-gather and an ordered reduce-scatter, with the same bits.
"""

from collections.abc import Sequence

from torch import Tensor
from torch.nn.functional import pad

from samesum.torch_backend.arrays import describe
from samesum.torch_backend.comm.channel import CHANNELS
from samesum.torch_backend.ops.collectives.all_gather import all_gather
from samesum.torch_backend.ops.collectives.reduce_scatter import reduce_scatter
from samesum.torch_backend.ops.library import define, triton_form

_dispatch_kernel = triton_form("collectives.dispatch", "dispatch")
_combine_kernel = triton_form("collectives.dispatch", "combine")


def _arrivals_like(x: Tensor, routes: Tensor, capacity: int, _: object, name: str) -> tuple[Tensor, Tensor]:
    rows = CHANNELS[name].size * capacity
    return x.new_empty((rows, x.shape[1])), routes.new_empty((rows, routes.shape[1]))


def _dispatch(x: Tensor, routes: Tensor, capacity: int, borders: Sequence[int], name: str) -> tuple[Tensor, Tensor]:
    channel, x = CHANNELS[name], x.contiguous()
    if not channel.is_symmetric:
        padding = (0, 0, 0, capacity - len(x))
        return all_gather(pad(x, padding), None, name, 0), all_gather(pad(routes, padding, value=-1), None, name, 0)
    arrivals = _arrivals_like(x, routes, capacity, borders, name)
    out, out_routes = (y.unflatten(0, (channel.size, capacity)) for y in arrivals)
    chunks = channel.fitting(capacity, 2 * channel.size * (out[0, 0].nbytes + out_routes[0, 0].nbytes + 16))

    def move() -> None:
        for rows in chunks:
            _dispatch_kernel(
                x[rows], routes[rows], borders, out[:, rows], out_routes[:, rows], channel.symmetric.workspace
            )

    channel.call(f"dispatch to {describe(out)}", move)
    return arrivals


def _combine(partial: Tensor, arrived: Tensor, routes: Tensor, borders: Sequence[int], name: str) -> Tensor:
    channel = CHANNELS[name]
    if not channel.is_symmetric:
        return reduce_scatter(partial, "pairwise-narrow", name, 0)[: len(routes)]
    out = partial.new_empty((len(routes), partial.shape[1]))
    partial, arrived = (y.unflatten(0, (channel.size, -1)) for y in (partial, arrived))
    chunks = channel.fitting(partial.shape[1], 2 * channel.size * partial[0, 0].nbytes)

    def move() -> None:
        for rows in chunks:
            _combine_kernel(
                partial[:, rows], arrived[:, rows], routes[rows], borders, out[rows], channel.symmetric.workspace
            )

    channel.call(f"combine of {describe(partial)}", move)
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
