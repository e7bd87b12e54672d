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

COPY_WARPS = 16
COPY_BYTES = 64 << 10
_PIECE = tl.constexpr(256)  # rows


class Senders(NamedTuple):
    """What a tile needs to wait for its rows."""

    own: Any
    senders: Any
    flags: Any
    state: Any
    rank: Any
    call: Any


@triton.jit
def _copy_share(source, target, start, stop, blocks, TILE: tl.constexpr):
    for first in range(start + tl.program_id(0) * TILE, stop, blocks * TILE):
        index = first + tl.arange(0, TILE)
        tl.store(target + index, tl.load(source + index, index < stop), index < stop)


@triton.jit(do_not_specialize=["own", "senders", "rank", "call"])
def _send_rows(
    shard, stages, own, width, senders, arrived, flags, state, rank, call, TILE: tl.constexpr, THREADS: tl.constexpr
):
    RANKS: tl.constexpr = len(stages)
    epoch = grid_epoch(flags, rank) + 1
    _copy_share(shard, pick(stages, rank) + rank * own * width, 0, own * width, tl.num_programs(0), TILE)
    clear_progress(flags)
    grid_barrier(arrived, flags, state, rank, epoch, call, RANKS)  # our rows are in place, and all senders are running
    chaining.lead()
    if tl.program_id(0) < senders:
        for step in range(1, RANKS):
            peer = (rank + RANKS - step) % RANKS
            for piece in range(tl.cdiv(own, _PIECE)):
                start, stop = piece * _PIECE * width, tl.minimum((piece + 1) * _PIECE, own) * width
                imitation.book(state, (stop - start) // senders * shard.dtype.element_ty.itemsize, THREADS)
                _copy_share(shard, pick(stages, peer) + rank * own * width, start, stop, senders, TILE)
                imitation.await_link(state, 0)
                announce(state, rank, piece + 1, peer)


@triton.jit
def _wait_for_rows(arrivals, row, last, lanes):
    own, senders, flags, state, rank, call = arrivals
    own, senders, rank, call = [(number >> 1).to(tl.int32) for number in (own, senders, rank, call)]
    for source in range(row // own, last // own + 1):
        if source != rank:
            wait_for(flags, state, call, tl.minimum(last - source * own, own - 1) // _PIECE + 1, source, senders, lanes)
    waits.fence_for_tma()


@triton.jit(do_not_specialize=["own", "out_own", "steps", "tiles", "rank"])
def _matmul_as_rows_arrive(
    x, w, extras, out, own, out_own, n, borders, steps, tiles, rank, arrivals,
    RANKS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """In `out`, the ranks' rows start `out_own` apart."""
    for index in range(tl.program_id(0), tiles, tl.num_programs(0)):
        row, column = tile_position(index, RANKS * own, n, rank * own, TILE)
        last = tl.minimum(row + TILE.rows, RANKS * own) - 1
        _wait_for_rows(arrivals, row, last, tl.arange(0, 256))
        tile = tile_product(x, w, extras, row, column, RANKS * own, n, borders, steps, TILE, out.dtype.element_ty)
        rows = row + tl.arange(0, TILE.rows)
        products.store_rows(out + (rows // own * out_own + rows % own).to(tl.int64) * n, tile, rows <= last, column, n)
    if tl.program_id(0) == tl.num_programs(0) - 1:
        chaining.follow()  # the kernel after this one must also come after the senders


def all_gather_matmul(
    shard: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    borders: Sequence[int],
    scales: torch.Tensor | None,
    out: torch.Tensor,
    space: Workspace,
) -> torch.Tensor:
    """[own K], [N K] -> `out` [ranks own N]. Returns the gathered rows, which last until the next collective."""
    (own, width), stages, n = shard.shape, space.stage.views(shard.dtype), len(weight)
    gathered = stages[space.rank][: space.ranks * own * width].view(-1, width)
    senders, link = min(space.senders, space.blocks), space.link(space.arrived)
    # The matmul does not wait for the kernel before it, so no copy may come between it and the senders.
    weight = weight.contiguous()
    bias, scales = (x if x is None else x.contiguous() for x in (bias, scales))
    staged.meet(space)
    launcher.run(
        _send_rows, (space.blocks,), shard, stages, own, width, senders, *link, COPY_BYTES // shard.itemsize,
        32 * COPY_WARPS, num_warps=COPY_WARPS, num_stages=1,
    )  # fmt: skip
    # Triton specialises the numbers in a tuple by value, so each travels as the same kind of number: large and odd.
    numbers = [(1 << 33) + 2 * number + 1 for number in (own, senders, space.rank, space.call)]
    arrivals = Senders(*numbers[:2], *link[1:3], *numbers[2:])
    waiting = specialised.Arrivals(_wait_for_rows, arrivals, senders if space.comm_sms else 0)
    if specialised.multiply(
        gathered, weight, bias, borders, scales, out.unbind(), first_row=space.rank * own, arrivals=waiting
    ):
        return gathered.view(space.ranks, own, width)
    factors, tile, steps = products.operands(gathered, weight, bias, borders, scales)
    tiles = tile.grid(len(gathered), n)  # with no columns we still wait for every row, so that the stage falls quiet
    blocks = tiles
    if tile.fills_an_sm:  # blocks that loop over the tiles then stay in step, and share the L2 cache
        tile = tile._replace(stages=min(tile.stages, 3))
        blocks = tiles if space.comm_sms else min(tiles, count_sms())
    launcher.run(
        _matmul_as_rows_arrive, (blocks,),
        *factors, out, own, out.stride(0) // max(n, 1), n, tuple(borders), steps, tiles, space.rank, arrivals,
        space.ranks, **tile.options, **chaining.early(),
    )  # fmt: skip
    return gathered.view(space.ranks, own, width)
