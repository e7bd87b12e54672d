# mypy: disable-error-code="no-untyped-def"
"""Causal attention over a paged KV cache, for ragged batches.

The online softmax takes blocks of 64 keys and starts afresh at each segment of 512. Its weights are rounded to the
dtype, and their sum is a dot with ones. Segments are folded left to right in fp32: by the same program in prefill,
and by a second kernel in decode, where they run in parallel. A tile's rows are the (token, head) pairs of one KV head.
"""

import torch
import triton
import triton.language as tl

from samesum.core.numerics.constants import KEY_BLOCK, KEY_SEGMENT
from samesum.core.numerics.formats import ceil_div, next_power_of_two
from samesum.torch_backend.kernels import launcher
from samesum.torch_backend.kernels.functions import exp2

_BLOCK = tl.constexpr(KEY_BLOCK)
_SEGMENT = tl.constexpr(KEY_SEGMENT)


@triton.jit
def _segment(q, cache, pages, kv, kv_heads, positions, start, stop, scale, SIZE: tl.constexpr):
    """The largest score [rows, 1], the weights' sum [rows, 1] and the weighted values over the keys [start, stop)."""
    CUBIC: tl.constexpr = q.dtype != tl.float32
    columns = tl.arange(0, q.shape[1])[None, :]
    ones = tl.full((_BLOCK, 16), 1.0, q.dtype)
    top = tl.full((q.shape[0], 1), -float("inf"), tl.float32)
    sums, acc = tl.zeros((q.shape[0], 16), tl.float32), tl.zeros(q.shape, tl.float32)
    for block in range(start, stop, _BLOCK):
        page = tl.load(pages + block // _BLOCK).to(tl.int64)
        keys = block + tl.arange(0, _BLOCK)
        place = cache + (page * 2 * kv_heads + kv) * _BLOCK * SIZE + tl.arange(0, _BLOCK)[:, None] * SIZE + columns
        inside = (keys < stop)[:, None] & (columns < SIZE)  # 0 x NaN would leak a stale entry
        scores = tl.dot(q, tl.load(place, inside, other=0).T, input_precision="ieee") * scale
        scores = tl.where(keys[None, :] <= positions, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, axis=1, keep_dims=True))
        weights, carry = exp2(scores - new_top, CUBIC).to(q.dtype), exp2(top - new_top, CUBIC)
        values = tl.load(place + kv_heads * _BLOCK * SIZE, inside, other=0)
        acc = tl.dot(weights, values, acc * carry, input_precision="ieee")
        sums = tl.dot(weights, ones, sums * carry, input_precision="ieee")
        top = new_top
    if not CUBIC:
        acc += 0.0  # a chain of FMAs can underflow to -0.0
    return top, tl.max(sums, axis=1, keep_dims=True), acc


@triton.jit
def _fold(top, total, acc, right_top, right_total, right_acc, CUBIC: tl.constexpr):
    new_top = tl.maximum(top, right_top)
    left, right = exp2(top - new_top, CUBIC), exp2(right_top - new_top, CUBIC)
    return new_top, total * left + right_total * right, acc * left + right_acc * right


@triton.jit(do_not_specialize=["page_stride", "heads", "kv_heads", "skipped", "tiles"])
def _attention(
    queries, cache, extents, pages, page_stride, out, parts, heads, kv_heads, skipped, tiles, scale,
    GROUP: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """A sequence has `tiles` programs: its tiles of rows, or with `parts`, the segments of its one token."""
    sequence, kv = tl.program_id(0) // tiles, tl.program_id(1)
    tile = tiles - 1 - tl.program_id(0) % tiles  # the longest first
    first, count, length = (
        tl.load(extents + 3 * sequence),
        tl.load(extents + 3 * sequence + 1),
        tl.load(extents + 3 * sequence + 2),
    )
    first_row = tile * ROWS if parts is None else 0
    rows, columns = first_row + tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    head = kv * GROUP + rows % GROUP - skipped
    ours = (rows // GROUP < count) & (head >= 0) & (head < heads)
    place = (first + rows // GROUP).to(tl.int64) * heads + head
    positions = length - count + rows // GROUP
    end = tl.minimum(length - count + (first_row + ROWS - 1) // GROUP + 1, length)
    pages += sequence * page_stride
    q = tl.load(queries + place * SIZE + columns, ours & (columns < SIZE), other=0)

    if parts is not None:
        start = tile * _SEGMENT
        if start < end:
            top, total, acc = _segment(
                q, cache, pages, kv, kv_heads, positions, start, tl.minimum(start + _SEGMENT, end), scale, SIZE
            )
            part = parts + (place * tiles + tile) * (PADDED + 16)
            tl.store(part + columns, acc, ours)
            tl.store(part + PADDED, top, ours)
            tl.store(part + PADDED + 1, total, ours)
    elif first_row < count * GROUP:
        top = tl.full((ROWS, 1), -float("inf"), tl.float32)
        total, acc = tl.zeros((ROWS, 1), tl.float32), tl.zeros((ROWS, PADDED), tl.float32)
        for start in range(0, end, _SEGMENT):
            right = _segment(
                q, cache, pages, kv, kv_heads, positions, start, tl.minimum(start + _SEGMENT, end), scale, SIZE
            )
            folded = _fold(top, total, acc, right[0], right[1], right[2], q.dtype != tl.float32)
            reached = positions >= start
            top, total, acc = (
                tl.where(reached, folded[0], top),
                tl.where(reached, folded[1], total),
                tl.where(reached, folded[2], acc),
            )
        tl.store(out + place * SIZE + columns, tl.div_rn(acc, total), ours & (columns < SIZE))


@triton.jit(do_not_specialize=["heads", "segments"])
def _fold_segments(parts, extents, out, heads, segments, SIZE: tl.constexpr, PADDED: tl.constexpr):
    extent, columns = extents + 3 * tl.program_id(0), tl.arange(0, PADDED)
    place = tl.load(extent).to(tl.int64) * heads + tl.program_id(1)
    top = tl.full((1,), -float("inf"), tl.float32)
    total, acc = tl.zeros((1,), tl.float32), tl.zeros((PADDED,), tl.float32)
    for segment in range(tl.cdiv(tl.load(extent + 2), _SEGMENT)):
        part = parts + (place * segments + segment) * (PADDED + 16)
        right_top, right_total, right_acc = tl.load(part + PADDED), tl.load(part + PADDED + 1), tl.load(part + columns)
        top, total, acc = _fold(top, total, acc, right_top, right_total, right_acc, out.dtype.element_ty != tl.float32)
    tl.store(out + place * SIZE + columns, tl.div_rn(acc, total), columns < SIZE)


def attention(
    q: torch.Tensor,
    cache: torch.Tensor,
    extents: torch.Tensor,
    host_extents: torch.Tensor,
    pages: torch.Tensor,
    group: int,
    skipped: int,
    scale: float,
) -> torch.Tensor:
    tokens, heads, size = q.shape
    out = q.new_empty((tokens, heads * size))
    if not out.numel():
        return out
    padded, kv_heads, longest = max(next_power_of_two(size), 16), cache.shape[2], int(host_extents.numpy()[:, 1].max())
    if longest == 1:
        rows, tiles = max(next_power_of_two(group), 16), ceil_div(pages.shape[1] * KEY_BLOCK, KEY_SEGMENT)
        parts = q.new_empty((tokens, heads, tiles, padded + 16), dtype=torch.float32)
    else:
        rows, parts = 16 if q.itemsize == 4 else 64, None
        tiles = ceil_div(longest * group, rows)
    launcher.run(
        _attention, (len(extents) * tiles, kv_heads),
        q.contiguous(), cache, extents, pages, pages.stride(0), out, parts, heads, kv_heads, skipped, tiles,
        scale, group, size, padded, rows, num_warps=4, num_stages=1 if q.itemsize == 4 else 3,
    )  # fmt: skip
    if parts is not None:
        launcher.run(
            _fold_segments, (len(extents), heads), parts, extents, out, heads, tiles, size, padded, num_warps=1
        )
    return out
