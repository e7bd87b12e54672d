# mypy: disable-error-code="no-untyped-def"
"""What all kernels of attention's gradients share: which queries or keys a program takes, and what they meet.

The gradient of Q, K and V is [T, heads + 2 copies, d]. Each leaf that reads a KV head has a copy of its dK and dV.

In a whole sequence, what a tile meets lies at consecutive positions. In a tree it lies in several branches, so the host
lists it: a visit is the part of the other side that one step of a chain takes.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from samesum.torch_backend.kernels.online_softmax import BLOCK, visible

UNSPECIALISED = ["heads", "kv_heads", "copies", "group", "skipped", "window"]  # the integers of a `Job`


class Tensors(NamedTuple):
    """Holds the tensors of a `Job`."""

    row_stats: Any  # fp32 [pages heads 2 64]: each row's `lse` and `delta`, as `attention._row_stats` defines them
    out: Any
    tiles: Any  # int32 [tiles 4]: the fields of each `Tile`
    visits: Any  # int32 [visits 4]: a `Tile` for each step of each tile, or None if all branches are whole sequences
    visit_ranges: Any  # int32 [tiles 2]: each tile's first visit, and how many it has
    copy_table: Any  # int32 [copies 3]: a KV head, the first query head that reads this copy, and how many do


class Job(NamedTuple):
    """Holds the arguments that the kernels for dQ, and for dK and dV, have in common.

    A kernel takes the fields one by one, because Triton would specialise it for the integers in a tuple.
    """

    tensors: Tensors
    heads: Any
    kv_heads: Any
    copies: Any
    group: Any  # query heads for a KV head
    skipped: Any  # the heads of the first group that other ranks hold
    scale: Any  # turns q.k into an exponent of 2
    grad_scale: Any  # the factor of dQ and dK: `scale` times ln 2
    window: Any


class Tile(NamedTuple):
    """Describes queries or keys at consecutive positions of one branch, which may be a whole sequence."""

    first_token: Any  # the row of position 0, if the branch reached back to it
    length: Any  # the position at which the branch ends, or at which the next path leaves it
    first_page: Any  # the page of position 0, likewise. A branch's pages are consecutive.
    start: Any  # the tile's first position


class Work(NamedTuple):
    """Says which heads a program takes, and which part of the other side its tile meets.

    A cursor goes from `start` to `stop`. It is a position, except for keys in a tree, where it only counts the visits.
    """

    first_head: Any  # of the queries
    heads: Any  # the number of query heads
    kv_head: Any
    start: Any
    stop: Any
    out_head: Any  # where dQ or dK goes in the result
    first_visit: Any


@triton.jit
def load_tile_entry(tiles, index):
    """Read a `Tile` from the table."""
    entry = tiles + 4 * index
    return Tile(
        first_token=tl.load(entry), length=tl.load(entry + 1), first_page=tl.load(entry + 2), start=tl.load(entry + 3)
    )


@triton.jit
def visited(job, tile, work, cursor, STEP: tl.constexpr):
    """Return the `Tile` of the other side that a program meets at this cursor."""
    if job.tensors.visits is None:
        other = Tile(first_token=tile.first_token, length=tile.length, first_page=tile.first_page, start=cursor)
    else:
        other = load_tile_entry(job.tensors.visits, work.first_visit + (cursor - work.start) // STEP)
    return other


@triton.jit
def stats_offsets(tile, positions, head, heads):
    """Return where the `lse` of these positions lies in `row_stats`. Their `delta` lies `BLOCK` further on."""
    return ((tile.first_page + positions // BLOCK) * heads + head) * 2 * BLOCK + positions % BLOCK


@triton.jit
def dq_work(job, TILE: tl.constexpr, STEP: tl.constexpr):
    """Return this program's `TILE` queries of one head, and the keys that they see, from a multiple of `STEP` on."""
    head = tl.program_id(0) % job.heads
    index = tl.program_id(0) // job.heads
    tile = load_tile_entry(job.tensors.tiles, index)
    zero = 0 * head  # as a run-time value
    start = zero if job.window is None else tl.maximum(tile.start + 1 - job.window, 0) // STEP * STEP
    stop = tl.minimum(tile.start + TILE, tile.length)
    kv_head = (head + job.skipped) // job.group
    return tile, Work(
        first_head=head,
        heads=zero + 1,
        kv_head=kv_head,
        start=start,
        stop=stop,
        out_head=head,
        first_visit=zero if job.tensors.visits is None else tl.load(job.tensors.visit_ranges + 2 * index),
    )


@triton.jit
def dkv_work(job, TILE: tl.constexpr, STEP: tl.constexpr):
    """Return this program's `TILE` keys of one copy of a KV head, and the queries that see them."""
    copy = tl.program_id(0) % job.copies
    index = tl.program_id(0) // job.copies
    tile = load_tile_entry(job.tensors.tiles, index)
    if job.tensors.visits is None:
        first_visit = 0 * copy  # as a run-time value
        stop = tile.length if job.window is None else tl.minimum(tile.start + TILE - 1 + job.window, tile.length)
    else:
        first_visit = tl.load(job.tensors.visit_ranges + 2 * index)
        stop = tile.start + STEP * tl.load(job.tensors.visit_ranges + 2 * index + 1)
    entry = job.tensors.copy_table + 3 * copy
    return tile, Work(
        first_head=tl.load(entry + 1),
        heads=tl.load(entry + 2),
        kv_head=tl.load(entry),
        start=tile.start,
        stop=stop,
        out_head=job.heads + copy,
        first_visit=first_visit,
    )


@triton.jit
def masked(dots, first_key, first_position, keys, positions, window):
    """Set a square of scores to -inf where the query cannot see the key. Most squares are wholly visible."""
    needs_mask = first_key + dots.shape[0] - 1 > first_position
    if window is not None:
        needs_mask |= first_key < first_position + dots.shape[0] - window
    if needs_mask:
        dots = tl.where(visible(keys, positions, window), dots, -float("inf"))
    return dots
