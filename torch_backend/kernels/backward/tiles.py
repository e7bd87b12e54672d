# mypy: disable-error-code="no-untyped-def"
"""What all kernels of attention's gradients share: which queries or keys a program takes, and what they meet."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from samesum.torch_backend.kernels.online_softmax import BLOCK, visible


class Job(NamedTuple):
    numbers: Any  # fp32 [pages heads 2 64]: each row's offset of the exponent, and its gradient times its result
    out: Any
    tiles: Any
    copies: Any  # int32 [count 3]: a KV head, the first query head that reads this copy, and how many do
    heads: Any
    kv_heads: Any
    count: Any
    group: Any
    skipped: Any
    scale: Any
    factor: Any  # of dQ and dK
    window: Any


class Tile(NamedTuple):
    """From position `start` on, in a sequence that begins at row `first` and on `page`."""

    first: Any
    length: Any
    page: Any
    start: Any


class Work(NamedTuple):
    """So many query `heads` from `head` on. The tile meets the positions from `begin` up to `end`."""

    head: Any
    heads: Any
    kv: Any
    begin: Any
    end: Any
    output: Any  # its head in the result


@triton.jit
def tile_at(tiles, index):
    own = tiles + 4 * index
    return Tile(tl.load(own), tl.load(own + 1), tl.load(own + 2), tl.load(own + 3))


@triton.jit
def numbers_at(tile, positions, head, heads):
    return ((tile.page + positions // BLOCK) * heads + head) * 2 * BLOCK + positions % BLOCK


@triton.jit
def of_queries(job, TILE: tl.constexpr, STEP: tl.constexpr):
    head, tile = tl.program_id(0) % job.heads, tile_at(job.tiles, tl.program_id(0) // job.heads)
    begin = 0 * head if job.window is None else tl.maximum(tile.start + 1 - job.window, 0) // STEP * STEP
    end = tl.minimum(tile.start + TILE, tile.length)
    return tile, Work(head, 0 * head + 1, (head + job.skipped) // job.group, begin, end, head)


@triton.jit
def of_keys(job, TILE: tl.constexpr):
    copy, tile = tl.program_id(0) % job.count, tile_at(job.tiles, tl.program_id(0) // job.count)
    end = tile.length if job.window is None else tl.minimum(tile.start + TILE - 1 + job.window, tile.length)
    own = job.copies + 3 * copy
    return tile, Work(tl.load(own + 1), tl.load(own + 2), tl.load(own), tile.start, end, job.heads + copy)


@triton.jit
def masked(dots, first_key, first_position, keys, positions, window):
    """A square of scores. Most are wholly visible."""
    is_cut = first_key + dots.shape[0] - 1 > first_position
    if window is not None:
        is_cut |= first_key < first_position + dots.shape[0] - window
    if is_cut:
        dots = tl.where(visible(keys, positions, window), dots, -float("inf"))
    return dots
