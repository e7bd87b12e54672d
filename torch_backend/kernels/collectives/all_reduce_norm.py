# mypy: disable-error-code="no-untyped-def"
"""All-reduce, residual add and RMSNorm in one kernel, with the roundings of the three apart.

Small messages take `push`'s protocol and large ones `staged`'s, so the fusion costs no more waiting than the
all-reduce alone.
"""

import torch
import triton
import triton.language as tl

from samesum.core.numerics.formats import ceil_div, next_power_of_two
from samesum.core.numerics.trees import Sum
from samesum.torch_backend.kernels import launcher
from samesum.torch_backend.kernels.collectives import push, staged, waits
from samesum.torch_backend.kernels.collectives.progress import grid_barrier
from samesum.torch_backend.kernels.collectives.sums import plan
from samesum.torch_backend.kernels.collectives.workspace import MAX_SEGMENTS, PUSH_THREADS, PUSH_TILES, Workspace
from samesum.torch_backend.kernels.functions import inverse_root_of_mean, pairwise_sum
from samesum.torch_backend.kernels.norm import add_and_normalise

_PRESENT = tl.constexpr(-(1 << 31))  # a sum of squares has no use for its sign bit
_SLOTS = tl.constexpr(MAX_SEGMENTS)


@triton.jit
def _whole_row(part, squares, tile, state, rank, call, SEGMENTS: tl.constexpr):
    """Joins the sums of squares [1, 1] of a row's blocks. Each block has its own inbox, and leaves it empty."""
    others = tl.arange(0, triton.next_power_of_2(SEGMENTS))[None, :]
    inside, segment = others < SEGMENTS, tile % SEGMENTS
    word = tl.broadcast_to(part.to(tl.int32, bitcast=True) | _PRESENT, others.shape)
    tl.atomic_xchg(squares + (tile - segment + others) * _SLOTS + segment, word, inside, sem="relaxed")
    inbox = squares + tile * _SLOTS + tl.minimum(others, SEGMENTS - 1)
    words = waits.reach(inbox, _PRESENT, rank, state, call, "relaxed.gpu")
    tl.debug_barrier()  # every warp has read them
    tl.store(inbox, 0, inside)
    return pairwise_sum(tl.where(inside, (words ^ _PRESENT).to(tl.float32, bitcast=True), 0.0))


@triton.jit(do_not_specialize=["rows", "rank", "call"])
def _push_all_reduce_norm(
    x, residual, weights, out, sums, rows, width, eps, squares, inboxes, inbox, epochs, state, rank, call,
    PLAN: tl.constexpr, RANKS: tl.constexpr, THREADS: tl.constexpr, EACH: tl.constexpr, SEGMENTS: tl.constexpr,
):  # fmt: skip
    """A row is cut into tiles. A tile's width is a power of two, so its squares are a subtree of the row's."""
    for tile in range(tl.program_id(0), rows * SEGMENTS, tl.num_programs(0)):
        columns = (tile % SEGMENTS * THREADS + tl.arange(0, THREADS))[:, None] * EACH + tl.arange(0, EACH)[None, :]
        index, inside = tile // SEGMENTS * width + columns, columns < width
        values, weight = tl.load(x + index, inside, other=0), tl.load(weights + columns, inside)
        if residual is not None:
            earlier = tl.load(residual + index, inside, other=0)
        values = push.exchange(values, tile, inboxes, inbox, epochs, state, rank, call, PLAN, RANKS)
        if residual is not None:
            values += earlier
        tl.store(sums + index, values, inside)
        wide = values.to(tl.float32)
        total = pairwise_sum(tl.reshape(wide * wide, (1, THREADS * EACH)))
        if SEGMENTS > 1:
            total = _whole_row(total, squares, tile, state, rank, call, SEGMENTS)
        tl.store(out + index, wide * inverse_root_of_mean(total, width, eps) * weight.to(tl.float32), inside)


@triton.jit(do_not_specialize=["rows", "rank", "call"])
def _staged_all_reduce_norm(
    x, stage, sources, targets, length, residual, weights, out, sums, rows, width, eps,
    barrier_epochs, epochs, flags, state, rank, call,
    PLAN: tl.constexpr, RANKS: tl.constexpr, TILE: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    epoch, twin_epoch = tl.load(epochs + tl.program_id(0)), tl.load(barrier_epochs + tl.program_id(0))
    staged.copy_peer_slices(x, length, stage, length, length, rows * width, rank, RANKS, TILE)
    waits.barrier(state, flags, rank, twin_epoch + 1, call, RANKS)  # every rank's terms are in place
    staged.sum_own_slice(sources, targets, length, rows * width, rank, PLAN, RANKS, TILE)
    grid_barrier(state, flags, rank, epoch + 1, call, RANKS)  # a row's sums come from any block of any rank

    columns = tl.arange(0, PADDED)[None, :]
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        values = tl.load(stage + row * width + columns, columns < width, other=0)
        normed = add_and_normalise(values, residual, sums, row * width, weights, width, eps)
        tl.store(out + row * width + columns, normed, columns < width)
    tl.store(epochs + tl.program_id(0), epoch + 1)
    tl.store(barrier_epochs + tl.program_id(0), twin_epoch + 1)


def all_reduce_norm(
    x: torch.Tensor,
    residual: torch.Tensor | None,
    weight: torch.Tensor,
    eps: float,
    out: torch.Tensor,
    sums: torch.Tensor,
    how: Sum,
    space: Workspace,
    push_bytes: int,
) -> None:
    """All are [T D]. `sums` gets the new residual."""
    (rows, width), order = x.shape, plan(how, space.ranks)
    norm = (residual, weight, out, sums, rows, width, eps)
    segments = ceil_div(width * x.itemsize, 8 * PUSH_THREADS)
    if x.nbytes <= push_bytes and rows * segments <= PUSH_TILES and segments <= min(space.blocks, MAX_SEGMENTS):
        launcher.run(
            _push_all_reduce_norm, (min(rows, space.blocks // segments) * segments,),
            x, *norm, space.squares, *push.link(space), order, space.ranks, PUSH_THREADS, 8 // x.itemsize, segments,
            num_warps=PUSH_THREADS // 32, num_stages=1,
        )  # fmt: skip
        return
    length, stage = staged.slice_length(x.numel(), space.ranks), space.stage.views(x.dtype)[space.rank]
    first = space.rank * length
    sources, targets = (staged.own_slices(space.stage, first, ours[first:], space) for ours in (x.view(-1), stage))
    launcher.run(
        _staged_all_reduce_norm, (space.blocks,),
        x, stage, sources, targets, length, *norm, space.barrier_epochs, *space.link(space.grid_epochs),
        order, space.ranks, staged.TILE_BYTES // x.itemsize, next_power_of_two(width),
        num_warps=staged.WARPS, num_stages=1,
    )  # fmt: skip
