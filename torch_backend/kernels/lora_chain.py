# mypy: disable-error-code="no-untyped-def"
"""Continues the chains of a matmul's tile over h B^T. `torch_backend.lora` has the shapes.

The tile takes one group of 16 at a time, for each slot that its rows have and each projection that its columns have.
The other rows' h and the other columns' B are loaded as zeros, and a group of zero products leaves a chain as it was.

A chain for h cannot be split, so with few rows it takes about as long as a small matmul. That matmul needs h only at
the end of its first leaf, and so it runs beside the kernel that computes h.
"""

import weakref
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from samesum.core.adapters import adapter
from samesum.torch_backend.kernels import chaining
from samesum.torch_backend.lora import LoraTerm

GROUP = tl.constexpr(adapter.RANK_GROUP)
NO_ADAPTER = tl.constexpr(adapter.NO_ADAPTER)
MAX_ROWS_BESIDE_SHRINK = 64
_latest_shrink: list[weakref.ref[torch.Tensor]] = []  # its x and its h


class Term(NamedTuple):
    """A `LoraTerm` as a kernel takes it."""

    h: torch.Tensor
    b: torch.Tensor
    slots: torch.Tensor | None
    slot_count: int
    h_stride: int  # between the rows of h
    rank: int
    cuts: tuple[int, ...]


class TileRows(NamedTuple):
    """Holds a tile's rows, and the adapters that they have."""

    rows: Any
    slots: Any  # `NO_ADAPTER` for a row past the end
    slot_bits: Any  # Bit i is set if some row's slot is i modulo 32.


def kernel_term(lora: LoraTerm) -> Term:
    """Convert an op's term to a kernel's argument."""
    lora = lora.contiguous()
    slot_count, _, rank = lora.b.shape
    assert rank % adapter.RANK_GROUP == 0
    return Term(
        h=lora.h,
        b=lora.b,
        slots=lora.slots,
        slot_count=1 if lora.slots is None else slot_count,
        h_stride=lora.h.shape[-1],
        rank=rank,
        cuts=tuple(lora.cuts),
    )


def note_shrink(x: torch.Tensor, h: torch.Tensor) -> None:
    """Note that the kernel which computes `h` from `x` has been launched."""
    _latest_shrink[:] = [weakref.ref(x), weakref.ref(h)]


def may_run_beside_shrink(x: torch.Tensor, lora: LoraTerm) -> bool:
    """Return whether a matmul may read x [M K] and its weights before it waits for the kernel before it.

    `lora_shrink` lets no later kernel start until all earlier ones have ended. So this holds if the latest one read the
    same x. The rows must have slots, as the engine's do, whose weights no kernel copies on their way to the matmul.
    """
    if lora.slots is None or len(x) > MAX_ROWS_BESIDE_SHRINK or not _latest_shrink:
        return False
    shrunk_x, h = (reference() for reference in _latest_shrink)
    if shrunk_x is None or h is not lora.h:
        return False
    return (shrunk_x.data_ptr(), shrunk_x.nbytes) == (x.data_ptr(), x.nbytes)


@triton.jit
def load_slots(slots, rows, stop):
    """Return the rows' slots. The rows from `stop` on have no adapter, and without `slots` all others have slot 1."""
    if slots is None:
        return tl.where(rows < stop, 1, NO_ADAPTER)
    else:
        return tl.load(slots + rows, rows < stop, other=NO_ADAPTER)


@triton.jit
def tile_rows(term, rows, stop):
    """Return the `TileRows` of these rows, of which those from `stop` on are not stored."""
    slots = load_slots(term.slots, rows, stop)
    if term.slots is None:
        return TileRows(rows, slots, tl.full([], 1 << 1, tl.int32))
    else:
        return TileRows(rows, slots, tl.reduce_or(1 << (slots & 31), axis=0))


@triton.jit
def projection_of(outputs, cuts):
    """Return the index of the projection that has each of these outputs. The last has all that lie past the end."""
    projection = outputs * 0
    for i in tl.static_range(1, len(cuts) - 1):
        projection += tl.where(outputs >= cuts[i], 1, 0)
    return projection


@triton.jit
def prefetch_b(term, tile, columns, n):
    """Ask the L2 cache for these columns' rows of a 16-bit B, in each slot that the tile's rows have."""
    for slot in tl.range(1, term.slot_count + 1, num_stages=1):
        if (tile.slot_bits >> (slot & 31)) & 1 != 0:
            b_rows = tl.cast(slot - 1, tl.int64) * n + tl.minimum(columns, n - 1)
            chaining.prefetch(term.b + b_rows * term.rank, 2 * term.rank)


@triton.jit
def continued(acc, term, tile, columns, first_column, last_column, n, leaf):
    """Continue the fp32 chains `acc` [rows columns] over a leaf's h B^T, in ascending order of the rank.

    `tile` has the rows. The `columns` ascend from `first_column` to `last_column`, and count among all `n` rows of a
    slot's B. With experts, only the columns of the first one's expert are right.
    """
    PROJECTIONS: tl.constexpr = len(term.cuts) - 1
    expert_start = first_column - first_column % term.cuts[PROJECTIONS]
    projections = projection_of(columns - expert_start, term.cuts)
    start = projection_of(first_column - expert_start, term.cuts) * term.rank
    stop = (projection_of(last_column - expert_start, term.cuts) + 1) * term.rank
    lanes = tl.arange(0, GROUP)[None, :]
    h_rows = term.h + tile.rows[:, None].to(tl.int64) * term.h_stride + leaf * PROJECTIONS * term.rank
    # These loops are short, and a pipeline's buffers would not fit beside those of the loop over K.
    for slot in tl.range(1, term.slot_count + 1, num_stages=1):
        if (tile.slot_bits >> (slot & 31)) & 1 != 0:
            b_rows = term.b + (tl.cast(slot - 1, tl.int64) * n + columns[:, None]) * term.rank
            for group_start in tl.range(start, stop, GROUP, num_stages=1):
                projection = group_start // term.rank
                h = tl.load(h_rows + group_start + lanes, (tile.slots == slot)[:, None], other=0.0)
                b_mask = (projections == projection) & (columns < n)
                b = tl.load(b_rows + (group_start - projection * term.rank) + lanes, b_mask[:, None], other=0.0)
                acc = tl.dot(h, b.T, acc, input_precision="ieee")
    return acc
