# mypy: disable-error-code="no-untyped-def, assignment"
"""Causal attention over a paged KV cache, for ragged batches.

The online softmax takes blocks of 64 keys and starts afresh at each segment of 512. Its weights are rounded to the
dtype, and their sum is a dot with ones. Segments are folded left to right in fp32: by the same program in prefill,
and by a second kernel in decode, where they run in parallel. A tile's rows are the (token, head) pairs of one KV head.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
import triton
import triton.language as tl

from samesum.core.numerics import fp8
from samesum.core.numerics.constants import KEY_BLOCK, KEY_SEGMENT
from samesum.core.numerics.formats import ceil_div, dtype_name, next_power_of_two
from samesum.core.numerics.versions import softmax_power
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
from samesum.torch_backend.packing import packed_like

_FOLDED_AT_ONCE = tl.constexpr(8)  # segments, whose loads are then in flight together


@triton.jit
def _segment(
    q, cache, pages, kv, kv_heads, positions, start, stop, scale, window, SIZE: tl.constexpr, POWER: tl.constexpr
):
    """The largest score [rows, 1], the weights' sum [rows, 1] and the weighted values over the keys [start, stop)."""
    columns = tl.arange(0, q.shape[1])[None, :]
    ones = tl.full((BLOCK, 16), 1.0, q.dtype)
    top = tl.full((q.shape[0], 1), least_top(window), tl.float32)
    sums, acc = tl.zeros((q.shape[0], 16), tl.float32), tl.zeros(q.shape, tl.float32)
    ids = ()  # loaded in the loop, they would halve the depth of its pipeline
    for i in tl.static_range(SEGMENT // BLOCK):
        ids = ids + (tl.load(pages + start // BLOCK + i, start + i * BLOCK < stop),)
    for block in range(start, stop, BLOCK):
        page = pick(ids, (block - start) // BLOCK).to(tl.int64)
        keys = block + tl.arange(0, BLOCK)
        place = cache + (page * 2 * kv_heads + kv) * BLOCK * SIZE + tl.arange(0, BLOCK)[:, None] * SIZE + columns
        inside = (keys < stop)[:, None] & (columns < SIZE)  # 0 x NaN would leak a stale entry
        dots = tl.dot(q, tl.load(place, inside, other=0).T, input_precision="ieee")
        top, weights, carry = weigh(
            top, tl.where(visible(keys[None, :], positions, window), dots, -float("inf")), scale, q.dtype, POWER
        )
        values = tl.load(place + kv_heads * BLOCK * SIZE, inside, other=0)
        acc = tl.dot(weights, values, acc * carry, input_precision="ieee")
        sums = tl.dot(weights, ones, sums * carry, input_precision="ieee")
    if q.dtype == tl.float32:
        acc += 0.0  # a chain of FMAs can underflow to -0.0
    return Softmax(top, tl.max(sums, axis=1, keep_dims=True), acc)


@triton.jit(do_not_specialize=["page_stride", "heads", "kv_heads", "skipped", "first_sequence", "tiles", "window"])
def _attention(
    queries, cache, extents, pages, page_stride, out, parts, heads, kv_heads, skipped, first_sequence, tiles, scale,
    window, sinks, sums,
    GROUP: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, POWER: tl.constexpr,
):  # fmt: skip
    """A sequence has `tiles` programs: its tiles of rows, or with `parts`, the segments of its one token."""
    chaining.follow_and_lead()
    sequence, kv = first_sequence + tl.program_id(0) // tiles, tl.program_id(1)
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
    begin = first_block(length - count + first_row // GROUP, window)
    pages += sequence * page_stride
    q = tl.load(queries + place * SIZE + columns, ours & (columns < SIZE), other=0)

    if parts is not None:
        start = (begin // SEGMENT + tile) * SEGMENT
        if start < end:
            low, high = tl.maximum(start, begin), tl.minimum(start + SEGMENT, end)
            top, total, acc = _segment(q, cache, pages, kv, kv_heads, positions, low, high, scale, window, SIZE, POWER)
            part = parts + (place * tiles + tile) * (PADDED + 16)
            tl.store(part + columns, acc, ours)
            tl.store(part + PADDED, top, ours)
            tl.store(part + PADDED + 1, total, ours)
    elif first_row < count * GROUP:
        top = tl.full((ROWS, 1), -float("inf"), tl.float32)
        total, acc = tl.zeros((ROWS, 1), tl.float32), tl.zeros((ROWS, PADDED), tl.float32)
        for start in range(begin // SEGMENT * SEGMENT, end, SEGMENT):
            low, high = tl.maximum(start, begin), tl.minimum(start + SEGMENT, end)
            right = _segment(q, cache, pages, kv, kv_heads, positions, low, high, scale, window, SIZE, POWER)
            top, total, acc = fold_reached(Softmax(top, total, acc), right, positions >= start, POWER)
        if sinks is not None:
            top, total, acc = with_sinks(Softmax(top, total, acc), tl.load(sinks + head, ours), POWER)
        tl.store(out + place * SIZE + columns, finish(Softmax(top, total, acc), POWER), ours & (columns < SIZE))
        if sums is not None:
            tl.store(sums + 2 * place, top, ours)
            tl.store(sums + 2 * place + 1, total, ours)


@triton.jit(do_not_specialize=["heads", "segments", "window"])
def _fold_segments(
    parts, extents, queries, out, out_width, heads, segments, window, sinks, static,
    SIZE: tl.constexpr, PADDED: tl.constexpr, POWER: tl.constexpr, HEADS: tl.constexpr, SCHEME: tl.constexpr,
):  # fmt: skip
    """A program takes `HEADS` of a token. With a `SCHEME` they are a leaf, which it quantises.

    It reads the extents early: the kernel before it leaves them alone, and has followed whatever wrote them.
    """
    extent, columns = extents + 3 * tl.program_id(0), tl.arange(0, PADDED)[None, :]
    token, leaf = tl.load(extent).to(tl.int64), tl.program_id(1)
    place = token * heads + leaf * HEADS + tl.arange(0, HEADS)[:, None]
    top = tl.full((HEADS, 1), -float("inf"), tl.float32)
    total, acc = tl.zeros((HEADS, 1), tl.float32), tl.zeros((HEADS, PADDED), tl.float32)
    length = tl.load(extent + 2)
    count = tl.cdiv(length, SEGMENT) - first_block(length - 1, window) // SEGMENT
    chaining.follow_and_lead()
    for first in range(0, count, _FOLDED_AT_ONCE):
        tops, totals, accs = (), (), ()
        for i in tl.static_range(_FOLDED_AT_ONCE):
            part = parts + (place * segments + tl.minimum(first + i, count - 1)) * (PADDED + 16)
            tops, totals = tops + (tl.load(part + PADDED),), totals + (tl.load(part + PADDED + 1),)
            accs = accs + (tl.load(part + columns),)
        for i in tl.static_range(_FOLDED_AT_ONCE):
            right = Softmax(tops[i], totals[i], accs[i])
            top, total, acc = fold_reached(Softmax(top, total, acc), right, first + i < count, POWER)
    if sinks is not None:
        own = tl.load(sinks + leaf * HEADS + tl.arange(0, HEADS)[:, None])
        top, total, acc = with_sinks(Softmax(top, total, acc), own, POWER)
    values = tl.reshape(finish(Softmax(top, total, acc), POWER).to(queries.dtype.element_ty), (1, HEADS * PADDED))
    start, stop = leaf * HEADS * SIZE, (leaf + 1) * HEADS * SIZE
    quantize.store_part(out + token * out_width, values, start, stop, heads * SIZE, leaf, static, None, SCHEME)


def _heads_in_a_leaf(borders: Sequence[int], size: int) -> int:
    """Or 0, unless all leaves fill the same small tile."""
    width, *others = {stop - start for start, stop in pairwise(borders)}
    fits = not others and width.bit_count() == 1 and max(size, fp8.BLOCK) <= width <= 1024
    return width // size if fits and size.bit_count() == 1 and size >= 16 else 0


def _stages(rows: int, padded: int, itemsize: int) -> int:
    """Return the stages of the loop over blocks of keys and values, which share a block's memory with the queries."""
    if itemsize == 4:
        return 1
    most = device.card().most_stages(2 * KEY_BLOCK * padded * itemsize, other_bytes=rows * padded * itemsize)
    return min(max(most, 1), 3)


def count_decoded(host_extents: torch.Tensor) -> int:
    """The sequences of one token that come first."""
    return int(np.argmax(np.append(host_extents.numpy()[:, 1], 0) != 1))


def count_segments(host_extents: torch.Tensor, pages: torch.Tensor, decoded: int) -> int:
    """The most that one of those can have."""
    if decoded == len(host_extents):
        return ceil_div(pages.shape[1] * KEY_BLOCK, KEY_SEGMENT)
    return max(ceil_div(int(host_extents.numpy()[:decoded, 2].max()), KEY_SEGMENT), 1)  # a prompt may be far longer


def fold_segments(
    parts: torch.Tensor, extents: torch.Tensor, q: torch.Tensor, out: torch.Tensor, size: int, power: str,
    window: int | None = None, sinks: torch.Tensor | None = None,
    scheme: str | None = None, static: torch.Tensor | None = None, each: int = 1,
) -> None:  # fmt: skip
    decoded, heads, segments, width = parts.shape
    launcher.run(
        _fold_segments, (decoded, heads // each), parts, extents, q, out, out.shape[1], heads, segments, window,
        sinks, static, size, width - 16, power, each, scheme, num_warps=min(each, 8), **chaining.early(),
    )  # fmt: skip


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
    scheme: str | None = None,
    borders: Sequence[int] = (),
    static: torch.Tensor | None = None,
    sums: torch.Tensor | None = None,
) -> torch.Tensor:
    """The sequences of one token that come first take the decode kernel, and all after them the prefill kernel.

    With a `scheme` the result is quantised, in decode by the kernel that folds it. Only prefill can fill `sums`.
    """
    device.require_scheme(scheme)
    (tokens, heads, size), counts, kv_heads = q.shape, host_extents.numpy()[:, 1], cache.shape[2]
    q, out, padded = q.contiguous(), q.new_empty((tokens, heads * size)), max(next_power_of_two(size), 16)
    decoded, power = count_decoded(host_extents) if sums is None else 0, softmax_power(dtype_name(q.dtype), version)
    quantized_heads = _heads_in_a_leaf(borders, size) if scheme and decoded == len(counts) else 0
    if scheme and not quantized_heads:
        plain = attention(q, cache, extents, host_extents, pages, group, skipped, scale, version, window, sinks)
        return quantize.quantize(plain, scheme, borders, static)
    if scheme:
        out = packed_like(out, scheme, len(borders) - 1)
    if not out.numel():
        return out

    def in_triton(sequences: range, rows: int, tiles: int, parts: torch.Tensor | None) -> None:
        launcher.run(
            _attention, (len(sequences) * tiles, kv_heads),
            q, cache, extents, pages, pages.stride(0), out, parts, heads, kv_heads, skipped, sequences.start, tiles,
            scale, window, sinks, sums, group, size, padded, rows, power, num_warps=4,
            num_stages=_stages(rows, padded, q.itemsize), **chaining.early(),
        )  # fmt: skip

    if decoded:
        segments = count_segments(host_extents, pages, decoded)
        if window:  # they count from the first that it reaches
            segments = min(segments, ceil_div(window - 1, KEY_SEGMENT) + 1)
        parts = q.new_empty((decoded, heads, segments, padded + 16), dtype=torch.float32)
        if takes(cache) and group <= decode.MOST_HEADS:
            decode.segments(q, cache, extents, pages, parts, group, skipped, scale, power, window)
        else:
            in_triton(range(decoded), max(next_power_of_two(group), 16), segments, parts)
        fold_segments(parts, extents, q, out, size, power, window, sinks, scheme, static, quantized_heads or 1)
    if (others := range(decoded, len(counts))) and takes(cache):
        prefill.attention(q, cache, extents, pages, out, others, group, skipped, scale, power, window, sinks, sums)
    elif others:
        rows = 16 if q.itemsize == 4 else 64
        in_triton(others, rows, ceil_div(int(counts.max()) * group, rows), None)
    return out
