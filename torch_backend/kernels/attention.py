# mypy: disable-error-code="no-untyped-def, assignment"
"""Causal attention over a paged KV cache, for ragged batches.

The online softmax takes blocks of 64 keys and starts afresh at each segment of 512. Its weights are rounded to the
dtype, and their sum is a dot with ones. Segments are folded left to right in fp32: by the same program in prefill,
and by `kernels.segments` in decode, where they run in parallel.
A tile's rows are the (token, head) pairs of one KV head.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from samesum.core.numerics.constants import KEY_BLOCK, KEY_SEGMENT
from samesum.core.numerics.formats import ceil_div, dtype_name, next_power_of_two
from samesum.core.numerics.versions import softmax_power
from samesum.core.scheduling.decode_plans import TILE_ROWS
from samesum.torch_backend.kernels import chaining, device, launcher, quantize
from samesum.torch_backend.kernels.functions import pick
from samesum.torch_backend.kernels.hopper import decode, prefill
from samesum.torch_backend.kernels.hopper.pages import takes
from samesum.torch_backend.kernels.online_softmax import (
    BLOCK,
    SEGMENT,
    Softmax,
    finish,
    first_block,
    fold_reached,
    least_top,
    visible,
    weigh,
    with_sinks,
)
from samesum.torch_backend.kernels.planned import portable, specialised
from samesum.torch_backend.kernels.planned.tiles import Job
from samesum.torch_backend.kernels.segments import count_decoded, count_segments, fold_segments, heads_in_a_leaf
from samesum.torch_backend.packing import packed_like


@triton.jit
def _segment(
    q,
    cache,
    pages,
    kv_head,
    kv_heads,
    positions,
    start,
    stop,
    scale,
    window,
    HEAD_SIZE: tl.constexpr,
    POWER: tl.constexpr,
):
    """Return the `Softmax` state of queries [rows padded_size] over the keys [start, stop), which lie in one segment.

    Blocks go in ascending order. Each rescales the fp32 sums, and continues their chains with its rounded weights.
    """
    columns = tl.arange(0, q.shape[1])[None, :]
    ones = tl.full((BLOCK, 16), 1.0, q.dtype)
    top = tl.full((q.shape[0], 1), least_top(window), tl.float32)
    totals = tl.zeros((q.shape[0], 16), tl.float32)  # 16 equal columns, because a dot needs that many
    acc = tl.zeros(q.shape, tl.float32)
    page_ids = ()  # loaded in the loop, they would halve the depth of its pipeline
    for i in tl.static_range(SEGMENT // BLOCK):
        page_ids = page_ids + (tl.load(pages + start // BLOCK + i, start + i * BLOCK < stop),)

    for block_start in range(start, stop, BLOCK):
        page = pick(page_ids, (block_start - start) // BLOCK).to(tl.int64)
        key_positions = block_start + tl.arange(0, BLOCK)
        page_keys = cache + (page * 2 * kv_heads + kv_head) * BLOCK * HEAD_SIZE
        key_pointers = page_keys + tl.arange(0, BLOCK)[:, None] * HEAD_SIZE + columns
        mask = (key_positions < stop)[:, None] & (columns < HEAD_SIZE)  # 0 x NaN would leak a stale entry
        keys = tl.load(key_pointers, mask, other=0)
        dots = tl.dot(q, keys.T, input_precision="ieee")
        dots = tl.where(visible(key_positions[None, :], positions, window), dots, -float("inf"))
        top, weights, rescale = weigh(top, dots, scale, q.dtype, POWER)
        values = tl.load(key_pointers + kv_heads * BLOCK * HEAD_SIZE, mask, other=0)
        acc = tl.dot(weights, values, acc * rescale, input_precision="ieee")
        totals = tl.dot(weights, ones, totals * rescale, input_precision="ieee")
    if q.dtype == tl.float32:
        acc += 0.0  # a chain of FMAs can underflow to -0.0
    return Softmax(top, tl.max(totals, axis=1, keep_dims=True), acc)


@triton.jit(do_not_specialize=["page_stride", "heads", "kv_heads", "skipped", "first_sequence", "tiles", "window"])
def _attention(
    queries,
    cache,
    extents,
    pages,
    page_stride,
    out,
    parts,
    heads,
    kv_heads,
    skipped,
    first_sequence,
    tiles,
    scale,
    window,
    sinks,
    sums,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    POWER: tl.constexpr,
):
    """Attend with one KV head of one sequence, which has `tiles` programs.

    In prefill a program takes a tile of rows. It folds their segments left to right and then the sinks, and rounds the
    result once. In decode, which has `parts`, it takes one segment of the only token, and stores that segment's state.
    """
    chaining.follow_and_lead()
    sequence = first_sequence + tl.program_id(0) // tiles
    kv_head = tl.program_id(1)
    tile = tiles - 1 - tl.program_id(0) % tiles  # the longest first
    first_token = tl.load(extents + 3 * sequence)
    tokens = tl.load(extents + 3 * sequence + 1)
    length = tl.load(extents + 3 * sequence + 2)

    # Find each row's token and head, and the keys that any row sees.
    first_row = tile * ROWS if parts is None else 0
    rows = first_row + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, PADDED_SIZE)[None, :]
    head = kv_head * GROUP + rows % GROUP - skipped
    row_mask = (rows // GROUP < tokens) & (head >= 0) & (head < heads)
    query_index = (first_token + rows // GROUP).to(tl.int64) * heads + head
    first_position = length - tokens
    positions = first_position + rows // GROUP
    keys_end = tl.minimum(first_position + (first_row + ROWS - 1) // GROUP + 1, length)
    keys_begin = first_block(first_position + first_row // GROUP, window)
    pages += sequence * page_stride
    q = tl.load(queries + query_index * HEAD_SIZE + columns, row_mask & (columns < HEAD_SIZE), other=0)

    if parts is not None:
        # Decode leaves the fold to `fold_segments`.
        segment_start = (keys_begin // SEGMENT + tile) * SEGMENT
        if segment_start < keys_end:
            start = tl.maximum(segment_start, keys_begin)
            stop = tl.minimum(segment_start + SEGMENT, keys_end)
            segment = _segment(
                q, cache, pages, kv_head, kv_heads, positions, start, stop, scale, window, HEAD_SIZE, POWER
            )
            part = parts + (query_index * tiles + tile) * (PADDED_SIZE + 16)
            tl.store(part + columns, segment.acc, row_mask)
            tl.store(part + PADDED_SIZE, segment.top, row_mask)
            tl.store(part + PADDED_SIZE + 1, segment.total, row_mask)
    elif first_row < tokens * GROUP:
        # Prefill folds each segment as soon as it has it.
        top = tl.full((ROWS, 1), -float("inf"), tl.float32)
        total = tl.zeros((ROWS, 1), tl.float32)
        acc = tl.zeros((ROWS, PADDED_SIZE), tl.float32)
        for segment_start in range(keys_begin // SEGMENT * SEGMENT, keys_end, SEGMENT):
            start = tl.maximum(segment_start, keys_begin)
            stop = tl.minimum(segment_start + SEGMENT, keys_end)
            segment = _segment(
                q, cache, pages, kv_head, kv_heads, positions, start, stop, scale, window, HEAD_SIZE, POWER
            )
            top, total, acc = fold_reached(Softmax(top, total, acc), segment, positions >= segment_start, POWER)
        if sinks is not None:
            top, total, acc = with_sinks(Softmax(top, total, acc), tl.load(sinks + head, row_mask), POWER)
        out_pointers = out + query_index * HEAD_SIZE + columns
        tl.store(out_pointers, finish(Softmax(top, total, acc), POWER), row_mask & (columns < HEAD_SIZE))
        if sums is not None:
            tl.store(sums + 2 * query_index, top, row_mask)
            tl.store(sums + 2 * query_index + 1, total, row_mask)


def _stages(rows: int, padded_size: int, itemsize: int) -> int:
    """Return the stages of the loop over blocks of keys and values, which share a block's memory with the queries."""
    if itemsize == 4:
        return 1
    row_bytes = padded_size * itemsize
    most_stages = device.card().most_stages(2 * KEY_BLOCK * row_bytes, other_bytes=rows * row_bytes)
    return min(max(most_stages, 1), 3)


def attention(
    q: torch.Tensor,
    cache: torch.Tensor,
    extents: torch.Tensor,
    host_extents: torch.Tensor,
    pages: torch.Tensor,
    group: int,
    skipped: int,
    scale: float,
    version: int,
    window: int | None = None,
    sinks: torch.Tensor | None = None,
    plan: torch.Tensor | None = None,
    scheme: str | None = None,
    borders: Sequence[int] = (),
    static_scale: torch.Tensor | None = None,
    sums: torch.Tensor | None = None,
) -> torch.Tensor:
    """Attend with the queries q [T heads d] to the cache [pages 2 kv 64 d], giving [T (heads d)].

    The leading sequences of one token take the decode kernels, and all after them the prefill kernel.

    Args:
        extents: int32 [S 3], with each sequence's first row in q, its tokens there, and its length with them.
        host_extents: The same on the CPU.
        pages: int32 [S n], with each sequence's pages.
        group: The query heads that share a KV head.
        skipped: How many of the first KV head's query heads other ranks hold.
        scale: The factor that turns q.k into an exponent of 2.
        version: The bits version.
        window: How many of the latest keys a query sees, or None for all.
        sinks: [heads], a logit for each head that joins the softmax and has no value.
        plan: If set, decode follows it with the kernels in `planned`, which read a shared page once.
        scheme: If set, the result is quantised as `quantize` does with `borders` and `static_scale`.
        sums: fp32 [T heads 2], to be filled with each query's largest score and the sum of its weights. Only the
            prefill kernel can do that, so it then takes all sequences.
    """
    device.require_scheme(scheme)
    tokens, heads, head_size = q.shape
    kv_heads = cache.shape[2]
    token_counts = host_extents.numpy()[:, 1]
    q = q.contiguous()
    out = q.new_empty((tokens, heads * head_size))
    padded_size = max(next_power_of_two(head_size), 16)
    decoded = count_decoded(host_extents) if sums is None else 0
    power = softmax_power(dtype_name(q.dtype), version)

    # Only decode's fold can quantise. For any other batch a kernel of its own does.
    quantized_heads = heads_in_a_leaf(borders, head_size) if scheme and decoded == len(token_counts) else 0
    if scheme and not quantized_heads:
        unquantized = attention(
            q, cache, extents, host_extents, pages, group, skipped, scale, version, window, sinks, plan
        )
        return quantize.quantize(unquantized, scheme, borders, static_scale)
    if scheme:
        out = packed_like(out, scheme, len(borders) - 1)
    if not out.numel():
        return out

    def launch_portable(sequences: range, rows: int, tiles: int, parts: torch.Tensor | None) -> None:
        """Launch the Triton kernel, for the cards and shapes that those in `hopper` do not take."""
        launcher.run(
            _attention,
            (len(sequences) * tiles, kv_heads),
            q,
            cache,
            extents,
            pages,
            pages.stride(0),
            out,
            parts,
            heads,
            kv_heads,
            skipped,
            sequences.start,
            tiles,
            scale,
            window,
            sinks,
            sums,
            group,
            head_size,
            padded_size,
            rows,
            power,
            num_warps=4,
            num_stages=_stages(rows, padded_size, q.itemsize),
            **chaining.early(),
        )

    if decoded:
        segments = count_segments(host_extents, pages, decoded)
        if window:  # the segments count from the first one that the window reaches
            segments = min(segments, ceil_div(window - 1, KEY_SEGMENT) + 1)
        parts = q.new_empty((decoded, heads, segments, padded_size + 16), dtype=torch.float32)
        if plan is not None:
            job = Job(q, extents, plan, parts, heads, kv_heads, skipped, segments, scale, window)
            if takes(cache):
                specialised.run(job, cache, group, power)
            else:
                portable.run(job, cache, group, power, stages=_stages(TILE_ROWS, padded_size, q.itemsize))
        elif takes(cache) and group <= decode.MOST_HEADS:
            decode.segments(q, cache, extents, pages, parts, group, skipped, scale, power, window)
        else:
            launch_portable(range(decoded), rows=max(next_power_of_two(group), 16), tiles=segments, parts=parts)
        heads_per_block = quantized_heads or 1
        fold_segments(parts, extents, q, out, head_size, power, window, sinks, scheme, static_scale, heads_per_block)

    prefilled = range(decoded, len(token_counts))
    if prefilled and takes(cache):
        prefill.attention(q, cache, extents, pages, out, prefilled, group, skipped, scale, power, window, sinks, sums)
    elif prefilled:
        rows = 16 if q.itemsize == 4 else 64
        launch_portable(prefilled, rows, tiles=ceil_div(int(token_counts.max()) * group, rows), parts=None)
    return out
