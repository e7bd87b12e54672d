# mypy: disable-error-code="no-untyped-def, assignment"
"""All-reduce, residual add, RMSNorm and if asked FP8 quantisation in one kernel, with the roundings of the ops apart.

Small messages take `push`'s protocol and large ones `staged`'s, so the fusion costs no more waiting than the
all-reduce alone.
"""

import torch
import triton
import triton.language as tl

from samesum.core.numerics.formats import ceil_div, next_power_of_two
from samesum.core.numerics.trees import Sum
from samesum.torch_backend.kernels import chaining, device, imitation, launcher
from samesum.torch_backend.kernels.collectives import push, staged, waits
from samesum.torch_backend.kernels.collectives.progress import grid_barrier, grid_epoch
from samesum.torch_backend.kernels.collectives.push import Link
from samesum.torch_backend.kernels.collectives.sums import plan
from samesum.torch_backend.kernels.collectives.workspace import MAX_SEGMENTS, MAX_TILES, PUSH_THREADS, Workspace
from samesum.torch_backend.kernels.functions import inverse_root_of_mean, pairwise_sum
from samesum.torch_backend.kernels.norm import add_and_normalise
from samesum.torch_backend.kernels.quantize import TOKEN, largest_bits, padded_width, store_part

_PRESENT = tl.constexpr(-(1 << 31))  # the sign bit, which neither a sum of squares nor a magnitude needs
_SLOTS = tl.constexpr(MAX_SEGMENTS)


@triton.jit
def _share(word, slots, tile, state, rank, call, SEGMENTS: tl.constexpr):
    """31 bits [1, 1] from each of a row's blocks -> [1, 2^k], zero past the last. A block leaves its inbox empty."""
    others = tl.arange(0, triton.next_power_of_2(SEGMENTS))[None, :]
    inside, segment = others < SEGMENTS, tile % SEGMENTS
    word = tl.broadcast_to(word | _PRESENT, others.shape)
    tl.atomic_xchg(slots + (tile - segment + others) * _SLOTS + segment, word, inside, sem="relaxed")
    inbox = slots + tile * _SLOTS + tl.minimum(others, SEGMENTS - 1)
    words = waits.reach(inbox, _PRESENT, rank, state, call, "relaxed.gpu")
    tl.debug_barrier()  # every warp has read them
    tl.store(inbox, 0, inside)
    return tl.where(inside, words ^ _PRESENT, 0)


@triton.jit(do_not_specialize=["rows", "rank", "call"])
def _one_round_all_reduce_norm(
    x, residual, weights, out, out_width, sums, rows, width, eps, static, squares, magnitudes,
    epochs, inboxes, inbox, state, rank, call, SCHEME: tl.constexpr,
    PLAN: tl.constexpr, THREADS: tl.constexpr, EACH: tl.constexpr, SEGMENTS: tl.constexpr,
):  # fmt: skip
    """A row is cut into tiles. A tile's width is a power of two, so its squares are a subtree of the row's."""
    chaining.follow()
    epoch = tl.load(push.own_epochs(epochs, THREADS))
    for tile in range(tl.program_id(0), rows * SEGMENTS, tl.num_programs(0)):
        firsts = (tile % SEGMENTS * THREADS + tl.arange(0, THREADS)) * EACH
        columns = firsts[:, None] + tl.arange(0, EACH)[None, :]
        index, inside = tile // SEGMENTS * width + columns, columns < width
        values, weight = tl.load(x + index, inside, other=0), tl.load(weights + columns, inside, other=0)
        if residual is not None:
            earlier = tl.load(residual + index, inside, other=0)
        totals, epoch = push.reduce((values,), firsts < width, epoch, Link(inboxes, inbox, state, rank, call), PLAN)
        values = totals[0]
        if residual is not None:
            values += earlier
        tl.store(sums + index, values, inside)
        wide = values.to(tl.float32)
        total = pairwise_sum(tl.reshape(wide * wide, (1, THREADS * EACH)))
        if SEGMENTS > 1:
            parts = _share(total.to(tl.int32, bitcast=True), squares, tile, state, rank, call, SEGMENTS)
            total = pairwise_sum(parts.to(tl.float32, bitcast=True))
        normed = (wide * inverse_root_of_mean(total, width, eps) * weight.to(tl.float32)).to(values.dtype)
        normed, largest = tl.reshape(normed, (1, THREADS * EACH)), None
        if SCHEME == TOKEN and SEGMENTS > 1:
            parts = _share(largest_bits(normed.to(tl.float32)), magnitudes, tile, state, rank, call, SEGMENTS)
            largest = tl.max(parts)  # a scalar has no layout, so the compiler keeps one copy of the wait
        start = tile % SEGMENTS * THREADS * EACH
        store_part(out + tile // SEGMENTS * out_width, normed, start, width, width, 0, static, largest, SCHEME)
    tl.store(push.own_epochs(epochs, THREADS), epoch)


@triton.jit
def _side_by_side(parts):
    """2^k tensors of one shape -> one row."""
    if len(parts) == 1:
        return tl.reshape(parts[0], (1, parts[0].numel))
    else:
        both = tl.join(_side_by_side(parts[: len(parts) // 2]), _side_by_side(parts[len(parts) // 2 :]))
        return tl.reshape(tl.permute(both, (0, 2, 1)), (1, both.numel))


@triton.jit(do_not_specialize=["rows", "rank", "call"])
def _two_round_all_reduce_norm(
    x, residual, weights, out, out_width, sums, rows, width, eps, static, epochs, inboxes, inbox, state, rank, call,
    SCHEME: tl.constexpr, PLAN: tl.constexpr, THREADS: tl.constexpr, EACH: tl.constexpr,
):  # fmt: skip
    """A block takes whole rows, of which each rank sums a slice."""
    chaining.follow()
    epoch, firsts = tl.load(push.own_epochs(epochs, THREADS)), tl.arange(0, THREADS) * EACH
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        parts, earlier, slices = (), (), ()
        for peer in tl.static_range(len(inboxes)):
            columns = peer * THREADS * EACH + firsts[:, None] + tl.arange(0, EACH)[None, :]
            parts = parts + (tl.load(x + row * width + columns, columns < width, other=0),)
            if residual is not None:
                earlier = earlier + (tl.load(residual + row * width + columns, columns < width, other=0),)
        totals, epoch = push.reduce(parts, firsts < width, epoch, Link(inboxes, inbox, state, rank, call), PLAN)
        for peer in tl.static_range(len(inboxes)):
            slices = slices + (totals[peer] if residual is None else totals[peer] + earlier[peer],)
        normed = add_and_normalise(_side_by_side(slices), None, sums, row * width, weights, width, eps)
        store_part(out + row * out_width, normed, 0, width, width, 0, static, None, SCHEME)
    tl.store(push.own_epochs(epochs, THREADS), epoch)


@triton.jit
def _load_terms(x, residual, row, rows, width, PADDED: tl.constexpr):
    columns = tl.arange(0, PADDED)[None, :]
    index, inside = row * width + columns, (columns < width) & (row < rows)
    terms = (tl.load(x + index, inside, other=0),)
    if residual is not None:
        terms = terms + (tl.load(residual + index, inside, other=0),)
    return terms


@triton.jit(do_not_specialize=["rows", "rank", "call"])
def _staged_all_reduce_norm(
    x, stage, sources, targets, length, residual, weights, out, out_width, sums, rows, width, eps, static,
    barrier_epochs, arrived, flags, state, rank, call, SCHEME: tl.constexpr,
    PLAN: tl.constexpr, RANKS: tl.constexpr, TILE: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    chaining.follow()
    epoch, twin_epoch = grid_epoch(flags, rank), tl.load(barrier_epochs + tl.program_id(0))
    staged.copy_peer_slices(x, length, stage, length, length, rows * width, rank, RANKS, TILE)
    waits.barrier(state, flags, rank, twin_epoch + 1, call, RANKS)  # every rank's terms are in place
    chaining.lead()
    staged.sum_own_slice(sources, targets, length, rows * width, rank, PLAN, RANKS, TILE)
    imitation.await_link(state, 0)
    grid_barrier(arrived, flags, state, rank, epoch + 1, call, RANKS)  # a row's sums come from any block of any rank

    upcoming = _load_terms(stage, residual, tl.program_id(0), rows, width, PADDED)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        values = upcoming[0] if residual is None else upcoming[0] + upcoming[1]
        upcoming = _load_terms(stage, residual, row + tl.num_programs(0), rows, width, PADDED)
        normed = add_and_normalise(values, None, sums, row * width, weights, width, eps)
        store_part(out + row * out_width, normed, 0, width, width, 0, static, None, SCHEME)
    tl.store(barrier_epochs + tl.program_id(0), twin_epoch + 1)


def all_reduce_norm(
    x: torch.Tensor,
    residual: torch.Tensor | None,
    weight: torch.Tensor,
    eps: float,
    scheme: str | None,
    static: torch.Tensor | None,
    out: torch.Tensor,
    sums: torch.Tensor,
    how: Sum,
    space: Workspace,
    rounds: int,
) -> None:
    """All are [T D]. `sums` gets the new residual. With a `scheme`, `out` gets packed rows. 0 `rounds` is `staged`."""
    device.require_scheme(scheme)
    (rows, width), order = x.shape, plan(how, space.ranks)
    norm = (residual, weight, out, out.shape[1], sums, rows, width, eps, static)
    each, segments = 8 // x.itemsize, ceil_div(width * x.itemsize, 8 * PUSH_THREADS)
    if rounds == 1 and rows * segments <= MAX_TILES and segments <= min(space.blocks, MAX_SEGMENTS):
        launcher.run(
            _one_round_all_reduce_norm, (min(rows, space.blocks // segments) * segments,),
            x, *norm, space.squares, space.magnitudes, *push.link(space), scheme, order, PUSH_THREADS, each, segments,
            num_warps=PUSH_THREADS // 32, num_stages=1, **chaining.early(),
        )  # fmt: skip
        return
    if rounds == 2 and space.ranks.bit_count() == 1 and segments <= space.ranks:
        threads = max(next_power_of_two(width) // (each * space.ranks), 128)
        launcher.run(
            _two_round_all_reduce_norm, (ceil_div(rows, ceil_div(rows, space.blocks)),),
            x, *norm, *push.link(space), scheme, order, threads, each,
            num_warps=threads // 32, num_stages=1, **chaining.early(),
        )  # fmt: skip
        return
    length, stage = staged.slice_length(x.numel(), space.ranks), space.stage.views(x.dtype)[space.rank]
    first = space.rank * length
    sources, targets = (staged.own_slices(space.stage, first, ours[first:], space) for ours in (x.view(-1), stage))
    space.book(2 * (space.ranks - 1) * length * x.itemsize)
    launcher.run(
        _staged_all_reduce_norm, (space.blocks,),
        x, stage, sources, targets, length, *norm, space.barrier_epochs, *space.link(space.arrived),
        scheme, order, space.ranks, staged.TILE_BYTES // x.itemsize, padded_width(width, scheme),
        num_warps=staged.WARPS, num_stages=1, **chaining.early(),
    )  # fmt: skip
