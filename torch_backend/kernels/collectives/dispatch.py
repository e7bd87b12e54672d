# mypy: disable-error-code="no-untyped-def, assignment"
"""Dispatch and combine: a token's row goes only to the ranks that hold its experts, and their partials come back.

Each has one barrier, between its writes and its reads. Calls take the two halves of the exchange buffer in turn: a rank
that has passed the next call's barrier knows that its peers have read this half. A half holds `capacity` rows for each
source. Combine adds the partials along the ranks' pairwise tree, with -0.0 for a rank that had no part.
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
_COUNTS = ["own", "capacity", "stride", "rank", "call"]


@triton.jit
def _load_route(routes, row, real, CHOSEN: tl.constexpr):
    fields = tl.arange(0, triton.next_power_of_2(2 * CHOSEN))
    return tl.load(routes + row * 2 * CHOSEN + fields, (fields < 2 * CHOSEN) & real, other=-1)


@triton.jit
def _store_route(routes, row, route, CHOSEN: tl.constexpr):
    fields = tl.arange(0, route.shape[0])
    tl.store(routes + row * 2 * CHOSEN + fields, route, fields < 2 * CHOSEN)


@triton.jit
def _names_any(route, first, stop, CHOSEN: tl.constexpr):
    """Whether one of the token's experts is in [first, stop)."""
    return tl.max(((tl.arange(0, route.shape[0]) < CHOSEN) & (route >= first) & (route < stop)).to(tl.int32)) != 0


@triton.jit
def _copy_row(source, target, width, TILE: tl.constexpr):
    for start in range(0, width, TILE):
        columns = start + tl.arange(0, TILE)
        tl.store(target + columns, tl.load(source + columns, columns < width), columns < width)


@triton.jit(do_not_specialize=_COUNTS)
def _dispatch(
    x, routes, stages, route_stages, stage, route_stage, out, out_routes, own, capacity, stride, width, borders,
    half, route_half, counter, flags, state, rank, call, CHOSEN: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """In `out` and `out_routes`, the sources' rows start `stride` apart."""
    RANKS: tl.constexpr = len(stages)
    epoch = grid_epoch(flags, rank) + 1
    stages, stage = [each + (epoch & 1) * half for each in stages], stage + (epoch & 1) * half
    route_stages = [each + (epoch & 1) * route_half for each in route_stages]
    route_stage += (epoch & 1) * route_half
    for row in range(tl.program_id(0), capacity, tl.num_programs(0)):
        route, there = _load_route(routes, row, row < own, CHOSEN), rank * capacity + row
        for peer in tl.static_range(RANKS):
            wanted = _names_any(route, borders[peer], borders[peer + 1], CHOSEN)
            _store_route(route_stages[peer], there, tl.where(wanted, route, -1), CHOSEN)
            if wanted:
                _copy_row(x + row * width, stages[peer] + there * width, width, TILE)
    imitation.await_link(state, 0)
    grid_barrier(counter, flags, state, rank, epoch, call, RANKS)  # every row has arrived

    for row in range(tl.program_id(0), capacity, tl.num_programs(0)):
        for source in range(RANKS):
            here, there = source * capacity + row, (source * stride + row).to(tl.int64)
            _store_route(out_routes, there, _load_route(route_stage, here, True, CHOSEN), CHOSEN)
            if tl.load(route_stage + here * 2 * CHOSEN) >= 0:
                _copy_row(stage + here * width, out + there * width, width, TILE)


@triton.jit(do_not_specialize=_COUNTS)
def _combine(
    partial, arrived, routes, stages, stage, out, own, capacity, stride, width, borders,
    half, counter, flags, state, rank, call, PLAN: tl.constexpr, CHOSEN: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    RANKS: tl.constexpr = len(stages)
    epoch = grid_epoch(flags, rank) + 1
    stages, stage = [each + (epoch & 1) * half for each in stages], stage + (epoch & 1) * half
    for row in range(tl.program_id(0), capacity, tl.num_programs(0)):
        for source in tl.static_range(RANKS):
            here = (source * stride + row).to(tl.int64)
            if tl.load(arrived + here * 2 * CHOSEN) >= 0:
                _copy_row(partial + here * width, stages[source] + (rank * capacity + row) * width, width, TILE)
    imitation.await_link(state, 0)
    grid_barrier(counter, flags, state, rank, epoch, call, RANKS)  # every partial has arrived

    for row in range(tl.program_id(0), own, tl.num_programs(0)):
        route, asked = _load_route(routes, row, True, CHOSEN), ()
        for peer in tl.static_range(RANKS):
            asked = asked + (_names_any(route, borders[peer], borders[peer + 1], CHOSEN),)
        for start in range(0, width, TILE):
            columns, terms = start + tl.arange(0, TILE), ()
            for peer in tl.static_range(RANKS):
                term = tl.load(stage + (peer * capacity + row) * width + columns, (columns < width) & asked[peer])
                terms = terms + (tl.where(asked[peer], term, negative_zero().to(term.dtype)),)
            tl.store(out + row * width + columns, add_in_order(terms, PLAN, RANKS), columns < width)


def dispatch(
    x: torch.Tensor,
    routes: torch.Tensor,
    borders: Sequence[int],
    out: torch.Tensor,
    out_routes: torch.Tensor,
    space: Workspace,
) -> None:
    """[own W] -> `out` [ranks capacity W]. In a half of the buffer, the routes follow the rows."""
    (_, capacity, width), stages = out.shape, space.exchange.views(x.dtype)
    route_stages = tuple(stage[ceil_div(out.nbytes, 16) * 4 :] for stage in space.exchange.views(torch.int32))
    space.book(x.nbytes * min(routes.shape[1] // 2, space.ranks - 1))  # at most
    launcher.run(
        _dispatch, (min(capacity, space.blocks),),
        x, routes, stages, route_stages, stages[space.rank], route_stages[space.rank], out, out_routes, len(x),
        capacity, out.stride(0) // width, width, tuple(borders), len(stages[0]) // 2, space.stage_bytes // 8,
        *space.link(space.arrived), routes.shape[1] // 2, min(TILE_BYTES // x.itemsize, next_power_of_two(width)),
        num_warps=WARPS, num_stages=1,
    )  # fmt: skip


def combine(
    partial: torch.Tensor,
    arrived: torch.Tensor,
    routes: torch.Tensor,
    borders: Sequence[int],
    out: torch.Tensor,
    space: Workspace,
) -> None:
    """[ranks capacity D] -> `out` [own D]."""
    (ranks, capacity, width), stages = partial.shape, space.exchange.views(out.dtype)
    space.book(out.nbytes * min(routes.shape[1] // 2, ranks - 1))
    launcher.run(
        _combine, (min(capacity, space.blocks),),
        partial, arrived, routes, stages, stages[space.rank], out, len(out), capacity, partial.stride(0) // width,
        width, tuple(borders), len(stages[0]) // 2, *space.link(space.arrived),
        plan(Sum(trees.pairwise(ranks), narrow=True), ranks), routes.shape[1] // 2,
        min(TILE_BYTES // out.itemsize, next_power_of_two(width)), num_warps=WARPS, num_stages=1,
    )  # fmt: skip
