# mypy: disable-error-code="no-untyped-def"
"""All-gather and matmul in one kernel, with the bits of `matmul` on the gathered rows.

A few blocks first send this rank's rows round the ring, a piece at a time. The others start on the tiles at once, this
rank's own rows first, and a tile waits only for the pieces that it reads. Tiles are handed out by ticket, so the
senders join in when they are done.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from samesum.torch_backend.kernels import launcher, matmul
from samesum.torch_backend.kernels.collectives import waits
from samesum.torch_backend.kernels.collectives.progress import announce, pick, wait_for
from samesum.torch_backend.kernels.collectives.workspace import Workspace
from samesum.torch_backend.kernels.matmul import Tile, tile_position, tile_product

BLOCKS_PER_SENDER = 4
COPY_BYTES_PER_WARP = 4096
_PIECE = tl.constexpr(256)  # rows


@triton.jit
def _copy_share(source, target, start, stop, blocks, TILE: tl.constexpr):
    for first in range(start + tl.program_id(0) * TILE, stop, blocks * TILE):
        index = first + tl.arange(0, TILE)
        tl.store(target + index, tl.load(source + index, index < stop), index < stop)


@triton.jit(do_not_specialize=["own", "out_own", "steps", "senders", "rank", "call"])
def _all_gather_matmul(
    shard, stage, stages, own, width, x, x_stride, w, w_stride, biases, out, out_own, n, borders, steps,
    senders, tickets, epochs, flags, state, rank, call,
    RANKS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, COPY: tl.constexpr,
):  # fmt: skip
    """`x` is the stage as the matmul reads it. In `out`, the ranks' rows start `out_own` apart."""
    epoch, blocks, pieces = tl.load(epochs + tl.program_id(0)), tl.num_programs(0), tl.cdiv(own, _PIECE)
    _copy_share(shard, stage + rank * own * width, 0, own * width, blocks, COPY)
    announce(state, rank, epoch + 1, 0, RANKS)  # our own rows are in place, and the peers may write to our stage
    if tl.program_id(0) < senders:
        for step in range(1, RANKS):
            peer = (rank + RANKS - step) % RANKS
            wait_for(flags, state, call, epoch + 1, peer, 1, 1)
            for piece in range(pieces):
                start, stop = piece * _PIECE * width, tl.minimum((piece + 1) * _PIECE, own) * width
                _copy_share(shard, pick(stages, peer) + rank * own * width, start, stop, senders, COPY)
                announce(state, rank, epoch + 2 + piece, peer, 1)

    # With no columns we still wait for every row: the stage must be quiet when the kernel ends.
    row_tiles, column_tiles = tl.cdiv(RANKS * own, ROWS), tl.maximum(tl.cdiv(n, COLUMNS), 1)
    ticket = tl.atomic_add(tickets, 1, sem="relaxed")
    while ticket < row_tiles * column_tiles:
        row, column = tile_position(ticket, row_tiles, column_tiles, ROWS)
        row, column = (row + rank * own // ROWS) % row_tiles * ROWS, column * COLUMNS
        last = tl.minimum(row + ROWS, RANKS * own) - 1
        for source in range(row // own, last // own + 1):
            sent = epoch + 2 + tl.minimum(last - source * own, own - 1) // _PIECE
            ours = source == rank
            wait_for(flags, state, call, tl.where(ours, epoch + 1, sent), source, 1, tl.where(ours, blocks, senders))
        waits.fence_for_tma()
        tile = tile_product(
            x, x_stride, w, w_stride, biases, row, column, RANKS * own, n, borders, steps,
            ROWS, COLUMNS, DEPTH, out.dtype.element_ty,
        )  # fmt: skip
        rows = row + tl.arange(0, ROWS)
        matmul.store_rows(out + (rows // own * out_own + rows % own).to(tl.int64) * n, tile, rows <= last, column, n)
        ticket = tl.atomic_add(tickets, 1, sem="relaxed")
    if ticket == row_tiles * column_tiles + blocks - 1:  # the last block to leave
        tl.store(tickets, 0)
    tl.store(epochs + tl.program_id(0), epoch + 1 + pieces)


def all_gather_matmul(
    shard: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    borders: Sequence[int],
    out: torch.Tensor,
    space: Workspace,
    tile: Tile | None = None,
) -> torch.Tensor:
    """[own K], [N K] -> `out` [ranks own N]. Returns the gathered rows, which last until the next collective."""
    (own, width), stages, n = shard.shape, space.stage.views(shard.dtype), len(weight)
    gathered = stages[space.rank][: space.ranks * own * width].view(-1, width)
    tile = tile or matmul.choose_tile(len(gathered), n, len(borders) - 1, shard.itemsize, space.blocks)
    sources, tile, steps = matmul.operands(gathered, weight, borders, tile)
    launcher.run(
        _all_gather_matmul, (space.blocks,),
        shard, gathered, stages, own, width, *sources, bias, out, out.stride(0) // max(n, 1), n, tuple(borders), steps,
        max(space.blocks // BLOCKS_PER_SENDER, 1), space.tickets, *space.link(space.grid_epochs),
        space.ranks, tile.rows, tile.columns, tile.depth, tile.warps * COPY_BYTES_PER_WARP // shard.itemsize,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return gathered.view(space.ranks, own, width)
