# mypy: disable-error-code="no-untyped-def"
"""Residual add and RMSNorm on a rank's own rows, with the reduce-scatter before it or the all-gather after it, or both.

With an FP8 scheme the norm is quantised before it is gathered. The roundings are those of the ops apart.
"""

import torch
import triton
import triton.language as tl

from samesum.core.numerics.trees import Sum
from samesum.torch_backend.kernels import chaining, device, imitation, launcher
from samesum.torch_backend.kernels.collectives import staged
from samesum.torch_backend.kernels.collectives.progress import grid_barrier, grid_epoch
from samesum.torch_backend.kernels.collectives.sums import add_in_order, plan
from samesum.torch_backend.kernels.collectives.workspace import Workspace
from samesum.torch_backend.kernels.norm import add_and_normalise
from samesum.torch_backend.kernels.quantize import padded_width, store_part


@triton.jit(do_not_specialize=["own", "rank", "call"])
def _sharded_norm(
    x, x_stride, x_stage, sources, out, out_stride, out_stage, targets, out_width,
    residual, weights, sums, own, width, eps, static, arrived, flags, state, rank, call,
    SCHEME: tl.constexpr, PLAN: tl.constexpr, RANKS: tl.constexpr, TILE: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    """Stages `x` if given, norms the sum of `sources` into `targets`, and copies the peers' rows to `out` if given."""
    chaining.follow()
    epoch, length, out_length = grid_epoch(flags, rank), own * width, own * out_width
    if x is not None:
        staged.copy_peer_slices(x, x_stride, x_stage, length, length, RANKS * length, rank, RANKS, TILE)
    grid_barrier(arrived, flags, state, rank, epoch + 1, call, RANKS)  # all terms are in place, and all stages are ours
    chaining.lead()

    columns = tl.arange(0, PADDED)[None, :]
    for row in range(tl.program_id(0), own, tl.num_programs(0)):
        terms = [tl.load(source + row * width + columns, columns < width, other=0) for source in sources]
        values = add_in_order(terms, PLAN, len(sources))
        normed = add_and_normalise(values, residual, sums, row * width, weights, width, eps)
        for peer in tl.static_range(len(targets)):
            store_part(targets[peer] + row * out_width, normed, 0, width, width, 0, static, None, SCHEME)
    imitation.await_link(state, 0)
    # Every row has arrived, and nobody reads our terms.
    grid_barrier(arrived, flags, state, rank, epoch + 2, call, RANKS)

    if out is not None:
        staged.copy_peer_slices(
            out_stage, out_length, out, out_stride, out_length, RANKS * out_length, rank, RANKS, TILE
        )


def sharded_norm(
    x: torch.Tensor,
    residual: torch.Tensor | None,
    weight: torch.Tensor,
    eps: float,
    scheme: str | None,
    static: torch.Tensor | None,
    out: torch.Tensor,
    sums: torch.Tensor,
    how: Sum | None,
    space: Workspace,
) -> None:
    """`residual` and `sums` are [own D]. `x` is [ranks own D] to be scattered, and `out` to be gathered, or [own D].

    The terms lie in the first half of the stage, and the gathered rows in the second.
    """
    device.require_scheme(scheme)
    own, width = sums.shape

    def side(tensor: torch.Tensor, half: int) -> tuple[object, ...]:
        if tensor.dim() == 2:
            return None, 0, None, (tensor,)
        first = half * space.stage_bytes // 2 // tensor.itemsize
        slices = staged.own_slices(space.stage, first + space.rank * tensor[0].numel(), tensor[space.rank], space)
        return tensor, tensor.stride(0), space.stage.views(tensor.dtype)[space.rank][first:], slices

    space.book(sum(tensor[1:].nbytes for tensor in (x, out) if tensor.dim() == 3))
    launcher.run(
        _sharded_norm, (space.blocks,),
        *side(x, 0), *side(out, 1), out.shape[-1], residual, weight, sums, own, width, eps, static,
        *space.link(space.arrived), scheme, plan(how, space.ranks) if how else 0, space.ranks,
        staged.TILE_BYTES // x.itemsize, padded_width(width, scheme), num_warps=staged.WARPS, num_stages=1,
        **chaining.early(),
    )  # fmt: skip
