# mypy: disable-error-code="no-untyped-def, assignment"
"""Folds the segments of decode attention, which ran in parallel, from left to right in fp32.

Decode passes the segments' states on in `parts`, fp32 [sequences heads segments padded_size+16]. Each holds the
weighted values, padded to a power of two, then the largest score, and then the sum of the weights.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
import triton
import triton.language as tl

from samesum.core.numerics import fp8
from samesum.core.numerics.constants import KEY_BLOCK, KEY_SEGMENT
from samesum.core.numerics.formats import ceil_div
from samesum.torch_backend.kernels import chaining, launcher, quantize
from samesum.torch_backend.kernels.online_softmax import (
    SEGMENT,
    Softmax,
    finish,
    first_block,
    fold_reached,
    with_sinks,
)

_FOLDED_AT_ONCE = tl.constexpr(8)  # segments, whose loads are then in flight together


@triton.jit(do_not_specialize=["heads", "max_segments", "window"])
def _fold_segments(
    parts,
    extents,
    queries,
    out,
    out_width,
    heads,
    max_segments,
    window,
    sinks,
    static_scale,
    HEAD_SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    POWER: tl.constexpr,
    HEADS: tl.constexpr,
    SCHEME: tl.constexpr,
):
    """Finish decode for `HEADS` heads of one token: fold its segments left to right and then the sinks, in fp32.

    The result is rounded to the dtype of `queries`. With a `SCHEME` the heads are a leaf, which is then quantised.
    """
    # The extents can be read early: the previous kernel leaves them alone, and has followed whatever wrote them.
    extent = extents + 3 * tl.program_id(0)
    columns = tl.arange(0, PADDED_SIZE)[None, :]
    token = tl.load(extent).to(tl.int64)
    leaf = tl.program_id(1)
    query_index = token * heads + leaf * HEADS + tl.arange(0, HEADS)[:, None]
    top = tl.full((HEADS, 1), -float("inf"), tl.float32)
    total = tl.zeros((HEADS, 1), tl.float32)
    acc = tl.zeros((HEADS, PADDED_SIZE), tl.float32)
    length = tl.load(extent + 2)
    segments = tl.cdiv(length, SEGMENT) - first_block(length - 1, window) // SEGMENT
    chaining.follow_and_lead()

    for first_segment in range(0, segments, _FOLDED_AT_ONCE):
        # Start all loads before the first fold. Those past the end repeat the last segment, and are not folded.
        tops, totals, accs = (), (), ()
        for i in tl.static_range(_FOLDED_AT_ONCE):
            part_index = query_index * max_segments + tl.minimum(first_segment + i, segments - 1)
            part = parts + part_index * (PADDED_SIZE + 16)
            tops = tops + (tl.load(part + PADDED_SIZE),)
            totals = totals + (tl.load(part + PADDED_SIZE + 1),)
            accs = accs + (tl.load(part + columns),)
        for i in tl.static_range(_FOLDED_AT_ONCE):
            segment = Softmax(tops[i], totals[i], accs[i])
            top, total, acc = fold_reached(Softmax(top, total, acc), segment, first_segment + i < segments, POWER)
    if sinks is not None:
        head_sinks = tl.load(sinks + leaf * HEADS + tl.arange(0, HEADS)[:, None])
        top, total, acc = with_sinks(Softmax(top, total, acc), head_sinks, POWER)

    by_head = finish(Softmax(top, total, acc), POWER).to(queries.dtype.element_ty)
    values = tl.reshape(by_head, (1, HEADS * PADDED_SIZE))
    start = leaf * HEADS * HEAD_SIZE
    stop = (leaf + 1) * HEADS * HEAD_SIZE
    out_row = out + token * out_width
    width = heads * HEAD_SIZE
    quantize.store_part(out_row, values, start, stop, width, leaf, static_scale, leaf_largest=None, SCHEME=SCHEME)


def heads_in_a_leaf(borders: Sequence[int], head_size: int) -> int:
    """Return the heads in each leaf if `_fold_segments` can quantise the leaves, and otherwise 0.

    It can if all leaves fill the same small tile, with no padding.
    """
    width, *other_widths = {stop - start for start, stop in pairwise(borders)}
    leaves_fit = not other_widths and width.bit_count() == 1 and max(head_size, fp8.BLOCK) <= width <= 1024
    return width // head_size if leaves_fit and head_size.bit_count() == 1 and head_size >= 16 else 0


def count_decoded(host_extents: torch.Tensor) -> int:
    """Count the sequences at the start of the batch that have one token each, and so can take the decode kernels."""
    token_counts = host_extents.numpy()[:, 1]
    return int(np.argmax(np.append(token_counts, 0) != 1))


def count_segments(host_extents: torch.Tensor, pages: torch.Tensor, decoded: int) -> int:
    """Return the most segments that one of the first `decoded` sequences can have."""
    if decoded == len(host_extents):
        return ceil_div(pages.shape[1] * KEY_BLOCK, KEY_SEGMENT)
    # The page table is as wide as the longest prompt needs, which may be far more.
    longest = int(host_extents.numpy()[:decoded, 2].max())
    return max(ceil_div(longest, KEY_SEGMENT), 1)


def fold_segments(
    parts: torch.Tensor,
    extents: torch.Tensor,
    q: torch.Tensor,
    out: torch.Tensor,
    head_size: int,
    power: str,
    window: int | None = None,
    sinks: torch.Tensor | None = None,
    scheme: str | None = None,
    static_scale: torch.Tensor | None = None,
    heads_per_block: int = 1,
) -> None:
    """Fold decode's `parts` into the first rows of `out` [T (heads d)], which are packed if there is a `scheme`.

    `q` only gives the dtype.
    """
    decoded, heads, max_segments, part_width = parts.shape
    padded_size = part_width - 16
    launcher.run(
        _fold_segments,
        (decoded, heads // heads_per_block),
        parts,
        extents,
        q,
        out,
        out.shape[1],
        heads,
        max_segments,
        window,
        sinks,
        static_scale,
        head_size,
        padded_size,
        power,
        heads_per_block,
        scheme,
        num_warps=min(heads_per_block, 8),
        **chaining.early(),
    )
