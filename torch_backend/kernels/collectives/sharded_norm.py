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


@triton.jit(do_not_specialize=["rows", "rank", "call"])
def _sharded_norm(
    x,  # This and the next three are the input's `_side`.
    x_stride,
    x_stage,
    sources,
    out,  # This and the next three are the result's.
    out_stride,
    out_stage,
    targets,
    out_width,
    residual,
    weights,
    new_residual,
    rows,
    width,
    eps,
    static_scale,
    arrived,
    flags,
    state,
    rank,
    call,
    SCHEME: tl.constexpr,
    PLAN: tl.constexpr,
    RANKS: tl.constexpr,
    TILE: tl.constexpr,
    PADDED: tl.constexpr,
):
    """Add `sources` along the plan's tree, add the residual, and write the norm to each of `targets`.

    The ranks' sum, the new residual and the norm are each rounded to the dtype.
    """
    chaining.follow()
    epoch = grid_epoch(flags, rank)
    length = rows * width
    out_length = rows * out_width

    # Put the terms of the peers' rows where the peers can read them.
    if x is not None:
        staged.copy_peer_slices(x, x_stride, x_stage, length, length, RANKS * length, rank, RANKS, TILE)
    grid_barrier(
        arrived, flags, state, rank, epoch + 1, call, RANKS
    )  # All terms are in place, and all stages are ours.
    chaining.lead()

    columns = tl.arange(0, PADDED)[None, :]
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        terms = [tl.load(source + row * width + columns, columns < width, other=0) for source in sources]
        total = add_in_order(terms, PLAN, len(sources))
        normed = add_and_normalise(total, residual, new_residual, row * width, weights, width, eps)
        for peer in tl.static_range(len(targets)):
            store_part(targets[peer] + row * out_width, normed, 0, width, width, 0, static_scale, None, SCHEME)
    imitation.await_link(state, 0)
    # Every row has arrived, and nobody reads our terms any more.
    grid_barrier(arrived, flags, state, rank, epoch + 2, call, RANKS)

    # Copy the peers' rows from the stage to the result.
    if out is not None:
        staged.copy_peer_slices(
            out_stage, out_length, out, out_stride, out_length, RANKS * out_length, rank, RANKS, TILE
        )


def _side(tensor: torch.Tensor, half: int, space: Workspace) -> tuple[object, ...]:
    """Return the kernel's four arguments for its input or its result, which passes through one half of the stage.

    They are the tensor, the stride of its ranks' slices, that half of our stage, and where our slice lies on each rank.
    A tensor that has only this rank's rows passes through nothing.
    """
    if tensor.dim() == 2:
        return None, 0, None, (tensor,)
    half_start = half * space.stage_bytes // 2 // tensor.itemsize
    local_slice = tensor[space.rank]
    slices = staged.slices_by_rank(space.stage, half_start + space.rank * local_slice.numel(), local_slice, space)
    stage = space.stage.views(tensor.dtype)[space.rank]
    return tensor, tensor.stride(0), stage[half_start:], slices


def sharded_norm(
    x: torch.Tensor,
    residual: torch.Tensor | None,
    weight: torch.Tensor,
    eps: float,
    scheme: str | None,
    static_scale: torch.Tensor | None,
    out: torch.Tensor,
    new_residual: torch.Tensor,
    summation: Sum | None,
    space: Workspace,
) -> None:
    """Write x + residual to `new_residual`, and its norm to `out`.

    Args:
        x: [r T/r D], this rank's terms for a reduce-scatter, or just its rows [T/r D].
        residual: [T/r D], or None.
        weight: [D].
        eps: The norm's epsilon.
        scheme: The FP8 scheme, or None. With one, `out` gets packed rows.
        static_scale: The scheme's fixed scale, if it has one.
        out: [r T/r D] for an all-gather, or [T/r D] for just this rank's rows.
        new_residual: [T/r D].
        summation: The order of the reduce-scatter, or None without one.
        space: The group's workspace. The terms lie in the first half of its stage, and the gathered rows in the second.
    """
    device.require_scheme(scheme)
    rows, width = new_residual.shape
    space.book(sum(tensor[1:].nbytes for tensor in (x, out) if tensor.dim() == 3))
    launcher.run(
        _sharded_norm,
        (space.blocks,),
        *_side(x, 0, space),
        *_side(out, 1, space),
        out.shape[-1],
        residual,
        weight,
        new_residual,
        rows,
        width,
        eps,
        static_scale,
        *space.link(space.arrived),
        scheme,
        plan(summation, space.ranks) if summation else 0,
        space.ranks,
        staged.TILE_BYTES // x.itemsize,
        padded_width(width, scheme),
        num_warps=staged.WARPS,
        num_stages=1,
        **chaining.early(),
    )
