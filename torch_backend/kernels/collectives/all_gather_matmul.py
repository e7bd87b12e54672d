# mypy: disable-error-code="no-untyped-def"
"""All-gather overlapped with a matmul, with the bits of `matmul` on the gathered rows.

A few blocks send this rank's rows round the ring, a piece at a time. The matmul is a dependent launch that starts
while they run. It takes this rank's own rows first, and a tile waits only for the pieces that it reads. It starts only
when every rank's senders are running, so its waiting tiles cannot keep a sender off a shared GPU. Before
Hopper there is no dependent launch, so the matmul starts when the senders end.

Where communication has its number of SMs, the matmul has a block for each tile. It then takes the other SMs at once,
and the senders' as they end. A block with a fixed list of tiles would start that list late.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from samesum.torch_backend.kernels import chaining, imitation, launcher, products
from samesum.torch_backend.kernels.collectives import staged, waits
from samesum.torch_backend.kernels.collectives.progress import (
    announce,
    clear_progress,
    grid_barrier,
    grid_epoch,
    wait_for,
)
from samesum.torch_backend.kernels.collectives.workspace import Workspace
from samesum.torch_backend.kernels.functions import pick
from samesum.torch_backend.kernels.hopper import matmul as specialised
from samesum.torch_backend.kernels.products import tile_position, tile_product
from samesum.torch_backend.kernels.tiles import count_sms
from samesum.torch_backend.lora import LoraTerm

COPY_WARPS = 16
COPY_BYTES = 64 << 10
_PIECE_ROWS = tl.constexpr(256)


class WaitArguments(NamedTuple):
    """Holds what a tile needs to wait for its rows. The four numbers are encoded by `_encoded`."""

    shard_rows: Any
    senders: Any
    flags: Any
    state: Any
    rank: Any
    call: Any


def _encoded(number: int) -> int:
    """Make a number large and odd. Triton specialises those in a tuple by value, so all must be of the same kind."""
    return (1 << 33) + 2 * number + 1


@triton.jit
def _decoded(number):
    return (number >> 1).to(tl.int32)


@triton.jit
def _copy_share(source, target, start, stop, blocks, TILE: tl.constexpr):
    """Copy this block's share of the elements from `start` up to `stop`, which `blocks` blocks copy together."""
    for first in range(start + tl.program_id(0) * TILE, stop, blocks * TILE):
        offsets = first + tl.arange(0, TILE)
        tl.store(target + offsets, tl.load(source + offsets, offsets < stop), offsets < stop)


@triton.jit(do_not_specialize=["shard_rows", "senders", "rank", "call"])
def _send_rows(
    shard,
    stages,
    shard_rows,
    width,
    senders,
    arrived,
    flags,
    state,
    rank,
    call,
    TILE: tl.constexpr,
    THREADS: tl.constexpr,
):
    """Copy `shard` to its place in every rank's stage. All blocks make the local copy, and `senders` the others."""
    RANKS: tl.constexpr = len(stages)
    epoch = grid_epoch(flags, rank) + 1
    local_target = pick(stages, rank) + rank * shard_rows * width
    _copy_share(shard, local_target, 0, shard_rows * width, tl.num_programs(0), TILE)
    clear_progress(flags)
    # After it our rows are in place, every rank's progress is cleared, and all senders are running.
    grid_barrier(arrived, flags, state, rank, epoch, call, RANKS)
    chaining.lead()

    if tl.program_id(0) < senders:
        for step in range(1, RANKS):
            peer = (rank + RANKS - step) % RANKS  # The rank before this one needs our rows first.
            for piece in range(tl.cdiv(shard_rows, _PIECE_ROWS)):
                start = piece * _PIECE_ROWS * width
                stop = tl.minimum((piece + 1) * _PIECE_ROWS, shard_rows) * width
                imitation.book(state, (stop - start) // senders * shard.dtype.element_ty.itemsize, THREADS)
                target = pick(stages, peer) + rank * shard_rows * width
                _copy_share(shard, target, start, stop, senders, TILE)
                imitation.await_link(state, 0)
                announce(state, rank, piece + 1, peer)


@triton.jit
def _wait_for_rows(arguments, first_row, last_row, lanes):
    """Wait until the gathered rows from `first_row` to `last_row`, inclusive, are in this rank's stage."""
    shard_rows = _decoded(arguments.shard_rows)
    senders = _decoded(arguments.senders)
    rank = _decoded(arguments.rank)
    call = _decoded(arguments.call)
    for source in range(first_row // shard_rows, last_row // shard_rows + 1):
        if source != rank:
            pieces = tl.minimum(last_row - source * shard_rows, shard_rows - 1) // _PIECE_ROWS + 1
            wait_for(arguments.flags, arguments.state, call, pieces, source, senders, lanes)
    waits.fence_for_tma()


@triton.jit(do_not_specialize=["shard_rows", "out_rows", "steps", "tiles", "rank"])
def _matmul_as_rows_arrive(
    x,
    w,
    extras,
    out,
    shard_rows,
    out_rows,  # In `out`, the ranks' rows start this many rows apart.
    n,
    borders,
    steps,
    tiles,
    rank,
    wait_arguments,
    RANKS: tl.constexpr,
    TILE: tl.constexpr,
):
    """Compute tiles of x w^T in the order of `tile_product`, each once its rows have arrived."""
    for index in range(tl.program_id(0), tiles, tl.num_programs(0)):
        m = RANKS * shard_rows
        row, column = tile_position(index, m, n, rank * shard_rows, TILE)
        last_row = tl.minimum(row + TILE.rows, m) - 1
        _wait_for_rows(wait_arguments, row, last_row, tl.arange(0, 256))
        tile = tile_product(x, w, extras, row, column, m, n, borders, steps, TILE, out.dtype.element_ty)
        rows = row + tl.arange(0, TILE.rows)
        row_starts = out + (rows // shard_rows * out_rows + rows % shard_rows).to(tl.int64) * n
        products.store_rows(row_starts, tile, rows <= last_row, column, n)
    if tl.program_id(0) == tl.num_programs(0) - 1:
        chaining.follow()  # The kernel after this one must also come after the senders.


def all_gather_matmul(
    shard: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    borders: Sequence[int],
    scales: torch.Tensor | None,
    out: torch.Tensor,
    space: Workspace,
    lora: LoraTerm | None = None,
) -> torch.Tensor:
    """Gather every rank's `shard` [T/r K], and write its product with `weight` [N K] to `out` [r T/r N].

    `bias`, `borders`, `scales` and `lora` are those of `matmul.multiply`, and `lora` has all ranks' rows. Returns the
    gathered rows [r T/r K], which last until the next collective.
    """
    shard_rows, width = shard.shape
    m = space.ranks * shard_rows
    n = len(weight)
    stages = space.stage.views(shard.dtype)
    gathered = stages[space.rank][: m * width].view(-1, width)
    senders = min(space.senders, space.blocks)
    arrived, flags, state, rank, call = space.link(space.arrived)
    # The matmul does not wait for the kernel before it, so no copy may come between it and the senders.
    weight = weight.contiguous()
    bias = None if bias is None else bias.contiguous()
    scales = None if scales is None else scales.contiguous()
    lora = None if lora is None else lora.contiguous()

    staged.meet(space)  # It keeps an early rank's senders from taking a late rank's room on a shared GPU.
    launcher.run(
        _send_rows,
        (space.blocks,),
        shard,
        stages,
        shard_rows,
        width,
        senders,
        arrived,
        flags,
        state,
        rank,
        call,
        COPY_BYTES // shard.itemsize,
        32 * COPY_WARPS,
        num_warps=COPY_WARPS,
        num_stages=1,
    )

    arguments = WaitArguments(_encoded(shard_rows), _encoded(senders), flags, state, _encoded(rank), _encoded(call))
    arrivals = specialised.Arrivals(_wait_for_rows, arguments, senders if space.comm_sms else 0)
    if specialised.multiply(
        gathered, weight, bias, borders, scales, out.unbind(), first_row=rank * shard_rows, arrivals=arrivals, lora=lora
    ):
        return gathered.view(space.ranks, shard_rows, width)

    factors, tile, steps = products.operands(gathered, weight, bias, borders, scales, lora=lora)
    tiles = tile.grid(m, n)  # With no columns we still wait for every row, so that the stage falls quiet.
    blocks = tiles
    if tile.fills_an_sm:  # Blocks that loop over the tiles then stay in step, and share the L2 cache.
        tile = tile._replace(stages=min(tile.stages, 3))
        blocks = tiles if space.comm_sms else min(tiles, count_sms())
    out_rows = out.stride(0) // max(n, 1)
    launcher.run(
        _matmul_as_rows_arrive,
        (blocks,),
        *factors,
        out,
        shard_rows,
        out_rows,
        n,
        tuple(borders),
        steps,
        tiles,
        rank,
        arguments,
        space.ranks,
        **tile.options,
        **chaining.early(),
    )
    return gathered.view(space.ranks, shard_rows, width)
