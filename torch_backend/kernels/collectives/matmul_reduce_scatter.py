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
from samesum.torch_backend.lora import LoraTerm

SUM_TILE = 1024


@triton.jit(do_not_specialize=["m", "steps", "shard_rows", "rank"])
def _matmul_to_owners(
    x, w, extras, stages, m, n, borders, steps, shard_rows, rank, link, TILE: tl.constexpr, THREADS: tl.constexpr
):
    """Compute a tile in the order of `tile_product`, and store each row in its owner's stage [r T/r N], at `rank`."""
    # Each rank starts at another owner, and ends with its own rows, which cross no link.
    row, column = tile_position(tl.program_id(0), m, n, (rank + 1) * shard_rows, TILE)
    tile = tile_product(x, w, extras, row, column, m, n, borders, steps, TILE, stages[0].dtype.element_ty)
    rows = row + tl.arange(0, TILE.rows)
    if link is not None:  # noqa: SIM102 (decided at compile time)
        if row // shard_rows != rank:
            imitation.send_tile(link, tile.numel * tile.dtype.itemsize, THREADS)

    # Rows are addressed from one stage: among a tensor of pointers, newer compilers lose sight of the alignment.
    bytes_from_first = [stage.to(tl.int64) - stages[0].to(tl.int64) for stage in stages]
    owner_bytes = pick(bytes_from_first, rows // shard_rows)
    PER_VECTOR: tl.constexpr = 128 // tile.dtype.primitive_bitwidth  # elements in 16 bytes
    row_offsets = owner_bytes // 16 * PER_VECTOR + (rank * shard_rows + rows % shard_rows) * n
    products.store_rows(stages[0] + row_offsets, tile, rows < m, column, n)


@triton.jit(do_not_specialize=["shard_rows", "real_rows"])
def _sum_stage(stage, out, shard_rows, real_rows, n, PLAN: tl.constexpr, RANKS: tl.constexpr, TILE: tl.constexpr):
    """Add the ranks' terms in `stage` [r T/r N] along the plan's tree. The rows from `real_rows` on become zero."""
    offsets = tl.program_id(0) * TILE + tl.arange(0, TILE)
    terms = ()
    for source in tl.static_range(RANKS):
        terms = terms + (tl.load(stage + source * shard_rows * n + offsets, offsets < real_rows * n, other=0),)
    tl.store(out + offsets, add_in_order(terms, PLAN, RANKS), offsets < shard_rows * n)


def matmul_reduce_scatter(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    borders: Sequence[int],
    scales: torch.Tensor | None,
    out: torch.Tensor,
    summation: Sum,
    space: Workspace,
    lora: LoraTerm | None = None,
) -> None:
    """Multiply `x` [T K] by `weight` [N K], and write this rank's rows of the ranks' sum to `out` [T/r N].

    `bias`, `borders`, `scales` and `lora` are those of `matmul.multiply`. Rows past T are zero.
    """
    m = len(x)
    shard_rows, n = out.shape
    stages = space.stage.views(out.dtype)
    start = space.rank * shard_rows * n
    slots = [stage[start : start + shard_rows * n].view(shard_rows, n) for stage in stages]
    link = space.state if space.imitates else None

    staged.meet(space)  # Every rank's earlier kernels are done with its stage.
    first_row = (space.rank + 1) * shard_rows
    if not specialised.multiply(x, weight, bias, borders, scales, slots, first_row=first_row, link=link, lora=lora):
        factors, tile, steps = products.operands(x, weight, bias, borders, scales, lora=lora)
        launcher.run(
            _matmul_to_owners,
            (tile.grid(m, n),),
            *factors,
            stages,
            m,
            n,
            tuple(borders),
            steps,
            shard_rows,
            space.rank,
            link,
            THREADS=32 * tile.warps,
            **tile.options,
        )
    staged.meet(space)  # Every term has arrived.

    real_rows = min(m - space.rank * shard_rows, shard_rows)
    launcher.run(
        _sum_stage,
        (ceil_div(out.numel(), SUM_TILE),),
        stages[space.rank],
        out,
        shard_rows,
        real_rows,
        n,
        plan(summation, space.ranks),
        space.ranks,
        SUM_TILE,
    )
