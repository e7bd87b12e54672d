# mypy: disable-error-code="no-untyped-def"
"""What both kernels of latent attention share: which rows and keys a program takes, and where its segments go.

A tile's rows are pairs of a token and a head. Both products are transposed, so that keys and not a few heads fill the
tensor cores' rows, and the weighted latents are held in pieces [piece rows].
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
    """Decode has `parts`, as in `attention`. Prefill has `out`, and `folded` for the segments so far."""

    queries: Any
    extents: Any
    pages: Any
    page_stride: Any
    heads: Any
    first_sequence: Any
    tiles: Any  # of rows, in each sequence
    segments: Any  # that have programs of their own
    scale: Any
    parts: Any
    out: Any
    folded: Any


class Item(NamedTuple):
    """Rows from `row` on, of a sequence whose `tokens` start at `first`. They take keys from `begin` up to `end`."""

    pages: Any
    row: Any
    first: Any
    tokens: Any
    length: Any
    begin: Any
    end: Any


class Rows(NamedTuple):
    places: Any  # among all pairs
    real: Any
    positions: Any


@triton.jit
def own_item(job, ROWS: tl.constexpr):
    """The longest come first. One with no work ends where it begins, or before."""
    index, row = tl.program_id(0) // job.tiles, (job.tiles - 1 - tl.program_id(0) % job.tiles) * ROWS
    sequence, begin = job.first_sequence + index // job.segments, index % job.segments * SEGMENT
    extent = job.extents + 3 * sequence
    first, tokens, length = tl.load(extent).to(tl.int64), tl.load(extent + 1), tl.load(extent + 2)
    end = tl.minimum(length - tokens + (row + ROWS - 1) // job.heads + 1, length)
    if job.parts is not None:
        end = tl.minimum(end, begin + SEGMENT)
    end = tl.where(row < tokens * job.heads, end, 0)
    return Item(job.pages + sequence * job.page_stride, row, first, tokens, length, begin, end)


@triton.jit
def rows_of(job, item, offsets):
    rows = item.row + offsets
    positions = item.length - item.tokens + rows // job.heads
    return Rows(item.first * job.heads + rows, rows < item.tokens * job.heads, positions)


@triton.jit
def store_segment(job, item, rows, start, done, own, columns, RANK: tl.constexpr, POWER: tl.constexpr):
    """`own` is the segment from `start`. Takes and gives the largest score and the sum of those that are `done`.

    `rows` are [1 rows], and `columns` those of the first piece, [piece 1].
    """
    top, total = done
    for piece in tl.static_range(tl.constexpr(len(own.acc))):
        inside = rows.real & (piece * columns.shape[0] + columns < RANK)
        if job.parts is not None:
            part = job.parts + (rows.places * job.segments + start // SEGMENT) * (padded(RANK) + 16)
            tl.store(part + piece * columns.shape[0] + columns, own.acc[piece], inside)
            if piece == 0:
                tl.store(part + padded(RANK), own.top, rows.real)
                tl.store(part + padded(RANK) + 1, own.total, rows.real)
        else:
            places = rows.places * RANK + piece * columns.shape[0] + columns
            left = Softmax(done[0], done[1], tl.load(job.folded + places, inside & (start > 0), other=0.0))
            both = fold_reached(left, Softmax(own.top, own.total, own.acc[piece]), rows.positions >= start, POWER)
            if start + SEGMENT < item.end:
                tl.store(job.folded + places, both.acc, inside)
            else:
                tl.store(job.out + places, finish(both, POWER).to(job.out.dtype.element_ty), inside)
            top, total = both.top, both.total
    tl.debug_barrier()  # another thread may load what this one stored
    return top, total
