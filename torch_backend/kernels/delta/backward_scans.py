# mypy: disable-error-code="no-untyped-def, assignment"
"""The scans of the backward pass, over the runs of one level. docs/numerics.md has their steps.

`forks` has a slot for each run. A scan from the last row leaves its gradient there for the run's parent, and a scan
from the first row leaves its state there for the run's children.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from samesum.core.numerics.constants import DELTA_LEAST_DECAY
from samesum.core.numerics.formats import ceil_div
from samesum.torch_backend.delta import Convolved, Heads, Runs, head_table
from samesum.torch_backend.kernels import chaining, launcher
from samesum.torch_backend.kernels.delta import lanes as in_lanes
from samesum.torch_backend.kernels.delta.lanes import AHEAD, BLOCK_LINES
from samesum.torch_backend.kernels.delta.rule import head_inputs, load_token, token_streams

_SUMMED_AT_ONCE = tl.constexpr(32)  # the rows whose terms are loaded together, in the scan of the decays' gradients
_SUMMED_HEADS = tl.constexpr(32)
_LEAST_DECAY = tl.constexpr(DELTA_LEAST_DECAY)


class RuleGradients(NamedTuple):
    """The fp32 gradients of what the recurrence reads, for each value head."""

    dq: torch.Tensor  # [T H Kp]
    dk_read: torch.Tensor
    dk_write: torch.Tensor
    dv: torch.Tensor  # [T H Vp]


class _RowToken(NamedTuple):
    """What a thread reads of one row, for a scan over the rows of a state."""

    grad_out: tuple
    delta: tuple
    dv: tuple
    q: tl.tensor  # the element of its row of the state
    k: tl.tensor
    decay: tl.tensor


@triton.jit
def _sum_of_children(matrix, children, run, lanes, SIZE: tl.constexpr, SIZES: tl.constexpr, LINES: tl.constexpr):
    """Add the gradients that a run's children have left to +0, in their order. `matrix` is the head's in slot 0."""
    grad_state = in_lanes.zero_lines(lanes, SIZE, LINES)
    for child in range(tl.load(children + 2 * run), tl.load(children + 2 * run + 1)):
        left = in_lanes.load_lines(matrix + tl.cast(child, tl.int64) * SIZES.matrices, lanes, SIZE, LINES)
        grad_state = in_lanes.added(grad_state, left)
    return grad_state


@triton.jit(do_not_specialize=["first_run"])
def _scan_columns_back(
    grad_out,
    unit,
    rates,
    dv,
    forks,
    extents,
    state_slots,
    children,
    key_head_of,
    first_run,
    SIZES: tl.constexpr,
    LINES: tl.constexpr,
):
    """Scan some columns of one head's G from a run's last row to its first, and store their dv."""
    chaining.follow_and_lead()
    HEAD_BLOCKS: tl.constexpr = SIZES.padded_values // BLOCK_LINES
    STRIDE: tl.constexpr = SIZES.heads * SIZES.padded_values
    run = first_run + tl.program_id(0) // (SIZES.heads * HEAD_BLOCKS)
    head = tl.program_id(0) // HEAD_BLOCKS % SIZES.heads
    block = tl.program_id(0) % HEAD_BLOCKS
    first_row = tl.load(extents + 3 * run)
    rows = tl.load(extents + 3 * run + 1)
    lanes = in_lanes.lanes_of(block, LINES)
    matrix = forks + head * (SIZES.padded_values * SIZES.padded_keys)
    grad_state = _sum_of_children(matrix, children, run, lanes, SIZES.padded_keys, SIZES, LINES)

    inputs = head_inputs(unit, rates, key_head_of, head, SIZES)
    columns = head * SIZES.padded_values + lanes.line
    has_value = lanes.line < SIZES.value_size
    streams = token_streams(inputs, grad_out + head * SIZES.padded_values + block * BLOCK_LINES, lanes, STRIDE, SIZES)
    last_row = first_row + rows - 1
    token = load_token(inputs, grad_out + columns, has_value, last_row, lanes, STRIDE, SIZES)
    for step in tl.range(rows, loop_unroll_factor=2):
        row = last_row - step
        in_lanes.prefetch(streams, tl.maximum(row - AHEAD, first_row))
        next_row = tl.maximum(row - 1, first_row)
        next_token = load_token(inputs, grad_out + columns, has_value, next_row, lanes, STRIDE, SIZES)
        grad_state = in_lanes.plus_outer(grad_state, token.q, token.value)
        grad_value = token.beta * in_lanes.dot(grad_state, token.k)
        tl.store(dv + row.to(tl.int64) * STRIDE + columns, grad_value, lanes.stores)
        grad_state = in_lanes.decayed(in_lanes.plus_outer(grad_state, token.k, grad_value * -1.0), token.decay)
        token = next_token
    if tl.load(state_slots + 4 * run) >= 0:
        in_lanes.store_lines(matrix + run.to(tl.int64) * SIZES.matrices, grad_state, lanes)


@triton.jit
def _load_row_token(vectors, inputs, row, lanes, SIZES: tl.constexpr):
    """Load a `_RowToken`. `vectors` point to a head's first three fields in the first row."""
    query, key, rates = inputs
    wide_row = row.to(tl.int64)
    offset = wide_row * (SIZES.heads * SIZES.padded_values)
    unit_offsets = wide_row * (2 * SIZES.key_heads * SIZES.padded_keys) + lanes.line
    return _RowToken(
        in_lanes.load_vector(vectors[0] + offset, lanes, SIZES.padded_values),
        in_lanes.load_vector(vectors[1] + offset, lanes, SIZES.padded_values),
        in_lanes.load_vector(vectors[2] + offset, lanes, SIZES.padded_values),
        tl.load(query + unit_offsets),
        tl.load(key + unit_offsets),
        tl.load(rates + wide_row * (2 * SIZES.heads) + 1),
    )


@triton.jit
def _row_token_streams(vectors, inputs, block, lanes, SIZES: tl.constexpr):
    """Return the plan that prefetches what `_load_row_token` loads."""
    query, key, rates = inputs
    UNIT_STRIDE: tl.constexpr = 2 * SIZES.key_heads * SIZES.padded_keys
    plan = in_lanes.start_prefetching(lanes)
    for index in tl.static_range(len(vectors)):
        plan = in_lanes.with_stream(plan, vectors[index], SIZES.padded_values, SIZES.heads * SIZES.padded_values)
    plan = in_lanes.with_stream(plan, query + block * BLOCK_LINES, BLOCK_LINES, UNIT_STRIDE)
    plan = in_lanes.with_stream(plan, key + block * BLOCK_LINES, BLOCK_LINES, UNIT_STRIDE)
    return in_lanes.with_stream(plan, rates, 2, 2 * SIZES.heads)


@triton.jit(do_not_specialize=["first_run", "runs", "first_run_back"])
def _scan_rows(
    grad_out,
    deltas,
    unit,
    rates,
    dq,
    dk_read,
    dk_write,
    dv,
    forks,
    grad_forks,
    extents,
    state_slots,
    children,
    key_head_of,
    first_run,
    runs,
    first_run_back,
    SIZES: tl.constexpr,
    LINES: tl.constexpr,
):
    """Scan some rows of one head's S for dk_read and dq, or else of its G for dk_write.

    S is scanned in so many `runs` from `first_run` on, and G from `first_run_back` on. Neither needs the other, so they
    share a launch, which keeps more warps at work on a long sequence.
    """
    chaining.follow_and_lead()
    HEAD_BLOCKS: tl.constexpr = SIZES.padded_keys // BLOCK_LINES
    STRIDE: tl.constexpr = SIZES.heads * SIZES.padded_keys
    index = tl.program_id(0) // (SIZES.heads * HEAD_BLOCKS)
    run = tl.where(index < runs, first_run + index, first_run_back + index - runs)
    head = tl.program_id(0) // HEAD_BLOCKS % SIZES.heads
    block = tl.program_id(0) % HEAD_BLOCKS
    first_row = tl.load(extents + 3 * run)
    rows = tl.load(extents + 3 * run + 1)
    last_row = first_row + rows - 1
    parent = tl.load(state_slots + 4 * run)
    lanes = in_lanes.lanes_of(block, LINES)
    matrix = head * (SIZES.padded_values * SIZES.padded_keys)
    slot = run.to(tl.int64) * SIZES.matrices + matrix

    inputs = head_inputs(unit, rates, key_head_of, head, SIZES)
    head_start = head * SIZES.padded_values
    vectors = (grad_out + head_start, deltas + head_start, dv + head_start)
    streams = _row_token_streams(vectors, inputs, block, lanes, SIZES)
    columns = head * SIZES.padded_keys + lanes.line
    if index < runs:
        if parent >= 0:
            inherited = forks + parent.to(tl.int64) * SIZES.matrices + matrix
            state = in_lanes.load_lines(inherited, lanes, SIZES.padded_values, LINES)
        else:
            state = in_lanes.zero_lines(lanes, SIZES.padded_values, LINES)
        token = _load_row_token(vectors, inputs, first_row, lanes, SIZES)
        for step in tl.range(rows, loop_unroll_factor=2):
            row = first_row + step
            in_lanes.prefetch(streams, tl.minimum(row + AHEAD, last_row))
            next_token = _load_row_token(vectors, inputs, tl.minimum(row + 1, last_row), lanes, SIZES)
            offsets = row.to(tl.int64) * STRIDE + columns
            tl.store(dk_read + offsets, token.decay * in_lanes.dot(state, token.dv), lanes.stores)
            state = in_lanes.plus_outer(in_lanes.decayed(state, token.decay), token.delta, token.k)
            tl.store(dq + offsets, in_lanes.dot(state, token.grad_out), lanes.stores)
            token = next_token
        if tl.load(state_slots + 4 * run + 1) >= 0:
            in_lanes.store_lines(forks + slot, state, lanes)
    else:
        grad_state = _sum_of_children(grad_forks + matrix, children, run, lanes, SIZES.padded_values, SIZES, LINES)
        token = _load_row_token(vectors, inputs, last_row, lanes, SIZES)
        for step in tl.range(rows, loop_unroll_factor=2):
            row = last_row - step
            in_lanes.prefetch(streams, tl.maximum(row - AHEAD, first_row))
            next_token = _load_row_token(vectors, inputs, tl.maximum(row - 1, first_row), lanes, SIZES)
            grad_state = in_lanes.plus_outer(grad_state, token.grad_out, token.q)
            offsets = row.to(tl.int64) * STRIDE + columns
            tl.store(dk_write + offsets, in_lanes.dot(grad_state, token.delta), lanes.stores)
            grad_state = in_lanes.decayed(in_lanes.plus_outer(grad_state, token.dv, token.k * -1.0), token.decay)
            token = next_token
        if parent >= 0:
            in_lanes.store_lines(grad_forks + slot, grad_state, lanes)


@triton.jit(do_not_specialize=["first_run"])
def _sum_from_the_end(terms, rates, sums, extents, children, first_run, HEADS: tl.constexpr):
    """Store the running sums of some heads' terms, from a run's last row to its first, after those of its children."""
    chaining.follow_and_lead()
    run = first_run + tl.program_id(0)
    heads = tl.program_id(1) * _SUMMED_HEADS + tl.arange(0, _SUMMED_HEADS)
    is_head = heads < HEADS
    total = tl.zeros((_SUMMED_HEADS,), tl.float32)
    for child in range(tl.load(children + 2 * run), tl.load(children + 2 * run + 1)):
        total += tl.load(sums + tl.load(extents + 3 * child).to(tl.int64) * HEADS + heads, is_head, other=0.0)
    rows = tl.load(extents + 3 * run + 1)
    last_row = tl.load(extents + 3 * run) + rows - 1
    for first_step in range(0, rows, _SUMMED_AT_ONCE):
        offsets = (last_row - first_step).to(tl.int64) * HEADS + heads
        steps_left = tl.where(is_head, rows - first_step, 0)
        loaded = ()
        decays = ()
        for step in tl.static_range(_SUMMED_AT_ONCE):
            loaded += (tl.load(terms + offsets - step * HEADS, step < steps_left, other=0.0),)
            decays += (tl.load(rates + 2 * (offsets - step * HEADS) + 1, step < steps_left, other=0.0),)
        for step in tl.static_range(_SUMMED_AT_ONCE):
            total = tl.where(decays[step] < _LEAST_DECAY, 0.0, total + loaded[step])
            tl.store(sums + offsets - step * HEADS, total, step < steps_left)


def rule_gradients(
    grad_out: torch.Tensor, deltas: torch.Tensor, inputs: Convolved, runs: Runs, heads: Heads
) -> RuleGradients:
    """Go back through the recurrence, from the fp32 gradient [T H Vp] of its results."""
    sizes = heads.sizes
    dq, dk_read, dk_write = deltas.new_empty((3, len(deltas), sizes.heads, sizes.padded_keys)).unbind()
    grads = RuleGradients(dq, dk_read, dk_write, dv=torch.empty_like(deltas))
    forks, grad_forks = deltas.new_empty((2, runs.slots, sizes.matrices)).unbind()
    tables = (runs.extents, runs.state_slots, runs.children, head_table(deltas.device, heads.key_head_of))

    columns = sizes.heads * sizes.padded_values
    for level in reversed(runs.levels):
        for line_count in in_lanes.line_counts(level.parallel * columns):
            launcher.run(
                _scan_columns_back,
                (level.size * columns // BLOCK_LINES.value,),
                grad_out,
                inputs.unit,
                inputs.rates,
                grads.dv,
                grad_forks,
                *tables,
                level.first,
                sizes,
                line_count,
                num_warps=in_lanes.warps_for(line_count),
                **chaining.early(),
            )

    rows = sizes.heads * sizes.padded_keys
    for level, level_back in zip(runs.levels, reversed(runs.levels), strict=True):
        for line_count in in_lanes.line_counts((level.parallel + level_back.parallel) * rows):
            launcher.run(
                _scan_rows,
                ((level.size + level_back.size) * rows // BLOCK_LINES.value,),
                grad_out,
                deltas,
                inputs.unit,
                inputs.rates,
                *grads,
                forks,
                grad_forks,
                *tables,
                level.first,
                level.size,
                level_back.first,
                sizes,
                line_count,
                num_warps=in_lanes.warps_for(line_count),
                **chaining.early(),
            )
    return grads


def sums_from_the_end(terms: torch.Tensor, rates: torch.Tensor, runs: Runs) -> torch.Tensor:
    """Add to each row of fp32 [T H] the sums of the rows that go on from it. The least decays give +0 instead."""
    sums = torch.empty_like(terms)
    heads = terms.shape[1]
    for level in reversed(runs.levels):
        grid = (level.size, ceil_div(heads, _SUMMED_HEADS.value))
        arguments = (terms, rates, sums, runs.extents, runs.children, level.first, heads)
        launcher.run(_sum_from_the_end, grid, *arguments, num_warps=1, **chaining.early())
    return sums
