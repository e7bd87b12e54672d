# mypy: disable-error-code="no-untyped-def, assignment"
"""Dispatch and combine: a token's row goes only to the ranks that hold its experts, and their partials come back.

A stage holds `capacity` rows for each source. Block b handles the same rows on every rank, so only blocks of one index
need to meet. Combine adds the partials along the ranks' pairwise tree, with -0.0 for a rank that had no part.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from samesum.core.numerics import trees
from samesum.core.numerics.formats import next_power_of_two
from samesum.core.numerics.trees import Sum
from samesum.torch_backend.kernels import launcher
from samesum.torch_backend.kernels.collectives.sums import add_in_order, plan
from samesum.torch_backend.kernels.collectives.waits import barrier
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
    epochs, flags, state, rank, call, CHOSEN: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """In `out` and `out_routes`, the sources' rows start `stride` apart."""
    RANKS: tl.constexpr = len(stages)
    epoch = tl.load(epochs + tl.program_id(0))
    barrier(state, flags, rank, epoch + 1, call, RANKS)  # every rank's earlier kernels are done with its stage
    for row in range(tl.program_id(0), capacity, tl.num_programs(0)):
        route, there = _load_route(routes, row, row < own, CHOSEN), rank * capacity + row
        for peer in tl.static_range(RANKS):
            wanted = _names_any(route, borders[peer], borders[peer + 1], CHOSEN)
            _store_route(route_stages[peer], there, tl.where(wanted, route, -1), CHOSEN)
            if wanted:
                _copy_row(x + row * width, stages[peer] + there * width, width, TILE)
    barrier(state, flags, rank, epoch + 2, call, RANKS)  # every row has arrived

    for row in range(tl.program_id(0), capacity, tl.num_programs(0)):
        for source in range(RANKS):
            here, there = source * capacity + row, (source * stride + row).to(tl.int64)
            _store_route(out_routes, there, _load_route(route_stage, here, True, CHOSEN), CHOSEN)
            if tl.load(route_stage + here * 2 * CHOSEN) >= 0:
                _copy_row(stage + here * width, out + there * width, width, TILE)
    tl.store(epochs + tl.program_id(0), epoch + 2)


@triton.jit(do_not_specialize=_COUNTS)
def _combine(
    partial, arrived, routes, stages, stage, out, own, capacity, stride, width, borders,
    epochs, flags, state, rank, call, PLAN: tl.constexpr, CHOSEN: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    RANKS: tl.constexpr = len(stages)
    epoch = tl.load(epochs + tl.program_id(0))
    barrier(state, flags, rank, epoch + 1, call, RANKS)  # every rank's earlier kernels are done with its stage
    for row in range(tl.program_id(0), capacity, tl.num_programs(0)):
        for source in tl.static_range(RANKS):
            here = (source * stride + row).to(tl.int64)
            if tl.load(arrived + here * 2 * CHOSEN) >= 0:
                _copy_row(partial + here * width, stages[source] + (rank * capacity + row) * width, width, TILE)
    barrier(state, flags, rank, epoch + 2, call, RANKS)  # every partial has arrived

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
    tl.store(epochs + tl.program_id(0), epoch + 2)


def dispatch(
    x: torch.Tensor,
    routes: torch.Tensor,
    borders: Sequence[int],
    out: torch.Tensor,
    out_routes: torch.Tensor,
    space: Workspace,
) -> None:
    """[own W] -> `out` [ranks capacity W]. Rows lie in the first half of the stage, and routes in the second."""
    (_, capacity, width), stages = out.shape, space.stage.views(x.dtype)
    route_stages = tuple(stage[len(stage) // 2 :] for stage in space.stage.views(torch.int32))
    launcher.run(
        _dispatch, (min(capacity, space.blocks),),
        x, routes, stages, route_stages, stages[space.rank], route_stages[space.rank], out, out_routes, len(x),
        capacity, out.stride(0) // width, width, tuple(borders), *space.link(space.barrier_epochs),
        routes.shape[1] // 2, min(TILE_BYTES // x.itemsize, next_power_of_two(width)), num_warps=WARPS, num_stages=1,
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
    (ranks, capacity, width), stages = partial.shape, space.stage.views(out.dtype)
    launcher.run(
        _combine, (min(capacity, space.blocks),),
        partial, arrived, routes, stages, stages[space.rank], out, len(out), capacity, partial.stride(0) // width,
        width, tuple(borders), *space.link(space.barrier_epochs), plan(Sum(trees.pairwise(ranks), narrow=True), ranks),
        routes.shape[1] // 2, min(TILE_BYTES // out.itemsize, next_power_of_two(width)), num_warps=WARPS, num_stages=1,
    )  # fmt: skip
