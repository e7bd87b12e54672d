# mypy: disable-error-code="no-untyped-def"
"""Computes LoRA's h = round(scale * x A^T), for each row's own adapter. `torch_backend.lora` has the shapes.

A block takes one tile of one chain for one slot, and ends at once if none of its rows has that slot.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from samesum.core.numerics.formats import ceil_div, next_power_of_two
from samesum.torch_backend.kernels import chaining, device, launcher, lora_chain
from samesum.torch_backend.kernels.lora_chain import NO_ADAPTER, load_slots
from samesum.torch_backend.kernels.products import load_tile
from samesum.torch_backend.kernels.quantize import leaf_borders
from samesum.torch_backend.kernels.tiles import FEW_SHRINK_ROWS, shrink_tile, within_shared_memory


class Sizes(NamedTuple):
    """The sizes of one slot's A and scales. With experts, `outputs` and `scales` are those of one expert."""

    experts: int
    inputs: int
    outputs: int  # the columns of h in one chain
    scales: int
    columns_per_scale: int


@triton.jit
def _expert_rows(bounds, experts, row_tile, ROWS: tl.constexpr, PADDED_EXPERTS: tl.constexpr):
    """Return a row tile's expert, its first row, and the end of that expert's rows. A spare tile has no rows.

    The experts' row tiles are numbered in turn.
    """
    ids = tl.arange(0, PADDED_EXPERTS)
    end_rows = tl.load(bounds + ids + 1, ids < experts, other=0)
    first_rows = tl.load(bounds + ids, ids < experts, other=0)
    tile_counts = (end_rows - first_rows + ROWS - 1) // ROWS
    is_earlier = tl.cumsum(tile_counts, axis=0) <= row_tile
    expert = tl.minimum(tl.sum(is_earlier.to(tl.int32)), experts - 1)
    earlier_tiles = tl.sum(tl.where(ids < expert, tile_counts, 0))
    return expert, tl.load(bounds + expert) + (row_tile - earlier_tiles) * ROWS, tl.load(bounds + expert + 1)


@triton.jit
def _prefetch_a(a, slots, m, sizes, borders, chain, column, slot_index, TILE: tl.constexpr):
    """Ask the L2 cache for this block's part of A, if one of its rows seems to have the slot.

    The previous kernel may still be writing `slots`. A stale value only makes the request a useless one.
    """
    is_wanted = True
    if slots is not None:
        rows = tl.program_id(0) * TILE.rows + tl.arange(0, TILE.rows)
        likely_slots = tl.load(slots + rows, rows < m, other=NO_ADAPTER, volatile=True)
        is_wanted = tl.max((likely_slots == slot_index + 1).to(tl.int32)) > 0
    start, stop = leaf_borders(borders, chain)
    LANES_PER_ROW: tl.constexpr = 128 // TILE.columns
    lane_columns = (stop - start) // LANES_PER_ROW // 8 * 8
    if is_wanted & (lane_columns > 0):
        lanes = tl.arange(0, 128)
        a_rows = slot_index.to(tl.int64) * sizes.outputs + tl.minimum(
            column + lanes // LANES_PER_ROW, sizes.outputs - 1
        )
        pointers = a + a_rows * sizes.inputs + start + lanes % LANES_PER_ROW * lane_columns
        chaining.prefetch(pointers, 2 * lane_columns)


@triton.jit(do_not_specialize=["m"])
def _lora_shrink(
    x,
    a,
    scales,
    slots,
    bounds,
    h,
    m,
    sizes,
    borders,
    PADDED_EXPERTS: tl.constexpr,
    PREFETCHES: tl.constexpr,
    TILE: tl.constexpr,
):
    """Store one tile of h for the rows of one slot: one fp32 chain, times its scale in fp32, rounded to the dtype."""
    ROWS: tl.constexpr = TILE.rows
    COLUMNS: tl.constexpr = TILE.columns
    DEPTH: tl.constexpr = TILE.depth
    column_tiles = tl.cdiv(sizes.outputs, COLUMNS)
    chain = tl.program_id(1) // column_tiles
    column = tl.program_id(1) % column_tiles * COLUMNS
    slot_index = tl.program_id(2)
    if PREFETCHES:
        _prefetch_a(a, slots, m, sizes, borders, chain, column, slot_index, TILE)
    chaining.follow_and_lead()
    if bounds is None:
        expert = 0
        row = tl.program_id(0) * ROWS
        end_row = m
    else:
        expert, row, end_row = _expert_rows(bounds, sizes.experts, tl.program_id(0), ROWS, PADDED_EXPERTS)

    rows = row + tl.arange(0, ROWS)
    row_slots = load_slots(slots, rows, end_row)
    has_slot = row_slots == slot_index + 1
    columns = column + tl.arange(0, COLUMNS)
    column_mask = (columns < sizes.outputs)[None, :]
    h_columns = chain * sizes.outputs + columns
    h_pointers = h + rows[:, None].to(tl.int64) * ((len(borders) - 1) * sizes.outputs) + h_columns[None, :]
    acc = tl.zeros((ROWS, COLUMNS), tl.float32)
    if slot_index == 0:  # The blocks of the first slot also store the zeros of the rows with no adapter.
        gets_zeros = (row_slots == NO_ADAPTER) & (rows < end_row)
        tl.store(h_pointers, acc, gets_zeros[:, None] & column_mask)

    if tl.max(has_slot.to(tl.int32)) > 0:
        part = slot_index.to(tl.int64) * sizes.experts + expert
        part_a = a + part * sizes.outputs * sizes.inputs
        start, stop = leaf_borders(borders, chain)
        steps = tl.maximum(tl.cdiv(stop - start, DEPTH), 1)
        tl.assume(steps > 0)  # A path round the loop would make ptxas wait after every wgmma.
        for step in range(steps):
            k = start + step * DEPTH
            x_tile = load_tile(x, sizes.inputs, row, end_row, k, stop, ROWS, DEPTH)
            a_tile = load_tile(part_a, sizes.inputs, column, sizes.outputs, k, stop, COLUMNS, DEPTH)
            acc = tl.dot(x_tile, a_tile.T, acc, input_precision="ieee")
        if x.dtype.element_ty == tl.float32:
            acc += 0.0  # A chain of FMAs can underflow to -0.0.
        scale_pointers = scales + part * sizes.scales + h_columns // sizes.columns_per_scale
        scale = tl.load(scale_pointers[None, :], column_mask, other=0.0)
        tl.store(h_pointers, acc * scale, has_slot[:, None] & column_mask)


def lora_shrink(
    x: torch.Tensor,
    a: torch.Tensor,
    scales: torch.Tensor,
    slots: torch.Tensor | None,
    borders: Sequence[int],
    bounds: torch.Tensor | None = None,
) -> torch.Tensor:
    """Compute `ops.lora_shrink`. With `bounds`, the rows of h after the last bound are not written."""
    experts = 1 if bounds is None else len(bounds) - 1
    chains = len(borders) - 1
    outputs = a.shape[1] // experts
    h = x.new_empty((*x.shape[:-1], chains * outputs))
    if not h.numel():
        return h
    m = x.shape[:-1].numel()
    scale_count = scales.shape[1] // experts
    sizes = Sizes(
        experts=experts,
        inputs=x.shape[-1],
        outputs=outputs,
        scales=scale_count,
        columns_per_scale=chains * outputs // scale_count,
    )
    tile = within_shared_memory(shrink_tile(ceil_div(m, experts), outputs, x.itemsize), x.itemsize, device.card())
    # Each expert may end in a partial tile.
    row_tiles = ceil_div(m, tile.rows) if bounds is None else min(m // tile.rows + experts, m)
    a = a.to(x.dtype).contiguous()
    # A request to the L2 cache starts at a multiple of 16 bytes, which are 8 values.
    is_aligned = x.itemsize == 2 and a.data_ptr() % 16 == 0 and all(border % 8 == 0 for border in borders)
    prefetches = m <= FEW_SHRINK_ROWS and bounds is None and is_aligned
    launcher.run(
        _lora_shrink,
        (row_tiles, chains * ceil_div(outputs, tile.columns), 1 if slots is None else len(a)),
        x.contiguous(),
        a,
        scales.contiguous(),
        None if slots is None else slots.contiguous(),
        bounds,
        h,
        m,
        sizes,
        tuple(borders),
        next_power_of_two(experts),
        prefetches,
        **tile.options,
        **chaining.early(),
    )
    lora_chain.note_shrink(x, h)
    return h
