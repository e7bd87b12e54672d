# mypy: disable-error-code="no-untyped-def"
"""How prefill attention shares its work between the blocks.

For one KV head, a sequence has a row for each pair of a token and a query head of that KV head's group. A tile is 128
such rows, and all sequences' tiles make one flat list. An item is a tile, for one KV head and one part of its values.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from samesum.torch_backend.kernels.hopper import ring
from samesum.torch_backend.kernels.hopper.ring import ROWS
from samesum.torch_backend.kernels.online_softmax import first_block

CONSUMERS = gl.constexpr(2)


class Job(NamedTuple):
    """Holds the kernel's arguments. `prefill.attention` gives the tensors' shapes."""

    queries: Any
    out: Any
    extents: Any
    page_table: Any
    page_stride: Any
    heads: Any
    kv_heads: Any
    skipped: Any
    first_sequence: Any
    stop_sequence: Any
    last_tile: Any
    items: Any
    scale: Any
    window: Any
    sinks: Any
    stats: Any


class HeadShape(NamedTuple):
    """Holds the facts about a KV head that the kernel is compiled for."""

    group: int  # query heads for a KV head
    parts: int  # of a head's values


class Item(NamedTuple):
    """Describes a tile, for one KV head and one part of its values."""

    sequence: Any
    row: Any  # the tile's first, among the sequence's rows
    kv_head: Any
    part: Any
    first_token: Any  # of the sequence, in the queries
    tokens: Any  # that the sequence has there
    length: Any  # of the sequence, with its earlier tokens
    key_start: Any  # The tile sees the keys from `key_start` up to `key_stop`. Both are 0 if there is nothing to do.
    key_stop: Any


@gluon.jit
def _first_tile(job, sequence, HEAD: gl.constexpr):
    """Return where a sequence's tiles start in the list. That has gaps of at most one tile, so it needs no scan."""
    first_token = gl.load(job.extents + 3 * sequence)
    return first_token * HEAD.group // (CONSUMERS * ROWS) + sequence


@gluon.jit
def item_for_round(job, round_index, HEAD: gl.constexpr):
    """Return this block's item in a round, in which every block takes one.

    The list is taken from its end, so the longest tiles come first. The blocks take them there and back, so all end
    together.
    """
    blocks = gl.num_programs(0)
    block = gl.program_id(0)
    index = round_index * blocks + gl.where(round_index % 2 == 0, block, blocks - 1 - block)
    tile = job.last_tile - index // (HEAD.parts * job.kv_heads)

    # Find the tile's sequence by bisection.
    sequence = job.first_sequence
    stop_sequence = job.stop_sequence
    while stop_sequence - sequence > 1:
        middle = (sequence + stop_sequence) // 2
        is_reached = _first_tile(job, middle, HEAD) <= tile
        sequence = gl.where(is_reached, middle, sequence)
        stop_sequence = gl.where(is_reached, stop_sequence, middle)
    row = (tile - _first_tile(job, sequence, HEAD)) * CONSUMERS * ROWS
    extent = job.extents + 3 * sequence
    first_token = gl.load(extent)
    tokens = gl.load(extent + 1)
    length = gl.load(extent + 2)

    # Find the keys that its rows see.
    last_position = length - tokens + (row + CONSUMERS * ROWS - 1) // HEAD.group
    key_stop = gl.minimum(last_position + 1, length)
    exists = (index < job.items) & (row < tokens * HEAD.group)
    key_stop = gl.where(exists, gl.maximum(key_stop, 0), 0)
    key_start = gl.where(key_stop > 0, first_block(length - tokens + row // HEAD.group, job.window), 0)
    return Item(
        sequence=sequence,
        row=row,
        kv_head=index // HEAD.parts % job.kv_heads,
        part=index % HEAD.parts,
        first_token=first_token,
        tokens=tokens,
        length=length,
        key_start=key_start,
        key_stop=key_stop,
    )


@gluon.jit
def row_offsets(job, item, CONSUMER: gl.constexpr, HEAD_SIZE: gl.constexpr, COLUMNS: gl.constexpr, HEAD: gl.constexpr):
    """Return the offsets [64 COLUMNS] of a consumer's rows in the queries or the result, and which rows exist."""
    VECTORS: gl.constexpr = ring.vectors(COLUMNS)
    rows = item.row + CONSUMER * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, VECTORS))[:, None]
    head = item.kv_head * HEAD.group - job.skipped + rows % HEAD.group
    token = rows // HEAD.group
    exists = (token < item.tokens) & (head >= 0) & (head < job.heads) & (item.key_stop > 0)
    columns = gl.arange(0, COLUMNS, gl.SliceLayout(0, VECTORS))[None, :]
    offsets = ((item.first_token + token) * job.heads + head).to(gl.int64) * HEAD_SIZE + columns
    return offsets, exists
