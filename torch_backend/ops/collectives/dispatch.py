"""Sends tokens to the ranks that hold their experts, and sums what comes back. `ops.experts` describes the routes.

Each rank sends at most `capacity` rows, and `borders` has each rank's first expert, and the end. On symmetric memory a
row travels only to the ranks that need it. Other transports take an all-gather and an ordered reduce-scatter, with the
same bits.
"""

from collections.abc import Sequence

from torch import Tensor
from torch.nn.functional import pad

from samesum.torch_backend.arrays import describe
from samesum.torch_backend.comm.channel import CHANNELS
from samesum.torch_backend.ops.collectives.all_gather import all_gather
from samesum.torch_backend.ops.collectives.all_reduce import LEAF_ORDER
from samesum.torch_backend.ops.collectives.reduce_scatter import reduce_scatter
from samesum.torch_backend.ops.library import define, triton_form

_dispatch_kernel = triton_form("collectives.dispatch", "dispatch")
_combine_kernel = triton_form("collectives.dispatch", "combine")


def _empty_arrivals(
    x: Tensor, routes: Tensor, capacity: int, borders: Sequence[int], group: str
) -> tuple[Tensor, Tensor]:
    """Allocate the results of `dispatch`."""
    rows = CHANNELS[group].size * capacity
    return x.new_empty((rows, x.shape[1])), routes.new_empty((rows, routes.shape[1]))


def _dispatch(x: Tensor, routes: Tensor, capacity: int, borders: Sequence[int], group: str) -> tuple[Tensor, Tensor]:
    channel = CHANNELS[group]
    x = x.contiguous()
    if not channel.is_symmetric:
        padding = (0, 0, 0, capacity - len(x))
        arrived_x = all_gather(pad(x, padding), rows=None, group=group, dim=0)
        arrived_routes = all_gather(pad(routes, padding, value=-1), rows=None, group=group, dim=0)
        return arrived_x, arrived_routes

    arrived_x, arrived_routes = _empty_arrivals(x, routes, capacity, borders, group)
    x_by_rank = arrived_x.unflatten(0, (channel.size, capacity))
    routes_by_rank = arrived_routes.unflatten(0, (channel.size, capacity))
    # Each half of the exchange buffer holds the rows of all ranks, and then their routes at a multiple of 16 bytes.
    row_bytes = x_by_rank[0, 0].nbytes + routes_by_rank[0, 0].nbytes + 16
    chunks = channel.fitting(capacity, bytes_each=2 * channel.size * row_bytes)

    def move() -> None:
        workspace = channel.symmetric.workspace
        for rows in chunks:
            _dispatch_kernel(x[rows], routes[rows], borders, x_by_rank[:, rows], routes_by_rank[:, rows], workspace)

    channel.call(f"dispatch to {describe(x_by_rank)}", move)
    return arrived_x, arrived_routes


# Sends this rank's tokens x [T/r W], with their routes [T/r 2k], to the ranks that hold their experts.
# It returns what arrived from each rank in turn: rows [ranks*capacity W] and routes [ranks*capacity 2k].
# Where no row arrived, the route is all -1 and the row may hold anything.
dispatch = define(
    "dispatch(Tensor x, Tensor routes, SymInt capacity, int[] borders, str group) "
    "-> (Tensor arrived_x, Tensor arrived_routes)",
    cpu=_dispatch,
    fake=_empty_arrivals,
    collective=True,
)


def _combine(partial: Tensor, arrived: Tensor, routes: Tensor, borders: Sequence[int], group: str) -> Tensor:
    channel = CHANNELS[group]
    if not channel.is_symmetric:
        return reduce_scatter(partial, order=LEAF_ORDER, group=group, dim=0)[: len(routes)]

    out = partial.new_empty((len(routes), partial.shape[1]))
    partial_by_rank = partial.unflatten(0, (channel.size, -1))
    arrived_by_rank = arrived.unflatten(0, (channel.size, -1))
    capacity = partial_by_rank.shape[1]
    # Each half of the exchange buffer holds the rows of all ranks.
    chunks = channel.fitting(capacity, bytes_each=2 * channel.size * partial_by_rank[0, 0].nbytes)

    def move() -> None:
        workspace = channel.symmetric.workspace
        for rows in chunks:
            _combine_kernel(
                partial_by_rank[:, rows], arrived_by_rank[:, rows], routes[rows], borders, out[rows], workspace
            )

    channel.call(f"combine of {describe(partial_by_rank)}", move)
    return out


def _combine_fake(partial: Tensor, arrived: Tensor, routes: Tensor, *_: object) -> Tensor:
    return partial.new_empty((routes.shape[0], partial.shape[1]))


# Returns each row of `partial` to its token's rank, and sums the ranks' rows there: [ranks*capacity D] -> [T/r D].
# The order is "pairwise-narrow". `arrived` has the routes that `dispatch` returned, and `routes` those that it took.
combine = define(
    "combine(Tensor partial, Tensor arrived, Tensor routes, int[] borders, str group) -> Tensor",
    cpu=_combine,
    fake=_combine_fake,
    collective=True,
)
