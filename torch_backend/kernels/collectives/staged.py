# mypy: disable-error-code="no-untyped-def, assignment"
"""Collectives between two barriers, through each rank's stage: two-stage all-reduce, reduce-scatter and all-gather.

A message is one slice a rank. Block b handles the same tiles of every slice on every rank, so only blocks of one index
need to meet. A write crosses a link once and a read twice, but a write needs a barrier before it and one after. So the
all-reduce reads its terms, which spares it a third barrier, and the all-gather reads straight into its result.
"""

import torch
import triton
import triton.language as tl

from samesum.core.numerics.formats import ceil_div
from samesum.core.numerics.trees import Sum
from samesum.torch_backend.kernels import chaining, imitation, launcher
from samesum.torch_backend.kernels.collectives.sums import add_in_order, plan
from samesum.torch_backend.kernels.collectives.waits import barrier
from samesum.torch_backend.kernels.collectives.workspace import Buffer, Workspace

WARPS = 16
TILE_BYTES = WARPS * 32 * 16


@triton.jit
def copy_peer_slices(source, stride, target, target_stride, length, n, rank, RANKS: tl.constexpr, TILE: tl.constexpr):
    """Copies all slices but this rank's. Side by side they would end at `n`."""
    for start in range(tl.program_id(0) * TILE, length, tl.num_programs(0) * TILE):
        index = start + tl.arange(0, TILE)
        tiles = ()
        for step in tl.static_range(1, RANKS):
            peer = (rank + step) % RANKS
            inside = (index < length) & (peer * length + index < n)
            tiles = tiles + (tl.load(source + peer.to(tl.int64) * stride + index, inside),)
        for step in tl.static_range(1, RANKS):
            peer = (rank + step) % RANKS
            inside = (index < length) & (peer * length + index < n)
            tl.store(target + peer.to(tl.int64) * target_stride + index, tiles[step - 1], inside)


@triton.jit
def sum_own_slice(sources, targets, length, n, rank, PLAN: tl.constexpr, RANKS: tl.constexpr, TILE: tl.constexpr):
    for start in range(tl.program_id(0) * TILE, length, tl.num_programs(0) * TILE):
        index = start + tl.arange(0, TILE)
        inside = (index < length) & (rank * length + index < n)
        terms = ()
        for peer in tl.static_range(RANKS):
            terms = terms + (tl.load(sources[peer] + index, inside),)
        total = add_in_order(terms, PLAN, RANKS)
        for peer in tl.static_range(len(targets)):
            tl.store(targets[peer] + index, total, inside)


@triton.jit(do_not_specialize=["rank", "call"])
def _reduce(
    x, stage, sources, targets, out, length, n, epochs, flags, state, rank, call,
    PLAN: tl.constexpr, RANKS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Stages `x` if given, sums `sources` into each of `targets`, and copies the peers' sums to `out` if given."""
    chaining.follow()
    epoch = tl.load(epochs + tl.program_id(0))
    if x is not None:
        copy_peer_slices(x, length, stage, length, length, n, rank, RANKS, TILE)
    barrier(state, flags, rank, epoch + 1, call, RANKS)  # every rank's terms are in place
    chaining.lead()
    sum_own_slice(sources, targets, length, n, rank, PLAN, RANKS, TILE)
    imitation.await_link(state, 0)
    barrier(state, flags, rank, epoch + 2, call, RANKS)  # every sum has arrived, and nobody reads our terms any more

    if out is not None:
        copy_peer_slices(stage, length, out, length, length, n, rank, RANKS, TILE)
    tl.store(epochs + tl.program_id(0), epoch + 2)


@triton.jit(do_not_specialize=["rank", "call"])
def _scatter(
    x, stride, targets, sources, out, length, epochs, flags, state, rank, call,
    PLAN: tl.constexpr, RANKS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    chaining.follow()
    epoch = tl.load(epochs + tl.program_id(0))
    barrier(state, flags, rank, epoch + 1, call, RANKS)  # every rank's earlier kernels are done with its stage
    chaining.lead()
    for start in range(tl.program_id(0) * TILE, length, tl.num_programs(0) * TILE):
        index, tiles = start + tl.arange(0, TILE), ()
        for peer in tl.static_range(RANKS):
            tiles = tiles + (tl.load(x + tl.cast(stride, tl.int64) * peer + index, (index < length) & (rank != peer)),)
        for peer in tl.static_range(RANKS):
            tl.store(targets[peer] + index, tiles[peer], (index < length) & (rank != peer))
    imitation.await_link(state, 0)
    barrier(state, flags, rank, epoch + 2, call, RANKS)  # every term has arrived
    sum_own_slice(sources, (out,), length, RANKS * length, rank, PLAN, RANKS, TILE)
    tl.store(epochs + tl.program_id(0), epoch + 2)


@triton.jit(do_not_specialize=["rank", "call"])
def _gather(
    x, stage, stages, out, stride, length, epochs, flags, state, rank, call, RANKS: tl.constexpr, TILE: tl.constexpr
):
    chaining.follow()
    epoch = tl.load(epochs + tl.program_id(0))
    for start in range(tl.program_id(0) * TILE, length, tl.num_programs(0) * TILE):
        index = start + tl.arange(0, TILE)
        tl.store(stage + index, tl.load(x + index, index < length), index < length)
    barrier(state, flags, rank, epoch + 1, call, RANKS)  # every rank's part is in place
    chaining.lead()

    for start in range(tl.program_id(0) * TILE, length, tl.num_programs(0) * TILE):
        index = start + tl.arange(0, TILE)
        tiles = ()
        for peer in tl.static_range(RANKS):
            tiles = tiles + (tl.load(stages[peer] + index, index < length),)
        for peer in tl.static_range(RANKS):
            tl.store(out + tl.cast(stride, tl.int64) * peer + index, tiles[peer], index < length)
    imitation.await_link(state, 0)
    barrier(state, flags, rank, epoch + 2, call, RANKS)  # a slower peer may still be reading what we overwrite next
    tl.store(epochs + tl.program_id(0), epoch + 2)


@triton.jit(do_not_specialize=["rank", "call"])
def _meet(epochs, flags, state, rank, call, RANKS: tl.constexpr):
    epoch = tl.load(epochs) + 1
    imitation.await_link(state, 0)
    barrier(state, flags, rank, epoch, call, RANKS)
    tl.store(epochs, epoch)


def meet(space: Workspace) -> None:
    """A barrier between kernels. It is one block, so an early rank takes no room from a late one on a shared GPU."""
    launcher.run(_meet, (1,), *space.link(space.barrier_epochs), space.ranks, num_warps=1)


def _run(
    kernel: triton.JITFunction, length: int, itemsize: int, space: Workspace, *args: object, **options: int
) -> None:
    tile = TILE_BYTES // itemsize
    space.book((space.ranks - 1) * length * itemsize * (2 if kernel is _reduce else 1))
    launcher.run(
        kernel, (min(ceil_div(length, tile), space.blocks),),
        *args, *space.link(space.barrier_epochs),
        RANKS=space.ranks, TILE=tile, num_warps=WARPS, num_stages=1, **chaining.early(), **options,
    )  # fmt: skip


def slice_length(n: int, ranks: int) -> int:
    return ceil_div(n, 16 * ranks) * 16  # so that every slice starts on a whole vector


def own_slices(buffer: Buffer, first: int, ours: torch.Tensor, space: Workspace) -> tuple[torch.Tensor, ...]:
    """Where this rank's slice starts on each peer, with `ours` in this rank's place."""
    copies = buffer.views(ours.dtype)
    return tuple(ours if peer == space.rank else copy[first:] for peer, copy in enumerate(copies))


def all_reduce(x: torch.Tensor, out: torch.Tensor, how: Sum, space: Workspace) -> None:
    length, stage = slice_length(len(x), space.ranks), space.stage.views(x.dtype)[space.rank]
    first = space.rank * length
    sources, targets = (own_slices(space.stage, first, ours[first:], space) for ours in (x, out))
    arguments = (x, stage, sources, targets, out, length, len(x))
    _run(_reduce, length, x.itemsize, space, *arguments, PLAN=plan(how, space.ranks))


def all_reduce_in_place(buffer: Buffer, offset: int, x: torch.Tensor, how: Sum, space: Workspace) -> None:
    """For an `x` that starts at element `offset` of `buffer`, where the peers can reach it."""
    length = slice_length(len(x), space.ranks)
    slices = tuple(copy[offset + space.rank * length :] for copy in buffer.views(x.dtype))
    arguments = (None, None, slices, slices, None, length, len(x))
    _run(_reduce, length, x.itemsize, space, *arguments, PLAN=plan(how, space.ranks))


def reduce_scatter(x: torch.Tensor, out: torch.Tensor, how: Sum, space: Workspace) -> None:
    length, stage = len(out), space.stage.views(x.dtype)[space.rank]
    targets = own_slices(space.stage, space.rank * length, out, space)
    sources = tuple(x[peer] if peer == space.rank else stage[peer * length :] for peer in range(space.ranks))
    _run(
        _scatter, length, x.itemsize, space, x, x.stride(0), targets, sources, out, length, PLAN=plan(how, space.ranks)
    )


def all_gather(x: torch.Tensor, out: torch.Tensor, space: Workspace) -> None:
    stages = space.stage.views(x.dtype)
    _run(_gather, len(x), x.itemsize, space, x, stages[space.rank], stages, out, out.stride(0), len(x))
