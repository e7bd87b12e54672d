# mypy: disable-error-code="no-untyped-def, assignment"
"""All-reduce, residual add, RMSNorm and if asked FP8 quantisation in one kernel, with the roundings of the ops apart.

The ranks' terms are added along the plan's tree. Their sum, the new residual and the norm are each rounded to the
dtype, and a row's squares are summed pairwise in fp32.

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
_SLOTS_PER_TILE = tl.constexpr(MAX_SEGMENTS)


@triton.jit
def _share_within_row(word, slots, tile, state, rank, call, SEGMENTS: tl.constexpr):
    """Give 31 bits [1 1] to all tiles of this tile's row, and return theirs as [1 2^k], zero past the last.

    Each tile has an inbox in `slots`, with a word for each of its row's tiles. It leaves that empty for the next call.
    """
    segments = tl.arange(0, triton.next_power_of_2(SEGMENTS))[None, :]
    inside = segments < SEGMENTS
    segment = tile % SEGMENTS
    word = tl.broadcast_to(word | _PRESENT, segments.shape)
    row_tiles = tile - segment + segments
    tl.atomic_xchg(slots + row_tiles * _SLOTS_PER_TILE + segment, word, inside, sem="relaxed")
    inbox = slots + tile * _SLOTS_PER_TILE + tl.minimum(segments, SEGMENTS - 1)
    words = waits.reach(inbox, _PRESENT, rank, state, call, "relaxed.gpu")
    tl.debug_barrier()  # Every warp must have read the inbox before it is emptied.
    tl.store(inbox, 0, inside)
    return tl.where(inside, words ^ _PRESENT, 0)


@triton.jit(do_not_specialize=["rows", "rank", "call"])
def _one_round_all_reduce_norm(
    x,
    residual,
    weights,
    out,
    out_width,
    new_residual,
    rows,
    width,
    eps,
    static_scale,
    squares,
    magnitudes,
    epochs,
    inboxes,
    inbox,
    state,
    rank,
    call,
    SCHEME: tl.constexpr,
    PLAN: tl.constexpr,
    THREADS: tl.constexpr,
    PER_WORD: tl.constexpr,
    SEGMENTS: tl.constexpr,
):
    """Reduce and normalise in one round of `push`, with each row cut into `SEGMENTS` tiles for as many blocks.

    A tile's width is a power of two, so its squares are a subtree of the row's.
    """
    TILE: tl.constexpr = THREADS * PER_WORD
    chaining.follow()
    epoch = tl.load(push.epoch_pointers(epochs, THREADS))
    for tile in range(tl.program_id(0), rows * SEGMENTS, tl.num_programs(0)):
        thread_starts = (tile % SEGMENTS * THREADS + tl.arange(0, THREADS)) * PER_WORD
        columns = thread_starts[:, None] + tl.arange(0, PER_WORD)[None, :]
        row = tile // SEGMENTS
        offsets = row * width + columns
        inside = columns < width
        term = tl.load(x + offsets, inside, other=0)
        weight = tl.load(weights + columns, inside, other=0)
        if residual is not None:
            old_residual = tl.load(residual + offsets, inside, other=0)

        # Sum over the ranks, and add the residual.
        link = Link(inboxes, inbox, state, rank, call)
        totals, epoch = push.reduce((term,), thread_starts < width, epoch, link, PLAN)
        values = totals[0]
        if residual is not None:
            values += old_residual
        tl.store(new_residual + offsets, values, inside)

        # Normalise, with the squares of the whole row.
        wide = values.to(tl.float32)
        sum_of_squares = pairwise_sum(tl.reshape(wide * wide, (1, TILE)))
        if SEGMENTS > 1:
            bits = sum_of_squares.to(tl.int32, bitcast=True)
            by_tile = _share_within_row(bits, squares, tile, state, rank, call, SEGMENTS)
            sum_of_squares = pairwise_sum(by_tile.to(tl.float32, bitcast=True))
        normed = (wide * inverse_root_of_mean(sum_of_squares, width, eps) * weight.to(tl.float32)).to(values.dtype)
        normed = tl.reshape(normed, (1, TILE))

        # Store the tile. A scale for each token needs the largest magnitude of the whole row.
        largest = None
        if SCHEME == TOKEN and SEGMENTS > 1:
            bits = largest_bits(normed.to(tl.float32))
            by_tile = _share_within_row(bits, magnitudes, tile, state, rank, call, SEGMENTS)
            largest = tl.max(by_tile)  # A scalar has no layout, so the compiler keeps one copy of the wait.
        start = tile % SEGMENTS * THREADS * PER_WORD
        store_part(out + row * out_width, normed, start, width, width, 0, static_scale, largest, SCHEME)
    tl.store(push.epoch_pointers(epochs, THREADS), epoch)


@triton.jit
def _side_by_side(parts):
    """Flatten 2^k tensors of one shape, and join them into one row."""
    if len(parts) == 1:
        return tl.reshape(parts[0], (1, parts[0].numel))
    else:
        left = _side_by_side(parts[: len(parts) // 2])
        right = _side_by_side(parts[len(parts) // 2 :])
        both = tl.join(left, right)
        return tl.reshape(tl.permute(both, (0, 2, 1)), (1, both.numel))


@triton.jit(do_not_specialize=["rows", "rank", "call"])
def _two_round_all_reduce_norm(
    x,
    residual,
    weights,
    out,
    out_width,
    new_residual,
    rows,
    width,
    eps,
    static_scale,
    epochs,
    inboxes,
    inbox,
    state,
    rank,
    call,
    SCHEME: tl.constexpr,
    PLAN: tl.constexpr,
    THREADS: tl.constexpr,
    PER_WORD: tl.constexpr,
):
    """Reduce and normalise in two rounds of `push`. A block takes whole rows, of which each rank sums a slice."""
    RANKS: tl.constexpr = len(inboxes)
    chaining.follow()
    epoch = tl.load(push.epoch_pointers(epochs, THREADS))
    thread_starts = tl.arange(0, THREADS) * PER_WORD
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        terms = ()
        old_residuals = ()
        for peer in tl.static_range(RANKS):
            columns = peer * THREADS * PER_WORD + thread_starts[:, None] + tl.arange(0, PER_WORD)[None, :]
            terms = terms + (tl.load(x + row * width + columns, columns < width, other=0),)
            if residual is not None:
                old_residuals = old_residuals + (tl.load(residual + row * width + columns, columns < width, other=0),)

        link = Link(inboxes, inbox, state, rank, call)
        totals, epoch = push.reduce(terms, thread_starts < width, epoch, link, PLAN)
        slices = ()
        for peer in tl.static_range(RANKS):
            slices = slices + (totals[peer] if residual is None else totals[peer] + old_residuals[peer],)
        normed = add_and_normalise(_side_by_side(slices), None, new_residual, row * width, weights, width, eps)
        store_part(out + row * out_width, normed, 0, width, width, 0, static_scale, None, SCHEME)
    tl.store(push.epoch_pointers(epochs, THREADS), epoch)


@triton.jit
def _load_row(x, residual, row, rows, width, PADDED: tl.constexpr):
    """Return a tuple with a row of `x`, and then that of `residual` if there is one. Past the last row they are 0."""
    columns = tl.arange(0, PADDED)[None, :]
    offsets = row * width + columns
    inside = (columns < width) & (row < rows)
    terms = (tl.load(x + offsets, inside, other=0),)
    if residual is not None:
        terms = terms + (tl.load(residual + offsets, inside, other=0),)
    return terms


@triton.jit(do_not_specialize=["rows", "rank", "call"])
def _staged_all_reduce_norm(
    x,
    stage,
    sources,
    targets,
    length,
    residual,
    weights,
    out,
    out_width,
    new_residual,
    rows,
    width,
    eps,
    static_scale,
    barrier_epochs,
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
    """All-reduce into every rank's stage as `staged` does, and then normalise the rows from there."""
    chaining.follow()
    epoch = grid_epoch(flags, rank)
    twin_epoch = tl.load(barrier_epochs + tl.program_id(0))
    staged.copy_peer_slices(x, length, stage, length, length, rows * width, rank, RANKS, TILE)
    waits.barrier(state, flags, rank, twin_epoch + 1, call, RANKS)  # Every rank's terms are in place.
    chaining.lead()

    staged.sum_own_slice(sources, targets, length, rows * width, rank, PLAN, RANKS, TILE)
    imitation.await_link(state, 0)
    # Every sum has arrived. It takes the whole grid, because a row's sums come from any block of any rank.
    grid_barrier(arrived, flags, state, rank, epoch + 1, call, RANKS)

    # Each row is loaded while the one before it is normalised.
    next_row = _load_row(stage, residual, tl.program_id(0), rows, width, PADDED)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        values = next_row[0] if residual is None else next_row[0] + next_row[1]
        next_row = _load_row(stage, residual, row + tl.num_programs(0), rows, width, PADDED)
        normed = add_and_normalise(values, None, new_residual, row * width, weights, width, eps)
        store_part(out + row * out_width, normed, 0, width, width, 0, static_scale, None, SCHEME)
    tl.store(barrier_epochs + tl.program_id(0), twin_epoch + 1)


def all_reduce_norm(
    x: torch.Tensor,
    residual: torch.Tensor | None,
    weight: torch.Tensor,
    eps: float,
    scheme: str | None,
    static_scale: torch.Tensor | None,
    out: torch.Tensor,
    new_residual: torch.Tensor,
    summation: Sum,
    space: Workspace,
    rounds: int,
) -> None:
    """Write the ranks' sum of `x` plus `residual` to `new_residual`, and its norm to `out`.

    Args:
        x: [T D], this rank's term.
        residual: [T D], or None.
        weight: [D].
        eps: The norm's epsilon.
        scheme: The FP8 scheme, or None. With one, `out` gets packed rows.
        static_scale: The scheme's fixed scale, if it has one.
        out: [T D].
        new_residual: [T D].
        summation: The order of the sum over the ranks.
        space: The group's workspace.
        rounds: 1 or 2 for `push`, or 0 for `staged`, which also takes the shapes that do not fit those.
    """
    device.require_scheme(scheme)
    rows, width = x.shape
    order = plan(summation, space.ranks)
    norm_arguments = (residual, weight, out, out.shape[1], new_residual, rows, width, eps, static_scale)
    per_word = 8 // x.itemsize
    segments = ceil_div(width, per_word * PUSH_THREADS)

    if rounds == 1 and rows * segments <= MAX_TILES and segments <= min(space.blocks, MAX_SEGMENTS):
        rows_at_once = min(rows, space.blocks // segments)  # A row's tiles wait for each other, so they run together.
        launcher.run(
            _one_round_all_reduce_norm,
            (rows_at_once * segments,),
            x,
            *norm_arguments,
            space.squares,
            space.magnitudes,
            *push.link(space),
            scheme,
            order,
            PUSH_THREADS,
            per_word,
            segments,
            num_warps=PUSH_THREADS // 32,
            num_stages=1,
            **chaining.early(),
        )
    elif rounds == 2 and space.ranks.bit_count() == 1 and segments <= space.ranks:
        threads = max(next_power_of_two(width) // (per_word * space.ranks), 128)
        rows_per_block = ceil_div(rows, space.blocks)
        launcher.run(
            _two_round_all_reduce_norm,
            (ceil_div(rows, rows_per_block),),
            x,
            *norm_arguments,
            *push.link(space),
            scheme,
            order,
            threads,
            per_word,
            num_warps=threads // 32,
            num_stages=1,
            **chaining.early(),
        )
    else:
        length = staged.slice_length(x.numel(), space.ranks)
        start = space.rank * length
        stage = space.stage.views(x.dtype)[space.rank]
        sources = staged.slices_by_rank(space.stage, start, x.view(-1)[start:], space)
        targets = staged.slices_by_rank(space.stage, start, stage[start:], space)
        space.book(2 * (space.ranks - 1) * length * x.itemsize)
        launcher.run(
            _staged_all_reduce_norm,
            (space.blocks,),
            x,
            stage,
            sources,
            targets,
            length,
            *norm_arguments,
            space.barrier_epochs,
            *space.link(space.arrived),
            scheme,
            order,
            space.ranks,
            staged.TILE_BYTES // x.itemsize,
            padded_width(width, scheme),
            num_warps=staged.WARPS,
            num_stages=1,
            **chaining.early(),
        )
