# mypy: disable-error-code="no-untyped-def, assignment"
"""A matmul overlapped with a reduce-scatter, with the bits of `matmul` and then `reduce_scatter`.

Each finished tile is rounded to the dtype and stored in the stage of the rank that owns its rows, while other tiles are
still being computed. After the last one, each rank adds the terms in its own stage, in the order's tree. No tile
waits, so the matmul may fill the GPU.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from samesum.core.numerics.formats import ceil_div
from samesum.core.numerics.trees import Sum
from samesum.torch_backend.kernels import imitation, launcher, products
from samesum.torch_backend.kernels.collectives import staged
from samesum.torch_backend.kernels.collectives.sums import add_in_order, plan
from samesum.torch_backend.kernels.collectives.workspace import Workspace
from samesum.torch_backend.kernels.functions import pick
from samesum.torch_backend.kernels.hopper import matmul as specialised
from samesum.torch_backend.kernels.products import tile_position, tile_product

SUM_TILE = 1024


@triton.jit(do_not_specialize=["m", "steps", "own", "rank"])
def _matmul_to_owners(
    x, w, extras, stages, m, n, borders, steps, own, rank, link, TILE: tl.constexpr, THREADS: tl.constexpr
):
    # Each rank starts at another owner, and ends with its own rows, which have no way to go.
    row, column = tile_position(tl.program_id(0), m, n, (rank + 1) * own, TILE)
    tile = tile_product(x, w, extras, row, column, m, n, borders, steps, TILE, stages[0].dtype.element_ty)
    rows = row + tl.arange(0, TILE.rows)
    if link is not None:  # noqa: SIM102 (decided at compile time)
        if row // own != rank:
            imitation.send_tile(link, tile.numel * tile.dtype.itemsize, THREADS)
    # Rows are addressed from one stage: among a tensor of pointers, newer compilers lose sight of the alignment.
    owners = pick([stage.to(tl.int64) - stages[0].to(tl.int64) for stage in stages], rows // own)
    starts = owners // 16 * (128 // tile.dtype.primitive_bitwidth) + (rank * own + rows % own) * n
    products.store_rows(stages[0] + starts, tile, rows < m, column, n)


@triton.jit(do_not_specialize=["own", "real_rows"])
def _sum_stage(stage, out, own, real_rows, n, PLAN: tl.constexpr, RANKS: tl.constexpr, TILE: tl.constexpr):
    index, terms = tl.program_id(0) * TILE + tl.arange(0, TILE), ()
    for source in tl.static_range(RANKS):
        terms = terms + (tl.load(stage + source * own * n + index, index < real_rows * n, other=0),)
    tl.store(out + index, add_in_order(terms, PLAN, RANKS), index < own * n)


def matmul_reduce_scatter(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    borders: Sequence[int],
    scales: torch.Tensor | None,
    out: torch.Tensor,
    how: Sum,
    space: Workspace,
) -> None:
    """[T K], [N K] -> `out` [own N]. Rows past T are zero."""
    (own, n), stages = out.shape, space.stage.views(out.dtype)
    slots = [stage[space.rank * own * n :][: own * n].view(own, n) for stage in stages]
    staged.meet(space)  # every rank's earlier kernels are done with its stage
    link = space.state if space.imitates else None
    if not specialised.multiply(x, weight, bias, borders, scales, slots, first_row=(space.rank + 1) * own, link=link):
        factors, tile, steps = products.operands(x, weight, bias, borders, scales)
        launcher.run(
            _matmul_to_owners, (tile.grid(len(x), n),), *factors, stages, len(x), n, tuple(borders), steps, own,
            space.rank, link, THREADS=32 * tile.warps, **tile.options,
        )  # fmt: skip
    staged.meet(space)  # every term has arrived
    launcher.run(
        _sum_stage, (ceil_div(out.numel(), SUM_TILE),),
        stages[space.rank], out, own, min(len(x) - space.rank * own, own), n, plan(how, space.ranks),
        space.ranks, SUM_TILE,
    )  # fmt: skip
