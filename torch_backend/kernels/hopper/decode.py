# mypy: disable-error-code="no-untyped-def"
"""Decode attention in 16 bits, with a block for each segment of each sequence and KV head.

Both products are transposed, so that the keys and not a few heads fill the tensor cores' 64 rows. Their arithmetic
does not tell the two factors apart.
"""

from typing import Any, NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from samesum.core.numerics.formats import next_power_of_two
from samesum.torch_backend.kernels import chaining, launcher
from samesum.torch_backend.kernels.hopper import pages, ring
from samesum.torch_backend.kernels.hopper.pages import Keys
from samesum.torch_backend.kernels.hopper.ring import PRODUCER_REGISTERS, Stages, product_layout
from samesum.torch_backend.kernels.online_softmax import BLOCK, SEGMENT, first_block, weigh
from samesum.torch_backend.kernels.tiles import count_sms

MOST_HEADS = 16  # for one KV head
STAGES = 3  # Two blocks then fit on an SM. A block that has one to itself takes another stage.
_REGISTERS = 120


class Job(NamedTuple):
    """Holds what the consumer needs to know of its segment."""

    queries: Any
    states: Any  # points to this segment's state for the first token and head
    stages: Any
    q_buffer: Any
    weights_buffer: Any
    key_count: Any
    token: Any
    first_head: Any  # of the KV head's group. It is negative if the group begins on another rank.
    heads: Any
    segments: Any
    scale: Any
    first_visible: Any  # the first of the keys that the window reaches, or None without a window


@gluon.jit
def _take_page(stages, first_key, key_count):
    """Wait for the page that starts at `first_key`, clear its values past the last key, and return its slot."""
    slot = ring.take(stages.ring, first_key // BLOCK)
    pages.clear_stale(stages.right.index(slot), key_count - first_key)
    return slot


@gluon.jit
def _load_queries(job, GROUP: gl.constexpr):
    """Copy the group's queries to their buffer, with zeros for the heads that this rank does not have."""
    HEADS: gl.constexpr = job.q_buffer.shape[0]
    HEAD_SIZE: gl.constexpr = job.q_buffer.shape[1]
    VECTORS: gl.constexpr = ring.vectors(HEAD_SIZE)
    rows = gl.arange(0, HEADS, gl.SliceLayout(1, VECTORS))[:, None]
    row_starts = (job.token * job.heads + job.first_head + rows) * HEAD_SIZE
    offsets = row_starts + gl.arange(0, HEAD_SIZE, gl.SliceLayout(0, VECTORS))[None, :]
    exists = (rows < GROUP) & (job.first_head + rows >= 0) & (job.first_head + rows < job.heads)
    ring.publish(job.q_buffer, gl.load(job.queries + offsets, exists, other=0.0))


@gluon.jit
def _consume(job, GROUP: gl.constexpr, POWER: gl.constexpr):
    """Run the online softmax over the segment, and store its state. In every tensor, a column is a head."""
    barriers, key_buffers, value_buffers = job.stages
    q = job.q_buffer
    HEADS: gl.constexpr = q.shape[0]
    HEAD_SIZE: gl.constexpr = q.shape[1]
    LAYOUT: gl.constexpr = product_layout(HEADS, q.dtype)
    _load_queries(job, GROUP)

    ones = gl.full([BLOCK, BLOCK], 1.0, q.dtype, gl.DotOperandLayout(0, LAYOUT, 2))
    rows = gl.arange(0, BLOCK, gl.SliceLayout(1, LAYOUT))[:, None]
    top = gl.full([1, HEADS], -float("inf"), gl.float32, LAYOUT)
    acc = gl.full([HEAD_SIZE, HEADS], 0.0, gl.float32, LAYOUT)
    sums = gl.full([BLOCK, HEADS], 0.0, gl.float32, LAYOUT)  # All its rows stay equal.
    next_slot = _take_page(job.stages, 0, job.key_count)
    dots = warpgroup_mma(key_buffers.index(next_slot), q.permute((1, 0)), sums, use_acc=False)
    for first_key in range(0, job.key_count, BLOCK):
        masked = gl.where(first_key + rows < job.key_count, dots, -float("inf"))
        slot = next_slot
        if job.first_visible is not None:
            masked = gl.where(first_key + rows >= job.first_visible, masked, -float("inf"))

        # Weigh this block while the next block's scores are computed. The last block repeats its own.
        if first_key + BLOCK < job.key_count:
            next_slot = _take_page(job.stages, first_key + BLOCK, job.key_count)
        pending = warpgroup_mma(key_buffers.index(next_slot), q.permute((1, 0)), dots, use_acc=False, is_async=True)
        top, weights, rescale = weigh(top, masked, job.scale, q.dtype, POWER, 0)
        ring.publish(job.weights_buffer, weights.permute(1, 0))
        dots = warpgroup_mma_wait(0, deps=(pending,))

        # Add this block's weighted values, and its weights.
        acc *= rescale
        sums *= rescale
        values = value_buffers.index(slot).permute((1, 0))
        acc = warpgroup_mma(values, job.weights_buffer.permute((1, 0)), acc, is_async=True)
        sums = warpgroup_mma(ones, job.weights_buffer.permute((1, 0)), sums, is_async=True)
        acc, sums = warpgroup_mma_wait(0, deps=(acc, sums))
        ring.release(barriers, slot)

    # Store each head's weighted values, and after them its largest score and its sum of weights.
    columns = gl.arange(0, HEADS, gl.SliceLayout(0, LAYOUT))[None, :]
    head = job.first_head + columns
    state = job.states + (job.token * job.heads + head) * job.segments * (HEAD_SIZE + 16)
    exists = (columns < GROUP) & (head >= 0) & (head < job.heads)
    gl.store(state + gl.arange(0, HEAD_SIZE, gl.SliceLayout(1, LAYOUT))[:, None], acc, exists)
    gl.store(state + HEAD_SIZE + rows, gl.where(rows == 0, top, sums), exists & (rows < 2))


@gluon.jit(do_not_specialize=["page_stride", "heads", "kv_heads", "skipped", "segments", "window"])
def _specialised_decode(
    queries,
    cache_desc,
    extents,
    page_table,
    page_stride,
    states,
    heads,
    kv_heads,
    skipped,
    segments,
    scale,
    window,
    GROUP: gl.constexpr,
    PADDED_GROUP: gl.constexpr,
    STAGES: gl.constexpr,
    POWER: gl.constexpr,
):
    """Store one segment's softmax state in fp32, with the bits of `kernels.attention`.

    It takes blocks of 64 keys from left to right. Their weights are rounded to the dtype, and their sum is a dot with
    ones.
    """
    HEAD_SIZE: gl.constexpr = cache_desc.block_shape[1]
    stages = Stages(ring.barriers(STAGES, 1), ring.buffers(cache_desc, STAGES), ring.buffers(cache_desc, STAGES))
    q_buffer = gl.allocate_shared_memory(cache_desc.dtype, [PADDED_GROUP, HEAD_SIZE], cache_desc.layout)
    weights_buffer = gl.allocate_shared_memory(cache_desc.dtype, [PADDED_GROUP, BLOCK], cache_desc.layout)
    chaining.follow_and_lead()

    # Find this block's segment, and its keys.
    kv_head = gl.program_id(0) % kv_heads
    index = gl.program_id(0) // kv_heads
    sequence = index // segments
    segment = index % segments
    token = gl.load(extents + 3 * sequence).to(gl.int64)
    length = gl.load(extents + 3 * sequence + 2)
    key_count = gl.minimum(length - segment * SEGMENT, SEGMENT)
    first_visible = None
    page_index = segment * (SEGMENT // BLOCK)
    if window is not None:  # The segments count from the first that it reaches.
        window_start = first_block(length - 1, window)
        segment_start = (window_start // SEGMENT + segment) * SEGMENT
        first_key = gl.maximum(segment_start, window_start)
        key_count = gl.minimum(length, segment_start + SEGMENT) - first_key
        first_visible = length - window - first_key
        page_index = gl.minimum(first_key // BLOCK, page_stride - 1)
    states += segment * (HEAD_SIZE + 16)
    page_table = page_table + sequence * page_stride + page_index
    first_page = gl.load(page_table, volatile=True)  # A plain load would sink into the branch.

    if key_count > 0:
        job = Job(
            queries=queries,
            states=states,
            stages=stages,
            q_buffer=q_buffer,
            weights_buffer=weights_buffer,
            key_count=key_count,
            token=token,
            first_head=kv_head * GROUP - skipped,
            heads=heads,
            segments=segments,
            scale=scale,
            first_visible=first_visible,
        )
        keys = Keys(page_table, first_page, kv_head, kv_heads, count=key_count, first_value_column=0)
        producer_arguments = (cache_desc, cache_desc, stages, keys, 0)
        gl.warp_specialize(
            [(_consume, (job, GROUP, POWER)), (pages.produce, producer_arguments)],
            worker_num_warps=[1],
            worker_num_regs=[PRODUCER_REGISTERS],
        )


def segments(
    q: torch.Tensor,
    cache: torch.Tensor,
    extents: torch.Tensor,
    page_table: torch.Tensor,
    states: torch.Tensor,
    group: int,
    skipped: int,
    scale: float,
    power: str,
    window: int | None,
) -> None:
    """Fill `states` with each segment's weighted values, largest score and sum of weights.

    `states` is fp32 [S heads segments d+16], for the first S sequences, which have one token each. The other arguments
    are those of `prefill.attention`.
    """
    sequences, heads, segment_count, _ = states.shape
    _, _, kv_heads, _, head_size = cache.shape
    blocks = sequences * segment_count * kv_heads
    padded_group = max(next_power_of_two(group), 8)
    stages = STAGES + 1 if blocks <= count_sms() and head_size < 256 else STAGES
    launcher.run(
        _specialised_decode,
        (blocks,),
        q,
        pages.descriptor(cache),
        extents,
        page_table,
        page_table.stride(0),
        states,
        heads,
        kv_heads,
        skipped,
        segment_count,
        scale,
        window,
        group,
        padded_group,
        stages,
        power,
        **ring.options(1, _REGISTERS),
        **chaining.early(),
    )
