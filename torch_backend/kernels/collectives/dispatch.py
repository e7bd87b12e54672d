# mypy: disable-error-code="no-untyped-def, assignment"
"""Dispatch and combine: a token's row goes only to the ranks that hold its experts, and their partials come back.

Each has one barrier, between its writes and its reads. Calls take the two halves of the exchange buffer in turn: a rank
that has passed the next call's barrier knows that its peers have read this half. A half holds `capacity` rows for each
source. A token's route is int32 [2k]: its k experts, and then the bits of their weights.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from samesum.core.numerics import trees
from samesum.core.numerics.formats import ceil_div, next_power_of_two
from samesum.core.numerics.trees import Sum
from samesum.torch_backend.kernels import imitation, launcher
from samesum.torch_backend.kernels.collectives.progress import grid_barrier, grid_epoch
from samesum.torch_backend.kernels.collectives.sums import add_in_order, plan
from samesum.torch_backend.kernels.collectives.workspace import Workspace
from samesum.torch_backend.kernels.functions import negative_zero

WARPS = 8
TILE_BYTES = WARPS * 32 * 16
_NOT_SPECIALISED = ["tokens", "capacity", "source_rows", "rank", "call"]


@triton.jit
def _load_route(routes, row, exists, CHOSEN: tl.constexpr):
    """Return a token's route, padded with -1 to a power of two. It is all -1 unless the token `exists`."""
    fields = tl.arange(0, triton.next_power_of_2(2 * CHOSEN))
    return tl.load(routes + row * 2 * CHOSEN + fields, (fields < 2 * CHOSEN) & exists, other=-1)


@triton.jit
def _store_route(routes, row, route, CHOSEN: tl.constexpr):
    fields = tl.arange(0, route.shape[0])
    tl.store(routes + row * 2 * CHOSEN + fields, route, fields < 2 * CHOSEN)


@triton.jit
def _has_expert_in(route, start, stop, CHOSEN: tl.constexpr):
    """Return whether one of the token's experts is in [start, stop)."""
    is_expert = tl.arange(0, route.shape[0]) < CHOSEN
    matches = is_expert & (route >= start) & (route < stop)
    return tl.max(matches.to(tl.int32)) != 0


@triton.jit
def _copy_row(source, target, width, TILE: tl.constexpr):
    for start in range(0, width, TILE):
        columns = start + tl.arange(0, TILE)
        tl.store(target + columns, tl.load(source + columns, columns < width), columns < width)


@triton.jit(do_not_specialize=_NOT_SPECIALISED)
def _dispatch(
    x,
    routes,
    row_buffers,  # every rank's
    route_buffers,
    local_rows,  # this rank's
    local_routes,
    out,
    out_routes,
    tokens,
    capacity,
    source_rows,  # In `out` and `out_routes`, the sources' rows start this many rows apart.
    width,
    borders,
    half_length,  # of the buffer, in elements of x
    route_half_length,  # and in int32
    arrived,
    flags,
    state,
    rank,
    call,
    CHOSEN: tl.constexpr,
    TILE: tl.constexpr,
):
    """Send each token's row to the ranks that hold its experts, and copy the rows that come here to `out`."""
    RANKS: tl.constexpr = len(row_buffers)
    epoch = grid_epoch(flags, rank) + 1
    half = epoch & 1
    row_buffers = [buffer + half * half_length for buffer in row_buffers]
    local_rows += half * half_length
    route_buffers = [buffer + half * route_half_length for buffer in route_buffers]
    local_routes += half * route_half_length

    # Every rank gets a route for every row. It is all -1 where the row does not come.
    for row in range(tl.program_id(0), capacity, tl.num_programs(0)):
        route = _load_route(routes, row, row < tokens, CHOSEN)
        slot = rank * capacity + row
        for peer in tl.static_range(RANKS):
            is_wanted = _has_expert_in(route, borders[peer], borders[peer + 1], CHOSEN)
            _store_route(route_buffers[peer], slot, tl.where(is_wanted, route, -1), CHOSEN)
            if is_wanted:
                _copy_row(x + row * width, row_buffers[peer] + slot * width, width, TILE)
    imitation.await_link(state, 0)
    grid_barrier(arrived, flags, state, rank, epoch, call, RANKS)  # Every row has arrived.

    for row in range(tl.program_id(0), capacity, tl.num_programs(0)):
        for source in range(RANKS):
            slot = source * capacity + row
            out_row = (source * source_rows + row).to(tl.int64)
            _store_route(out_routes, out_row, _load_route(local_routes, slot, True, CHOSEN), CHOSEN)
            has_come = tl.load(local_routes + slot * 2 * CHOSEN) >= 0
            if has_come:
                _copy_row(local_rows + slot * width, out + out_row * width, width, TILE)


@triton.jit(do_not_specialize=_NOT_SPECIALISED)
def _combine(
    partial,
    received_routes,
    routes,
    row_buffers,  # every rank's
    local_rows,  # this rank's
    out,
    tokens,
    capacity,
    source_rows,  # In `partial` and `received_routes`, the sources' rows start this many rows apart.
    width,
    borders,
    half_length,  # of the buffer, in elements
    arrived,
    flags,
    state,
    rank,
    call,
    PLAN: tl.constexpr,
    CHOSEN: tl.constexpr,
    TILE: tl.constexpr,
):
    """Send each partial back to its token's rank, and add those that come here.

    They are added along the ranks' pairwise tree, with a rounding after each add, and -0.0 for a rank that had no part.
    """
    RANKS: tl.constexpr = len(row_buffers)
    epoch = grid_epoch(flags, rank) + 1
    half = epoch & 1
    row_buffers = [buffer + half * half_length for buffer in row_buffers]
    local_rows += half * half_length

    for row in range(tl.program_id(0), capacity, tl.num_programs(0)):
        for source in tl.static_range(RANKS):
            partial_row = (source * source_rows + row).to(tl.int64)
            has_come = tl.load(received_routes + partial_row * 2 * CHOSEN) >= 0
            if has_come:
                values = partial + partial_row * width
                _copy_row(values, row_buffers[source] + (rank * capacity + row) * width, width, TILE)
    imitation.await_link(state, 0)
    grid_barrier(arrived, flags, state, rank, epoch, call, RANKS)  # Every partial has arrived.

    for row in range(tl.program_id(0), tokens, tl.num_programs(0)):
        route = _load_route(routes, row, True, CHOSEN)
        has_part = ()
        for peer in tl.static_range(RANKS):
            has_part = has_part + (_has_expert_in(route, borders[peer], borders[peer + 1], CHOSEN),)
        for start in range(0, width, TILE):
            columns = start + tl.arange(0, TILE)
            terms = ()
            for peer in tl.static_range(RANKS):
                pointers = local_rows + (peer * capacity + row) * width + columns
                term = tl.load(pointers, (columns < width) & has_part[peer])
                terms = terms + (tl.where(has_part[peer], term, negative_zero().to(term.dtype)),)
            tl.store(out + row * width + columns, add_in_order(terms, PLAN, RANKS), columns < width)


def dispatch(
    x: torch.Tensor,
    routes: torch.Tensor,
    borders: Sequence[int],
    out: torch.Tensor,
    out_routes: torch.Tensor,
    space: Workspace,
) -> None:
    """Send this rank's tokens to their experts' ranks, and receive the tokens for this rank's experts.

    Args:
        x: [T W], with at most `capacity` tokens.
        routes: int32 [T 2k].
        borders: The borders of the ranks' experts.
        out: [ranks capacity W], by source. A row that does not come here is left as it was.
        out_routes: int32 [ranks capacity 2k]. The route of such a row becomes all -1.
        space: The group's workspace.
    """
    _, capacity, width = out.shape
    chosen = routes.shape[1] // 2
    row_buffers = space.exchange.views(x.dtype)
    routes_start = ceil_div(out.nbytes, 16) * 4  # In a half of the buffer, the routes follow the rows.
    route_buffers = tuple(buffer[routes_start:] for buffer in space.exchange.views(torch.int32))
    source_rows = out.stride(0) // width
    half_length = len(row_buffers[0]) // 2
    route_half_length = space.stage_bytes // 8
    tile = min(TILE_BYTES // x.itemsize, next_power_of_two(width))
    space.book(x.nbytes * min(chosen, space.ranks - 1))  # at most
    launcher.run(
        _dispatch,
        (min(capacity, space.blocks),),
        x,
        routes,
        row_buffers,
        route_buffers,
        row_buffers[space.rank],
        route_buffers[space.rank],
        out,
        out_routes,
        len(x),
        capacity,
        source_rows,
        width,
        tuple(borders),
        half_length,
        route_half_length,
        *space.link(space.arrived),
        chosen,
        tile,
        num_warps=WARPS,
        num_stages=1,
    )


def combine(
    partial: torch.Tensor,
    received_routes: torch.Tensor,
    routes: torch.Tensor,
    borders: Sequence[int],
    out: torch.Tensor,
    space: Workspace,
) -> None:
    """Return the partials to the ranks that dispatched their tokens, and sum those of this rank's tokens.

    Args:
        partial: [ranks capacity D], this rank's term for each row that it received.
        received_routes: int32 [ranks capacity 2k], the `out_routes` of `dispatch`.
        routes: int32 [T 2k], those of this rank's tokens.
        borders: The borders of the ranks' experts.
        out: [T D].
        space: The group's workspace.
    """
    ranks, capacity, width = partial.shape
    chosen = routes.shape[1] // 2
    row_buffers = space.exchange.views(out.dtype)
    source_rows = partial.stride(0) // width
    half_length = len(row_buffers[0]) // 2
    tile = min(TILE_BYTES // out.itemsize, next_power_of_two(width))
    space.book(out.nbytes * min(chosen, ranks - 1))
    launcher.run(
        _combine,
        (min(capacity, space.blocks),),
        partial,
        received_routes,
        routes,
        row_buffers,
        row_buffers[space.rank],
        out,
        len(out),
        capacity,
        source_rows,
        width,
        tuple(borders),
        half_length,
        *space.link(space.arrived),
        plan(Sum(trees.pairwise(ranks), narrow=True), ranks),
        chosen,
        tile,
        num_warps=WARPS,
        num_stages=1,
    )
