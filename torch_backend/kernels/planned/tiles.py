# mypy: disable-error-code="no-untyped-def"
"""What both kernels that follow a plan share: how they read it, and where a tile's states go.

A tile's rows are the pairs of a member and a query head of one KV head. An item is a tile for one KV head. A fixed
number of blocks take the items in turn, so a CUDA graph can replay any plan.

A visit multiplies all rows, and those of the other members then keep their earlier state. Giving them the weight 0
would not do: 0 x NaN would carry one request's overflow into another's result.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from samesum.core.scheduling import decode_plans
from samesum.torch_backend.kernels.online_softmax import BLOCK, SEGMENT, first_block

ROWS = tl.constexpr(decode_plans.TILE_ROWS)
VISIT_WORDS = tl.constexpr(decode_plans.VISIT_WORDS)
_TILE_WORDS = tl.constexpr(decode_plans.TILE_WORDS)


class Job(NamedTuple):
    """Holds the arguments that both kernels take first."""

    queries: Any  # [T heads d]. A sequence that decodes has the row of its own index.
    extents: Any
    plan: Any
    states: Any  # fp32 [sequences heads segments padded_size+16], as in `kernels.segments`
    heads: Any
    kv_heads: Any
    skipped: Any  # the heads of the first KV head's group that come before this rank's
    segments: Any
    scale: Any
    window: Any


# Each is a size of the batch or the layout, for which no kernel should be compiled anew.
UNSPECIALISED = ["heads", "kv_heads", "skipped", "segments", "window"]


class Item(NamedTuple):
    """Describes a tile for one KV head. After `kv_head`, the fields are those of the plan's `Tile`."""

    kv_head: Any
    segment: Any
    members_start: Any
    members_stop: Any
    visits_start: Any
    visits_stop: Any


class Visit(NamedTuple):
    """Describes the keys of a visit, and the rows that take them."""

    first_key: Any  # its position
    keys: Any
    first_row: Any
    stop_row: Any


class Rows(NamedTuple):
    """Describes some rows of an item."""

    indices: Any  # among all (token, head) pairs of the step
    positions: Any
    exist: Any


@triton.jit
def count_items(job):
    """Return the number of items in the plan."""
    return tl.load(job.plan) * job.kv_heads


@triton.jit
def load_item(job, index):
    """Return the `Item` with this index."""
    tile = job.plan + 1 + index // job.kv_heads * _TILE_WORDS
    return Item(
        kv_head=index % job.kv_heads,
        segment=tl.load(tile),
        members_start=tl.load(tile + 1),
        members_stop=tl.load(tile + 2),
        visits_start=tl.load(tile + 3),
        visits_stop=tl.load(tile + 4),
    )


@triton.jit
def unpack_visit(item, word, GROUP: tl.constexpr):
    """Return the `Visit` whose second entry in the plan is `word`."""
    return Visit(
        first_key=item.segment * SEGMENT + (word & 255) * BLOCK,
        keys=word >> 8 & 255,
        first_row=(word >> 16 & 255) * GROUP,
        stop_row=(word >> 24) * GROUP,
    )


@triton.jit
def takes_part(visit, rows):
    """Say which of these rows of a tile have the visit's page."""
    return (rows >= visit.first_row) & (rows < visit.stop_row)


@triton.jit
def load_rows(job, item, rows, GROUP: tl.constexpr):
    """Return the `Rows` at these offsets into the item."""
    member = item.members_start + rows // GROUP
    head = item.kv_head * GROUP - job.skipped + rows % GROUP
    exist = (member < item.members_stop) & (head >= 0) & (head < job.heads)
    sequence = tl.load(job.plan + member, exist, other=0)
    length = tl.load(job.extents + 3 * sequence + 2, exist, other=1)
    return Rows(indices=sequence * job.heads + head, positions=length - 1, exist=exist)


@triton.jit
def state_pointers(job, item, rows, PADDED_SIZE: tl.constexpr):
    """Return where each row's state for the item's segment starts, and which rows have one.

    A row's segments count from the first that its window reaches. The plan may be for a wider window.
    """
    segment = item.segment - first_block(rows.positions, job.window) // SEGMENT
    pointers = job.states + (rows.indices.to(tl.int64) * job.segments + segment) * (PADDED_SIZE + 16)
    return pointers, rows.exist & (segment >= 0)
