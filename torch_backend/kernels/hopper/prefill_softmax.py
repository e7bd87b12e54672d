# mypy: disable-error-code="no-untyped-def"
"""The online softmax of prefill attention, for a consumer's 64 rows. The bits are those of `kernels.attention`.

It takes blocks of 64 keys, and starts afresh at each segment of 512. The weights are rounded to the dtype, and their
sum is a dot with ones. The segments are folded from left to right in fp32.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from samesum.torch_backend.kernels.hopper import pages, ring
from samesum.torch_backend.kernels.hopper.ring import ROWS, product_layout
from samesum.torch_backend.kernels.online_softmax import (
    BLOCK,
    SEGMENT,
    Softmax,
    finish,
    fold_reached,
    least_top,
    visible,
    weigh,
    with_sinks,
)


@gluon.jit
def _mask_and_weigh(top, dots, first_key, positions, first_position, job, DTYPE: gl.constexpr, POWER: gl.constexpr):
    """Hide the keys that a row cannot see. Return the largest score, the weights, and the factor for earlier blocks."""
    needs_mask = first_key + BLOCK - 1 > first_position
    if job.window is not None:
        needs_mask |= first_key < first_position + ROWS - job.window
    if needs_mask:
        keys = gl.arange(0, BLOCK, gl.SliceLayout(0, dots.type.layout))[None, :]
        dots = gl.where(visible(keys, positions - first_key, job.window), dots, -float("inf"))
    return weigh(top, dots, job.scale, DTYPE, POWER)


@gluon.jit
def _start_adding(weights, values, ones, acc, sums):
    """Start two wgmmas, which add a block's weighted values to `acc` and its weights to `sums`.

    Returns both results and both left factors. The wait must name all four, or their registers could be reused.
    """
    weights_for_acc = gl.convert_layout(weights, gl.DotOperandLayout(0, acc.type.layout, 2), assert_trivial=True)
    weights_for_sums = gl.convert_layout(weights, gl.DotOperandLayout(0, sums.type.layout, 2), assert_trivial=True)
    pending_acc = warpgroup_mma(weights_for_acc, values, acc, is_async=True)
    pending_sums = warpgroup_mma(weights_for_sums, ones.permute((1, 0)), sums, is_async=True)
    return pending_acc, pending_sums, weights_for_acc, weights_for_sums


@gluon.jit
def _segment_state(top, sums, acc):
    """Return a finished segment's state, in the layout of `acc`. All columns of `sums` are equal."""
    LAYOUT: gl.constexpr = acc.type.layout
    largest = gl.convert_layout(top, LAYOUT)
    total = gl.convert_layout(gl.max(sums, axis=1, keep_dims=True), LAYOUT)
    return Softmax(largest, total, acc)


@gluon.jit
def _store_stats(job, item, first_row, state, GROUP: gl.constexpr):
    """Store each row's largest score and sum of weights, for the backward pass."""
    # As a column, each thread would hold dozens of copies of these numbers.
    rows = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, state.acc.type.layout))
    head = item.kv_head * GROUP - job.skipped + rows % GROUP
    pairs = job.stats + 2 * ((item.first_token + rows // GROUP).to(gl.int64) * job.heads + head)
    is_stored = (rows // GROUP < item.tokens) & (head >= 0) & (head < job.heads) & (item.part == 0)
    gl.store(pairs, gl.max(state.top, axis=1), is_stored)
    gl.store(pairs + 1, gl.max(state.total, axis=1), is_stored)


@gluon.jit
def attend(q, ones, stages, first_step, item, job, CONSUMER: gl.constexpr, GROUP: gl.constexpr, POWER: gl.constexpr):
    """Return the fp32 result for the queries in `q`, whose keys and values are in the ring from `first_step` on.

    A block's weights are computed while the tensor cores add the block before it.
    """
    barriers, key_buffers, value_buffers = stages
    DTYPE: gl.constexpr = value_buffers.dtype
    DOTS_LAYOUT: gl.constexpr = product_layout(BLOCK, DTYPE)
    ACC_LAYOUT: gl.constexpr = product_layout(value_buffers.shape[2], DTYPE)
    SUMS_LAYOUT: gl.constexpr = product_layout(ones.shape[0], DTYPE)
    earlier_tokens = item.length - item.tokens
    first_row = item.row + CONSUMER * ROWS
    positions = earlier_tokens + (first_row + gl.arange(0, ROWS, gl.SliceLayout(1, DOTS_LAYOUT))[:, None]) // GROUP
    first_position = earlier_tokens + first_row // GROUP
    acc = gl.full([ROWS, value_buffers.shape[2]], 0.0, gl.float32, ACC_LAYOUT)
    sums = gl.full([ROWS, ones.shape[0]], 0.0, gl.float32, SUMS_LAYOUT)
    folded = Softmax(  # the segments before the current one
        gl.full([ROWS, 1], -float("inf"), gl.float32, ACC_LAYOUT), gl.full([ROWS, 1], 0.0, gl.float32, ACC_LAYOUT), acc
    )

    # Weigh the first block.
    slot = ring.take(barriers, first_step)
    dots = gl.full([ROWS, BLOCK], 0.0, gl.float32, DOTS_LAYOUT)
    dots = warpgroup_mma(q, key_buffers.index(slot).permute((1, 0)), dots, use_acc=False)
    top = gl.full([ROWS, 1], least_top(job.window), gl.float32, DOTS_LAYOUT)
    top, weights, rescale = _mask_and_weigh(top, dots, item.key_start, positions, first_position, job, DTYPE, POWER)

    step_of_key_0 = first_step - item.key_start // BLOCK
    for key in range(item.key_start + BLOCK, item.key_stop, BLOCK):
        # Start this block's scores, and then the sums of the block before it.
        previous_slot = slot
        slot = ring.take(barriers, step_of_key_0 + key // BLOCK)
        pending_dots = warpgroup_mma(q, key_buffers.index(slot).permute((1, 0)), dots, use_acc=False, is_async=True)
        adding = _start_adding(weights, value_buffers.index(previous_slot), ones, acc, sums)

        # Weigh this block while those sums run.
        dots = warpgroup_mma_wait(2, deps=(pending_dots,))
        starts_segment = key % SEGMENT == 0
        previous_top = top
        top = gl.where(starts_segment, least_top(job.window), top)
        top, weights, rescale = _mask_and_weigh(top, dots, key, positions, first_position, job, DTYPE, POWER)
        # This returns at once, but ptxas cannot lift the next wait above it.
        ring.take(barriers, step_of_key_0 + key // BLOCK)
        acc, sums, _for_acc, _for_sums, weights, rescale = warpgroup_mma_wait(0, deps=adding + (weights, rescale))
        ring.release(barriers, previous_slot)

        # Fold the segment that has ended, or rescale the sums to the new largest score.
        if starts_segment:
            reached = gl.convert_layout(positions, ACC_LAYOUT) >= key - SEGMENT
            folded = fold_reached(folded, _segment_state(previous_top, sums, acc), reached, POWER)
            acc = gl.zeros_like(acc)
            sums = gl.zeros_like(sums)
        else:
            acc *= gl.convert_layout(rescale, ACC_LAYOUT)
            sums *= gl.convert_layout(rescale, SUMS_LAYOUT)

    # Add the last block, and fold the last segment.
    last_key = item.key_stop - 1
    pages.clear_stale(value_buffers.index(slot), item.length - last_key // BLOCK * BLOCK)
    adding = _start_adding(weights, value_buffers.index(slot), ones, acc, sums)
    acc, sums, _last_for_acc, _last_for_sums = warpgroup_mma_wait(0, deps=adding)
    ring.release(barriers, slot)
    state = _segment_state(top, sums, acc)
    if last_key >= SEGMENT:  # Folding a first segment changes no bit.
        reached_last = gl.convert_layout(positions, ACC_LAYOUT) >= last_key // SEGMENT * SEGMENT
        state = fold_reached(folded, state, reached_last, POWER)

    if job.sinks is not None:
        first_head = item.kv_head * GROUP - job.skipped
        head = first_head + (first_row + gl.arange(0, ROWS, gl.SliceLayout(1, ACC_LAYOUT))[:, None]) % GROUP
        sinks = gl.load(job.sinks + head, (head >= 0) & (head < job.heads), other=0.0)
        state = with_sinks(state, sinks, POWER)
    if job.stats is not None:
        _store_stats(job, item, first_row, state, GROUP)
    return finish(state, POWER)
