# mypy: disable-error-code="no-untyped-def"
"""Residual add and RMSNorm on a rank's own rows, with the reduce-scatter before it or the all-gather after it, or both.

The roundings are those of the ops apart.
"""

import torch
import triton
import triton.language as tl

from samesum.core.numerics.formats import next_power_of_two
from samesum.core.numerics.trees import Sum
from samesum.torch_backend.kernels import launcher
from samesum.torch_backend.kernels.collectives import staged
from samesum.torch_backend.kernels.collectives.progress import grid_barrier
from samesum.torch_backend.kernels.collectives.sums import add_in_order, plan
from samesum.torch_backend.kernels.collectives.workspace import Workspace
from samesum.torch_backend.kernels.norm import add_and_normalise


@triton.jit(do_not_specialize=["own", "rank", "call"])
def _sharded_norm(
    x, x_stride, stage, sources, targets, out, out_stride, residual, weights, sums, own, width, eps,
    epochs, flags, state, rank, call,
    PLAN: tl.constexpr, RANKS: tl.constexpr, TILE: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    """Stages `x` if given, norms the sum of `sources` into `targets`, and copies the peers' rows to `out` if given."""
    epoch, length = tl.load(epochs + tl.program_id(0)), own * width
    if x is not None:
        staged.copy_peer_slices(x, x_stride, stage, length, length, RANKS * length, rank, RANKS, TILE)
    grid_barrier(state, flags, rank, epoch + 1, call, RANKS)  # all terms are in place, and all stages are ours

    columns = tl.arange(0, PADDED)[None, :]
    for row in range(tl.program_id(0), own, tl.num_programs(0)):
        terms = [tl.load(source + row * width + columns, columns < width, other=0) for source in sources]
        values = add_in_order(terms, PLAN, len(sources))
        normed = add_and_normalise(values, residual, sums, row * width, weights, width, eps)
        for peer in tl.static_range(len(targets)):
            tl.store(targets[peer] + row * width + columns, normed, columns < width)
    grid_barrier(state, flags, rank, epoch + 2, call, RANKS)  # every row has arrived, and nobody reads our terms

    if out is not None:
        staged.copy_peer_slices(stage, length, out, out_stride, length, RANKS * length, rank, RANKS, TILE)
    tl.store(epochs + tl.program_id(0), epoch + 2)


def sharded_norm(
    x: torch.Tensor,
    residual: torch.Tensor | None,
    weight: torch.Tensor,
    eps: float,
    out: torch.Tensor,
    sums: torch.Tensor,
    how: Sum | None,
    space: Workspace,
) -> None:
    """`residual` and `sums` are [own D]. `x` is [ranks own D] to be scattered, and `out` to be gathered, or [own D]."""
    (own, width), stage = sums.shape, space.stage.views(x.dtype)[space.rank]

    def side(tensor: torch.Tensor) -> tuple[torch.Tensor | None, int, tuple[torch.Tensor, ...]]:
        if tensor.dim() == 2:
            return None, 0, (tensor,)
        return (
            tensor,
            tensor.stride(0),
            staged.own_slices(space.stage, space.rank * own * width, tensor[space.rank], space),
        )

    (scattered, x_stride, sources), (gathered, out_stride, targets) = side(x), side(out)
    launcher.run(
        _sharded_norm, (space.blocks,),
        scattered, x_stride, stage, sources, targets, gathered, out_stride, residual, weight, sums, own, width, eps,
        *space.link(space.grid_epochs), plan(how, space.ranks) if how else 0, space.ranks,
        staged.TILE_BYTES // x.itemsize, next_power_of_two(width), num_warps=staged.WARPS, num_stages=1,
    )  # fmt: skip
