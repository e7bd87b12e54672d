# mypy: disable-error-code="no-untyped-def"
"""What both kernels of latent attention share: which rows and keys a program takes, and where its segments go.

A tile's rows are pairs of a token and a head. Both products are transposed, so that keys and not a few heads fill the
tensor cores' rows. A latent is cut into pieces of up to `PIECE` columns, and each piece's weighted sum is [piece rows].
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from samesum.core.cards import LATENT_PIECE
from samesum.core.numerics.formats import next_power_of_two
from samesum.torch_backend.kernels.online_softmax import SEGMENT, Softmax, finish, fold_reached

PIECE = LATENT_PIECE
padded = triton.constexpr_function(next_power_of_two)


class Job(NamedTuple):
    """The arguments that both kernels take first. Decode has `parts`, and prefill has `out` and `folded`."""

    queries: Any  # [T heads rank+r]
    extents: Any
    pages: Any
    page_stride: Any
    heads: Any
    first_sequence: Any
    tiles: Any  # the tiles of rows in each sequence
    segments: Any  # the segments that have programs of their own, which is 1 in prefill
    scale: Any
    parts: Any  # each segment's state, laid out as in `kernels.segments`
    out: Any  # [T heads rank]
    folded: Any  # fp32 in the shape of `out`: the weighted latents of the segments so far


class Work(NamedTuple):
    """One program's work: a tile of one sequence's rows, and a range of its keys."""

    pages: Any  # the sequence's row of the page table
    first_row: Any  # of the tile, within the sequence
    first_token: Any  # of the sequence, within the step
    tokens: Any  # of the sequence in this step
    length: Any  # of the sequence, with those tokens
    keys_begin: Any
    keys_end: Any


class Rows(NamedTuple):
    """Some rows of a tile."""

    indices: Any  # among all (token, head) pairs of the step
    mask: Any  # False past the sequence's last row
    positions: Any  # of their tokens in the sequence


@triton.jit
def program_work(job, ROWS: tl.constexpr):
    """Return this program's `Work`. The longest tiles come first, and an idle program's range of keys is empty."""
    index = tl.program_id(0) // job.tiles
    first_row = (job.tiles - 1 - tl.program_id(0) % job.tiles) * ROWS
    sequence = job.first_sequence + index // job.segments
    keys_begin = index % job.segments * SEGMENT
    extent = job.extents + 3 * sequence
    first_token = tl.load(extent).to(tl.int64)
    tokens = tl.load(extent + 1)
    length = tl.load(extent + 2)
    keys_end = tl.minimum(length - tokens + (first_row + ROWS - 1) // job.heads + 1, length)
    if job.parts is not None:
        keys_end = tl.minimum(keys_end, keys_begin + SEGMENT)
    keys_end = tl.where(first_row < tokens * job.heads, keys_end, 0)
    pages = job.pages + sequence * job.page_stride
    return Work(pages, first_row, first_token, tokens, length, keys_begin, keys_end)


@triton.jit
def rows_of(job, work, offsets):
    """Return the `Rows` at these offsets into the program's tile."""
    rows = work.first_row + offsets
    positions = work.length - work.tokens + rows // job.heads
    return Rows(indices=work.first_token * job.heads + rows, mask=rows < work.tokens * job.heads, positions=positions)


@triton.jit
def store_segment(job, work, rows, start, earlier, segment, columns, RANK: tl.constexpr, POWER: tl.constexpr):
    """Store the `Softmax` state of the segment that begins at key `start`.

    Decode stores it in `parts`. Prefill folds it into the earlier segments in fp32, and after the last one rounds the
    result into `out`. `earlier` is their largest score and their weights' sum, and the same is returned for the next
    call. `rows` are [1 rows], and `columns` are those of the first piece, [piece 1].
    """
    PIECE_WIDTH: tl.constexpr = columns.shape[0]
    earlier_top, earlier_total = earlier
    top, total = earlier
    for piece in tl.static_range(tl.constexpr(len(segment.acc))):
        mask = rows.mask & (piece * PIECE_WIDTH + columns < RANK)
        if job.parts is not None:
            part = job.parts + (rows.indices * job.segments + start // SEGMENT) * (padded(RANK) + 16)
            tl.store(part + piece * PIECE_WIDTH + columns, segment.acc[piece], mask)
            if piece == 0:
                tl.store(part + padded(RANK), segment.top, rows.mask)
                tl.store(part + padded(RANK) + 1, segment.total, rows.mask)
        else:
            offsets = rows.indices * RANK + piece * PIECE_WIDTH + columns
            earlier_acc = tl.load(job.folded + offsets, mask & (start > 0), other=0.0)
            earlier_state = Softmax(earlier_top, earlier_total, earlier_acc)
            segment_state = Softmax(segment.top, segment.total, segment.acc[piece])
            state = fold_reached(earlier_state, segment_state, rows.positions >= start, POWER)
            if start + SEGMENT < work.keys_end:
                tl.store(job.folded + offsets, state.acc, mask)
            else:
                tl.store(job.out + offsets, finish(state, POWER).to(job.out.dtype.element_ty), mask)
            top, total = state.top, state.total
    tl.debug_barrier()  # another thread may load what this one stored
    return top, total
