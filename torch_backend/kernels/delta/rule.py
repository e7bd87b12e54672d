# mypy: disable-error-code="no-untyped-def, assignment"
"""The recurrence. A block keeps 32 columns of one head's state in registers, and takes a sequence's rows in turn.

A row's vectors are loaded while the row before it is computed, because nothing else could hide that wait.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from samesum.core.numerics.formats import ceil_div
from samesum.torch_backend.delta import Convolved, Heads, Level, head_table
from samesum.torch_backend.kernels import chaining, launcher
from samesum.torch_backend.kernels.delta import lanes as in_lanes
from samesum.torch_backend.kernels.delta.convolution import TAPS, carried_inputs
from samesum.torch_backend.kernels.delta.lanes import AHEAD, BLOCK_LINES

_CARRIED_CHANNELS = tl.constexpr(512)  # of a block that saves the convolution's inputs
_MOST_REGISTERS = 168  # An SM then holds 12 warps.


class Token(NamedTuple):
    """What a thread reads of one row, for a scan over the columns of a state."""

    q: tuple
    k: tuple
    value: tl.tensor  # that of its column, in the dtype in which it is stored
    beta: tl.tensor
    decay: tl.tensor


@triton.jit
def head_inputs(unit, rates, key_head_of, head, SIZES: tl.constexpr):
    """Return pointers to a value head's query, key and rates in the first row."""
    query = unit + tl.load(key_head_of + head) * SIZES.padded_keys
    return query, query + SIZES.key_heads * SIZES.padded_keys, rates + 2 * head


@triton.jit
def load_token(inputs, values, has_value, row, lanes, VALUE_STRIDE: tl.constexpr, SIZES: tl.constexpr):
    """Load a `Token` through the pointers of `head_inputs`, and each thread's pointer to its value in the first row."""
    query, key, rates = inputs
    wide_row = row.to(tl.int64)
    unit_offset = wide_row * (2 * SIZES.key_heads * SIZES.padded_keys)
    rates += wide_row * (2 * SIZES.heads)
    return Token(
        in_lanes.load_vector(query + unit_offset, lanes, SIZES.padded_keys),
        in_lanes.load_vector(key + unit_offset, lanes, SIZES.padded_keys),
        tl.load(values + wide_row * VALUE_STRIDE, has_value, other=0.0),
        tl.load(rates),
        tl.load(rates + 1),
    )


@triton.jit
def token_streams(inputs, first_value, lanes, VALUE_STRIDE: tl.constexpr, SIZES: tl.constexpr):
    """Return the plan that prefetches what `load_token` loads. `first_value` is that of the block's first column."""
    query, key, rates = inputs
    UNIT_STRIDE: tl.constexpr = 2 * SIZES.key_heads * SIZES.padded_keys
    plan = in_lanes.with_stream(in_lanes.start_prefetching(lanes), query, SIZES.padded_keys, UNIT_STRIDE)
    plan = in_lanes.with_stream(plan, key, SIZES.padded_keys, UNIT_STRIDE)
    # Where a head's last block has fewer columns, all 32 could reach past the tensor.
    VALUES: tl.constexpr = BLOCK_LINES if SIZES.value_size == SIZES.padded_values else 1
    plan = in_lanes.with_stream(plan, first_value, VALUES, VALUE_STRIDE)
    return in_lanes.with_stream(plan, rates, 2, 2 * SIZES.heads)


@triton.jit
def _save_inputs(
    projected,
    cache,
    first_row,
    rows,
    source,
    slot,
    block,
    STRIDE: tl.constexpr,
    SLOT_SIZE: tl.constexpr,
    SIZES: tl.constexpr,
):
    """Save in `slot` a block's channels of the convolution's last inputs, as they are after so many `rows`."""
    DTYPE: tl.constexpr = projected.dtype.element_ty
    places = tl.arange(0, TAPS)[:, None]
    channels = block * _CARRIED_CHANNELS + tl.arange(0, _CARRIED_CHANNELS)[None, :]
    is_saved = (places < TAPS - 1) & (channels < SIZES.channels)
    offsets = rows - (TAPS - 1) + places  # from the sequence's first row
    new_pointers = projected + (first_row + offsets).to(tl.int64) * STRIDE + channels
    new_inputs = tl.load(new_pointers, is_saved & (offsets >= 0), other=0.0)
    old_pointers = carried_inputs(cache, source, DTYPE, SLOT_SIZE, SIZES) + (rows + places) * SIZES.channels + channels
    has_source = tl.broadcast_to(source, places.shape) >= 0
    old_inputs = tl.load(old_pointers, is_saved & (offsets < 0) & has_source, other=0.0)
    inputs = tl.where(offsets >= 0, new_inputs, old_inputs)
    tl.debug_barrier()  # The slot may be the source, which the other threads must have read.
    saved = carried_inputs(cache, slot, DTYPE, SLOT_SIZE, SIZES) + places * SIZES.channels + channels
    tl.store(saved, inputs, is_saved)


@triton.jit(do_not_specialize=["last_sequence"])
def _scan(
    out,
    deltas,
    convolved,
    unit,
    rates,
    projected,
    cache,
    extents,
    state_slots,
    key_head_of,
    last_sequence,
    STRIDE: tl.constexpr,
    SLOT_SIZE: tl.constexpr,
    SIZES: tl.constexpr,
    BLOCKS: tl.constexpr,
    LINES: tl.constexpr,
):
    """Scan some columns of one head of a sequence. The last of its `BLOCKS` save the convolution's inputs."""
    chaining.follow_and_lead()
    HEAD_BLOCKS: tl.constexpr = SIZES.padded_values // BLOCK_LINES
    # A step's prompts come last. Started first, they compute while the decode rows wait for their states.
    sequence = last_sequence - tl.program_id(0) // BLOCKS
    block = tl.program_id(0) % BLOCKS
    # Volatile loads stay here, and overlap. The compiler would move each behind the wait for another.
    first_row = tl.load(extents + 3 * sequence, volatile=True)
    rows = tl.load(extents + 3 * sequence + 1, volatile=True)
    source = tl.load(state_slots + 4 * sequence, volatile=True)
    target = tl.load(state_slots + 4 * sequence + 1, volatile=True)
    snapshot = tl.load(state_slots + 4 * sequence + 2, volatile=True)
    snapshot_rows = tl.load(state_slots + 4 * sequence + 3, volatile=True)
    if rows == 0:
        return
    # The rows up to the snapshot are part 0, and the others are part 1. Each ends by saving the state.
    first_part = (snapshot_rows == 0).to(tl.int32)

    if block < SIZES.heads * HEAD_BLOCKS:
        head = block // HEAD_BLOCKS
        lanes = in_lanes.lanes_of(block % HEAD_BLOCKS, LINES)
        matrix = cache + head * (SIZES.padded_values * SIZES.padded_keys)
        if source >= 0:
            state = in_lanes.load_lines(matrix + source.to(tl.int64) * SLOT_SIZE, lanes, SIZES.padded_keys, LINES)
        else:
            state = in_lanes.zero_lines(lanes, SIZES.padded_keys, LINES)

        inputs = head_inputs(unit, rates, key_head_of, head, SIZES)
        head_values = convolved + SIZES.values_column + head * SIZES.value_size
        values = head_values + lanes.line
        has_value = lanes.line < SIZES.value_size
        streams = token_streams(inputs, head_values + block % HEAD_BLOCKS * BLOCK_LINES, lanes, SIZES.channels, SIZES)
        results = out + head * SIZES.value_size + lanes.line
        last_row = first_row + rows - 1
        token = load_token(inputs, values, has_value, first_row, lanes, SIZES.channels, SIZES)
        for part in range(first_part, 2):
            start = first_row + tl.where(part == 0, 0, snapshot_rows)
            stop = first_row + tl.where(part == 0, snapshot_rows, rows)
            for row in tl.range(start, stop, loop_unroll_factor=2):
                in_lanes.prefetch(streams, tl.minimum(row + AHEAD, last_row))
                next_row = tl.minimum(row + 1, last_row)
                next_token = load_token(inputs, values, has_value, next_row, lanes, SIZES.channels, SIZES)
                delta = token.beta * (token.value.to(tl.float32) - token.decay * in_lanes.dot(state, token.k))
                state = in_lanes.plus_outer(in_lanes.decayed(state, token.decay), token.k, delta)
                wide_row = tl.cast(row, tl.int64)
                result = in_lanes.dot(state, token.q)
                tl.store(results + wide_row * (SIZES.heads * SIZES.value_size), result, lanes.stores & has_value)
                if deltas is not None:
                    tl.store(
                        deltas + (wide_row * SIZES.heads + head) * SIZES.padded_values + lanes.line, delta, lanes.stores
                    )
                token = next_token
            slot = tl.where(part == 0, snapshot, target)
            if slot >= 0:
                in_lanes.store_lines(matrix + slot.to(tl.int64) * SLOT_SIZE, state, lanes)
    elif projected is not None:
        for part in range(first_part, 2):
            slot = tl.where(part == 0, snapshot, target)
            if slot >= 0:
                rows_before = tl.where(part == 0, snapshot_rows, rows)
                channel_block = block - SIZES.heads * HEAD_BLOCKS
                _save_inputs(
                    projected, cache, first_row, rows_before, source, slot, channel_block, STRIDE, SLOT_SIZE, SIZES
                )


def scan(
    out: torch.Tensor,
    deltas: torch.Tensor | None,
    inputs: Convolved,
    projected: torch.Tensor | None,
    cache: torch.Tensor,
    extents: torch.Tensor,
    state_slots: torch.Tensor,
    level: Level,
    heads: Heads,
) -> None:
    """Scan the sequences of `level` into `out` and `deltas`. With `projected`, also save the convolution's inputs."""
    sizes = heads.sizes
    columns = sizes.heads * sizes.padded_values
    blocks = columns // BLOCK_LINES.value
    if projected is not None:
        projected = projected.contiguous()
        blocks += ceil_div(sizes.channels, _CARRIED_CHANNELS.value)
    for line_count in in_lanes.line_counts(level.parallel * columns):
        launcher.run(
            _scan,
            (level.size * blocks,),
            out,
            deltas,
            *inputs,
            projected,
            cache,
            extents,
            state_slots,
            head_table(out.device, heads.key_head_of),
            level.first + level.size - 1,
            0 if projected is None else projected.shape[1],
            cache.shape[1],
            sizes,
            blocks,
            line_count,
            num_warps=in_lanes.warps_for(line_count),
            maxnreg=_MOST_REGISTERS,
            **chaining.early(),
        )
