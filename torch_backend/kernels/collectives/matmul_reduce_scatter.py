# mypy: disable-error-code="no-untyped-def, assignment"
"""Matmul and reduce-scatter in one kernel, with the bits of `matmul` and then `reduce_scatter`.

Each finished tile is rounded to the dtype and stored in the stage of the rank that owns its rows, while other tiles are
still being computed. After the last one, each rank adds the terms in its own stage, in the order's tree.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from samesum.core.numerics.trees import Sum
from samesum.torch_backend.kernels import launcher, matmul
from samesum.torch_backend.kernels.collectives.progress import announce, grid_barrier, pick, wait_for
from samesum.torch_backend.kernels.collectives.sums import add_in_order, plan
from samesum.torch_backend.kernels.collectives.workspace import Workspace
from samesum.torch_backend.kernels.matmul import Tile, tile_position, tile_product

SUM_BYTES_PER_WARP = 8192  # over all ranks' terms


@triton.jit(do_not_specialize=["m", "steps", "own", "rank", "call"])
def _matmul_reduce_scatter(
    x, x_stride, w, w_stride, biases, m, n, borders, steps, stage, stages, out, own, epochs, flags, state, rank, call,
    PLAN: tl.constexpr, RANKS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    SUM: tl.constexpr,
):  # fmt: skip
    epoch = tl.load(epochs + tl.program_id(0))
    announce(state, rank, epoch + 1, 0, RANKS)
    wait_for(flags, state, call, epoch + 1, 0, RANKS, 1)  # every rank's earlier kernels are done with its stage

    row_tiles, column_tiles = tl.cdiv(m, ROWS), tl.cdiv(n, COLUMNS)
    for index in range(tl.program_id(0), row_tiles * column_tiles, tl.num_programs(0)):
        row, column = tile_position(index, row_tiles, column_tiles, ROWS)
        # Each rank starts at another owner, and ends with its own rows, which have no way to go.
        row, column = (row + (rank + 1) * own // ROWS) % row_tiles * ROWS, column * COLUMNS
        tile = tile_product(
            x, x_stride, w, w_stride, biases, row, column, m, n, borders, steps,
            ROWS, COLUMNS, DEPTH, out.dtype.element_ty,
        )  # fmt: skip
        rows = row + tl.arange(0, ROWS)
        matmul.store_rows(pick(stages, rows // own) + (rank * own + rows % own) * n, tile, rows < m, column, n)
    grid_barrier(state, flags, rank, epoch + 2, call, RANKS)  # every term has arrived

    length, real = own * n, tl.minimum(m - rank * own, own) * n
    for start in range(tl.program_id(0) * SUM, length, tl.num_programs(0) * SUM):
        places = start + tl.arange(0, SUM)
        terms = ()
        for source in tl.static_range(RANKS):
            terms = terms + (tl.load(stage + source * length + places, places < real, other=0),)
        tl.store(out + places, add_in_order(terms, PLAN, RANKS), places < length)
    tl.store(epochs + tl.program_id(0), epoch + 2)


def matmul_reduce_scatter(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    borders: Sequence[int],
    out: torch.Tensor,
    how: Sum,
    space: Workspace,
    tile: Tile | None = None,
) -> None:
    """[T K], [N K] -> `out` [own N]. Rows past T are zero."""
    stages = space.stage.views(out.dtype)
    tile = tile or matmul.choose_tile(len(x), len(weight), len(borders) - 1, x.itemsize, space.blocks)
    sources, tile, steps = matmul.operands(x, weight, borders, tile)
    launcher.run(
        _matmul_reduce_scatter, (space.blocks,),
        *sources, bias, len(x), len(weight), tuple(borders), steps, stages[space.rank], stages, out, len(out),
        *space.link(space.grid_epochs), plan(how, space.ranks), space.ranks, tile.rows, tile.columns, tile.depth,
        tile.warps * SUM_BYTES_PER_WARP // triton.next_power_of_2(space.ranks) // out.itemsize,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
