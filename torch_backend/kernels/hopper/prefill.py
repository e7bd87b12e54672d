# mypy: disable-error-code="no-untyped-def"
"""Prefill attention in 16 bits. A block for each SM goes through a flat list of all sequences' tiles.

Its two consumers share each page of keys and values; making them take turns gained nothing. A head of 256 takes each
tile twice, once for each half of its values.
"""

import torch
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from samesum.torch_backend.kernels import chaining, launcher
from samesum.torch_backend.kernels.hopper import pages, ring
from samesum.torch_backend.kernels.hopper.pages import Keys
from samesum.torch_backend.kernels.hopper.prefill_items import CONSUMERS, HeadShape, Job, item_for_round, row_offsets
from samesum.torch_backend.kernels.hopper.prefill_softmax import attend
from samesum.torch_backend.kernels.hopper.ring import PRODUCER_REGISTERS, ROWS, Stages
from samesum.torch_backend.kernels.online_softmax import BLOCK
from samesum.torch_backend.kernels.tiles import free_sms

STAGES = 4
VALUE_COLUMNS = 128  # the most that a consumer's registers hold
_TILE_ROWS = CONSUMERS.value * ROWS.value
_REGISTERS = gl.constexpr(232)

# Triton 3.6 has only the long name.
_async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


@gluon.jit
def _produce(job, key_desc, value_desc, stages, HEAD: gl.constexpr):
    """Load the keys and values that each of this block's items sees."""
    step = 0
    for round_index in range(gl.cdiv(job.items, gl.num_programs(0))):
        item = item_for_round(job, round_index, HEAD)
        page_table = job.page_table + item.sequence * job.page_stride + item.key_start // BLOCK
        first_value_column = item.part * stages.right.shape[2]
        keys = Keys(
            page_table=page_table,
            first_page=gl.load(page_table),
            kv_head=item.kv_head,
            kv_heads=job.kv_heads,
            count=item.key_stop - item.key_start,
            first_value_column=first_value_column,
        )
        pages.produce(key_desc, value_desc, stages, keys, step)
        step += gl.cdiv(item.key_stop - item.key_start, BLOCK)


@gluon.jit
def _start_loading_queries(job, item, buffer, CONSUMER: gl.constexpr, HEAD: gl.constexpr):
    offsets, exists = row_offsets(job, item, CONSUMER, buffer.shape[1], buffer.shape[1], HEAD)
    _async_load(buffer, job.queries + offsets, exists)
    async_copy.commit_group()


@gluon.jit
def _consume(job, stages, ones, q_buffers, CONSUMER: gl.constexpr, HEAD: gl.constexpr, POWER: gl.constexpr):
    """Compute and store this consumer's 64 rows of each of the block's items.

    A result leaves through the buffer of its queries. With two buffers, the next item's queries arrive meanwhile.
    """
    BUFFERS: gl.constexpr = q_buffers.shape[0]
    HEAD_SIZE: gl.constexpr = q_buffers.shape[2]
    COLUMNS: gl.constexpr = stages.right.shape[2]
    step = 0
    next_item = item_for_round(job, 0, HEAD)
    _start_loading_queries(job, next_item, q_buffers.index(0), CONSUMER, HEAD)
    for round_index in range(gl.cdiv(job.items, gl.num_programs(0))):
        q = q_buffers.index(round_index % BUFFERS)
        item = next_item
        next_item = item_for_round(job, round_index + 1, HEAD)
        # Every warp's part of the queries must have landed before the tensor cores read them.
        async_copy.wait_group(0)
        fence_async_shared()
        tl.debug_barrier()
        if BUFFERS == 2:
            _start_loading_queries(job, next_item, q_buffers.index((round_index + 1) % 2), CONSUMER, HEAD)

        if item.key_stop > 0:
            result = attend(q, ones, stages, step, item, job, CONSUMER, HEAD.group, POWER)
            buffer = q.slice(0, COLUMNS, dim=1) if COLUMNS < HEAD_SIZE else q
            buffer.store(result.to(q.dtype))
            offsets, exists = row_offsets(job, item, CONSUMER, HEAD_SIZE, COLUMNS, HEAD)
            gl.store(job.out + item.part * COLUMNS + offsets, buffer.load(ring.vectors(COLUMNS)), exists)
        step += gl.cdiv(item.key_stop - item.key_start, BLOCK)

        if BUFFERS == 1:
            tl.debug_barrier()  # A slower warp may still be reading the result that the next queries overwrite.
            _start_loading_queries(job, next_item, q, CONSUMER, HEAD)
    async_copy.wait_group(0)


@gluon.jit(
    do_not_specialize=[
        "page_stride",
        "heads",
        "kv_heads",
        "skipped",
        "first_sequence",
        "stop_sequence",
        "last_tile",
        "items",
        "window",
    ]
)
def _specialised_prefill(
    queries,
    key_desc,
    value_desc,
    extents,
    page_table,
    page_stride,
    out,
    heads,
    kv_heads,
    skipped,
    first_sequence,
    stop_sequence,
    last_tile,
    items,
    scale,
    window,
    sinks,
    stats,
    HEAD: gl.constexpr,
    POWER: gl.constexpr,
    STAGES: gl.constexpr,
):
    """Compute causal attention in the order that `prefill_softmax` gives, and round the result to the dtype."""
    barriers = ring.barriers(STAGES, CONSUMERS)
    stages = Stages(barriers, ring.buffers(key_desc, STAGES), ring.buffers(value_desc, STAGES))
    ones = gl.allocate_shared_memory(key_desc.dtype, [8, BLOCK], key_desc.layout)
    ring.publish(ones, gl.full([8, BLOCK], 1.0, key_desc.dtype, gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0])))
    chaining.follow_and_lead()
    job = Job(
        queries=queries,
        out=out,
        extents=extents,
        page_table=page_table,
        page_stride=page_stride,
        heads=heads,
        kv_heads=kv_heads,
        skipped=skipped,
        first_sequence=first_sequence,
        stop_sequence=stop_sequence,
        last_tile=last_tile,
        items=items,
        scale=scale,
        window=window,
        sinks=sinks,
        stats=stats,
    )
    Q_BUFFERS: gl.constexpr = 2 // HEAD.parts
    gl.warp_specialize(
        [
            (_consume, (job, stages, ones, ring.buffers(key_desc, Q_BUFFERS), 0, HEAD, POWER)),
            (_consume, (job, stages, ones, ring.buffers(key_desc, Q_BUFFERS), 1, HEAD, POWER)),
            (_produce, (job, key_desc, value_desc, stages, HEAD)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[_REGISTERS, PRODUCER_REGISTERS],
    )


def attention(
    q: torch.Tensor,
    cache: torch.Tensor,
    extents: torch.Tensor,
    page_table: torch.Tensor,
    out: torch.Tensor,
    sequences: range,
    group: int,
    skipped: int,
    scale: float,
    power: str,
    window: int | None,
    sinks: torch.Tensor | None,
    stats: torch.Tensor | None,
) -> None:
    """Write the attention of `sequences` to their rows of `out`.

    Args:
        q: [T heads d].
        cache: [pages 2 kv_heads 64 d].
        extents: int32 [S 3]: each sequence's first row in `q`, its tokens there, and its whole length.
        page_table: int32 [S pages], each sequence's pages.
        out: [T, heads * d].
        sequences: The last of the S sequences. Each before them must have one token.
        group: The query heads that share a KV head.
        skipped: The heads of the first group that come before this rank's.
        scale: The factor of the scores, for powers of 2.
        power: How the softmax computes 2^x.
        window: The most keys that a query sees, or None for all.
        sinks: [heads], or None.
        stats: fp32 [T heads 2], or None. It gets each row's largest score and sum of weights.
    """
    tokens, heads, head_size = q.shape
    kv_heads = cache.shape[2]
    first_token = sequences.start
    first_tile = first_token * group // _TILE_ROWS + sequences.start
    last_tile = tokens * group // _TILE_ROWS + sequences.stop - 1
    parts = max(head_size // VALUE_COLUMNS, 1)
    items = (last_tile + 1 - first_tile) * kv_heads * parts
    key_desc = pages.descriptor(cache)
    value_desc = key_desc if parts == 1 else pages.descriptor(cache, VALUE_COLUMNS)
    stages = STAGES if parts == 1 else 3
    launcher.run(
        _specialised_prefill,
        (min(items, free_sms()),),
        q,
        key_desc,
        value_desc,
        extents,
        page_table,
        page_table.stride(0),
        out,
        heads,
        kv_heads,
        skipped,
        sequences.start,
        sequences.stop,
        last_tile,
        items,
        scale,
        window,
        sinks,
        stats,
        HeadShape(group, parts),
        power,
        stages,
        **ring.options(CONSUMERS.value, _REGISTERS.value),
        **chaining.early(),
    )
