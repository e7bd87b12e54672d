# mypy: disable-error-code="no-untyped-def, assignment"
"""Collectives between two barriers, through each rank's stage: two-stage all-reduce, reduce-scatter and all-gather.

A message has one slice for each rank. Block b handles the same tiles of every slice on every rank, so only blocks of
one index need to meet. A write crosses a link once and a read twice, but a write needs a barrier before it and one
after. So the all-reduce reads its terms, which spares it a third barrier, and the all-gather reads straight into its
result.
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
def copy_peer_slices(
    source, source_stride, target, target_stride, length, n, rank, RANKS: tl.constexpr, TILE: tl.constexpr
):
    """Copy this block's tiles of all slices but this rank's. A slice has `length` elements, and the message `n`."""
    for start in range(tl.program_id(0) * TILE, length, tl.num_programs(0) * TILE):
        offsets = start + tl.arange(0, TILE)
        tiles = ()
        for step in tl.static_range(1, RANKS):
            peer = (rank + step) % RANKS
            inside = (offsets < length) & (peer * length + offsets < n)
            tiles = tiles + (tl.load(source + peer.to(tl.int64) * source_stride + offsets, inside),)
        for step in tl.static_range(1, RANKS):
            peer = (rank + step) % RANKS
            inside = (offsets < length) & (peer * length + offsets < n)
            tl.store(target + peer.to(tl.int64) * target_stride + offsets, tiles[step - 1], inside)


@triton.jit
def sum_own_slice(sources, targets, length, n, rank, PLAN: tl.constexpr, RANKS: tl.constexpr, TILE: tl.constexpr):
    """Add this block's tiles of `sources`, the ranks' terms of this rank's slice, and store them in each target."""
    for start in range(tl.program_id(0) * TILE, length, tl.num_programs(0) * TILE):
        offsets = start + tl.arange(0, TILE)
        inside = (offsets < length) & (rank * length + offsets < n)
        terms = ()
        for peer in tl.static_range(RANKS):
            terms = terms + (tl.load(sources[peer] + offsets, inside),)
        total = add_in_order(terms, PLAN, RANKS)
        for peer in tl.static_range(len(targets)):
            tl.store(targets[peer] + offsets, total, inside)


@triton.jit(do_not_specialize=["rank", "call"])
def _reduce(
    x,
    stage,
    sources,
    targets,
    out,
    length,
    n,
    epochs,
    flags,
    state,
    rank,
    call,
    PLAN: tl.constexpr,
    RANKS: tl.constexpr,
    TILE: tl.constexpr,
):
    """All-reduce: add this rank's slice along the plan's tree, and write it to every rank.

    `x`, `stage` and `out` are None for a message that already lies where the peers can reach it.
    """
    chaining.follow()
    epoch = tl.load(epochs + tl.program_id(0))
    if x is not None:
        copy_peer_slices(x, length, stage, length, length, n, rank, RANKS, TILE)
    barrier(state, flags, rank, epoch + 1, call, RANKS)  # Every rank's terms are in place.
    chaining.lead()

    sum_own_slice(sources, targets, length, n, rank, PLAN, RANKS, TILE)
    imitation.await_link(state, 0)
    barrier(state, flags, rank, epoch + 2, call, RANKS)  # Every sum has arrived, and nobody reads our terms any more.

    if out is not None:
        copy_peer_slices(stage, length, out, length, length, n, rank, RANKS, TILE)
    tl.store(epochs + tl.program_id(0), epoch + 2)


@triton.jit(do_not_specialize=["rank", "call"])
def _scatter(
    x,
    x_stride,
    targets,
    sources,
    out,
    length,
    epochs,
    flags,
    state,
    rank,
    call,
    PLAN: tl.constexpr,
    RANKS: tl.constexpr,
    TILE: tl.constexpr,
):
    """Reduce-scatter: write each slice of `x` to its owner's stage, and add this rank's along the plan's tree."""
    chaining.follow()
    epoch = tl.load(epochs + tl.program_id(0))
    barrier(state, flags, rank, epoch + 1, call, RANKS)  # Every rank's earlier kernels are done with its stage.
    chaining.lead()

    for start in range(tl.program_id(0) * TILE, length, tl.num_programs(0) * TILE):
        offsets = start + tl.arange(0, TILE)
        tiles = ()
        for peer in tl.static_range(RANKS):
            pointers = x + tl.cast(x_stride, tl.int64) * peer + offsets
            tiles = tiles + (tl.load(pointers, (offsets < length) & (rank != peer)),)
        for peer in tl.static_range(RANKS):
            tl.store(targets[peer] + offsets, tiles[peer], (offsets < length) & (rank != peer))
    imitation.await_link(state, 0)
    barrier(state, flags, rank, epoch + 2, call, RANKS)  # Every term has arrived.

    sum_own_slice(sources, (out,), length, RANKS * length, rank, PLAN, RANKS, TILE)
    tl.store(epochs + tl.program_id(0), epoch + 2)


@triton.jit(do_not_specialize=["rank", "call"])
def _gather(
    x, stage, stages, out, out_stride, length, epochs, flags, state, rank, call, RANKS: tl.constexpr, TILE: tl.constexpr
):
    """All-gather: copy `x` to this rank's stage, and read every rank's stage into `out`."""
    chaining.follow()
    epoch = tl.load(epochs + tl.program_id(0))
    for start in range(tl.program_id(0) * TILE, length, tl.num_programs(0) * TILE):
        offsets = start + tl.arange(0, TILE)
        tl.store(stage + offsets, tl.load(x + offsets, offsets < length), offsets < length)
    barrier(state, flags, rank, epoch + 1, call, RANKS)  # Every rank's slice is in place.
    chaining.lead()

    for start in range(tl.program_id(0) * TILE, length, tl.num_programs(0) * TILE):
        offsets = start + tl.arange(0, TILE)
        tiles = ()
        for peer in tl.static_range(RANKS):
            tiles = tiles + (tl.load(stages[peer] + offsets, offsets < length),)
        for peer in tl.static_range(RANKS):
            tl.store(out + tl.cast(out_stride, tl.int64) * peer + offsets, tiles[peer], offsets < length)
    imitation.await_link(state, 0)
    barrier(state, flags, rank, epoch + 2, call, RANKS)  # A slower peer may still be reading what we overwrite next.
    tl.store(epochs + tl.program_id(0), epoch + 2)


@triton.jit(do_not_specialize=["rank", "call"])
def _meet(epochs, flags, state, rank, call, RANKS: tl.constexpr):
    epoch = tl.load(epochs) + 1
    imitation.await_link(state, 0)
    barrier(state, flags, rank, epoch, call, RANKS)  # Every rank's earlier kernels have ended.
    tl.store(epochs, epoch)


def meet(space: Workspace) -> None:
    """Launch a barrier between kernels. It is one block, so on a shared GPU an early rank takes no late one's room."""
    launcher.run(_meet, (1,), *space.link(space.barrier_epochs), space.ranks, num_warps=1)


def _launch(
    kernel: triton.JITFunction,
    arguments: tuple[object, ...],
    length: int,
    itemsize: int,
    space: Workspace,
    **constants: int,
) -> None:
    """Launch a collective for slices of `length` elements. `arguments` are those of the kernel before `epochs`."""
    tile = TILE_BYTES // itemsize
    transfers = 2 if kernel is _reduce else 1
    space.book(transfers * (space.ranks - 1) * length * itemsize)
    launcher.run(
        kernel,
        (min(ceil_div(length, tile), space.blocks),),
        *arguments,
        *space.link(space.barrier_epochs),
        RANKS=space.ranks,
        TILE=tile,
        num_warps=WARPS,
        num_stages=1,
        **chaining.early(),
        **constants,
    )


def slice_length(n: int, ranks: int) -> int:
    """Return the length of a rank's slice of `n` elements. Every slice then starts on a whole vector."""
    return ceil_div(n, 16 * ranks) * 16


def slices_by_rank(buffer: Buffer, start: int, local: torch.Tensor, space: Workspace) -> tuple[torch.Tensor, ...]:
    """Return each peer's copy of `buffer` from element `start` on, with `local` in this rank's place."""
    copies = buffer.views(local.dtype)
    return tuple(local if peer == space.rank else copy[start:] for peer, copy in enumerate(copies))


def all_reduce(x: torch.Tensor, out: torch.Tensor, summation: Sum, space: Workspace) -> None:
    """Write the ranks' sum of `x` [n] to `out` [n]."""
    n = len(x)
    length = slice_length(n, space.ranks)
    start = space.rank * length
    stage = space.stage.views(x.dtype)[space.rank]
    sources = slices_by_rank(space.stage, start, x[start:], space)
    targets = slices_by_rank(space.stage, start, out[start:], space)
    arguments = (x, stage, sources, targets, out, length, n)
    _launch(_reduce, arguments, length, x.itemsize, space, PLAN=plan(summation, space.ranks))


def all_reduce_in_place(buffer: Buffer, offset: int, x: torch.Tensor, summation: Sum, space: Workspace) -> None:
    """Replace `x` [n] by the ranks' sum. It must start at element `offset` of `buffer`, where the peers reach it."""
    n = len(x)
    length = slice_length(n, space.ranks)
    slices = tuple(copy[offset + space.rank * length :] for copy in buffer.views(x.dtype))
    arguments = (None, None, slices, slices, None, length, n)
    _launch(_reduce, arguments, length, x.itemsize, space, PLAN=plan(summation, space.ranks))


def reduce_scatter(x: torch.Tensor, out: torch.Tensor, summation: Sum, space: Workspace) -> None:
    """Write this rank's row of the ranks' sum of `x` [ranks n] to `out` [n]."""
    length = len(out)
    stage = space.stage.views(x.dtype)[space.rank]
    targets = slices_by_rank(space.stage, space.rank * length, out, space)
    sources = tuple(x[peer] if peer == space.rank else stage[peer * length :] for peer in range(space.ranks))
    arguments = (x, x.stride(0), targets, sources, out, length)
    _launch(_scatter, arguments, length, x.itemsize, space, PLAN=plan(summation, space.ranks))


def all_gather(x: torch.Tensor, out: torch.Tensor, space: Workspace) -> None:
    """Write each rank's `x` [n] to its row of `out` [ranks n]."""
    length = len(x)
    stages = space.stage.views(x.dtype)
    arguments = (x, stages[space.rank], stages, out, out.stride(0), length)
    _launch(_gather, arguments, length, x.itemsize, space)
