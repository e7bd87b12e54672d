# mypy: disable-error-code="no-untyped-def, assignment, var-annotated"
"""Attention over the latents, with the blocks, segments and roundings of `attention`.

A score is one chain over the latent and then the turned end. A page is loaded once, as keys and as values.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from samesum.core.cards import LATENT_ROWS, require_room_for_latents
from samesum.core.numerics.constants import KEY_SEGMENT
from samesum.core.numerics.formats import ceil_div, dtype_name, next_power_of_two
from samesum.core.numerics.versions import softmax_power
from samesum.torch_backend.kernels import chaining, device, launcher
from samesum.torch_backend.kernels.attention import count_decoded, count_segments, fold_segments
from samesum.torch_backend.kernels.latent import specialised
from samesum.torch_backend.kernels.latent.tiles import PIECE, Job, own_item, rows_of, store_segment
from samesum.torch_backend.kernels.online_softmax import BLOCK, SEGMENT, Softmax, weigh

ROWS = LATENT_ROWS


class Sizes(NamedTuple):
    rank: int
    piece: int
    pieces: int
    end: int
    padded_end: int


@triton.jit
def _pieces(rows, real, SIZES: tl.constexpr):
    """From where each of some rows starts: [rows piece] for each piece of the latent, and then the turned end."""
    pieces = ()
    for piece in tl.static_range(tl.constexpr(SIZES.pieces)):
        columns = piece * SIZES.piece + tl.arange(0, SIZES.piece)[None, :]
        pieces = pieces + (tl.load(rows + columns, real & (columns < SIZES.rank), other=0),)
    end = tl.arange(0, SIZES.padded_end)[None, :]
    return pieces + (tl.load(rows + SIZES.rank + end, real & (end < SIZES.end), other=0),)


@triton.jit
def _segment(qs, cache, pages, positions, start, stop, scale, SIZES: tl.constexpr, POWER: tl.constexpr):
    ROWS: tl.constexpr = positions.shape[1]
    DTYPE: tl.constexpr = cache.dtype.element_ty
    top, sums, accs = tl.full((1, ROWS), -float("inf"), tl.float32), tl.zeros((16, ROWS), tl.float32), ()
    for _ in tl.static_range(tl.constexpr(SIZES.pieces)):
        accs = accs + (tl.full((SIZES.piece, ROWS), 0.0, tl.float32),)
    for block in range(start, stop, BLOCK):
        page, offsets = tl.load(pages + block // BLOCK).to(tl.int64), tl.arange(0, BLOCK)[:, None]
        rows = cache + (page * BLOCK + offsets) * (SIZES.rank + SIZES.end)
        keys, dots = _pieces(rows, block + offsets < stop, SIZES), tl.zeros((BLOCK, ROWS), tl.float32)
        for piece in tl.static_range(len(keys)):
            dots = tl.dot(keys[piece], qs[piece].T, dots, input_precision="ieee")
        dots = tl.where(block + offsets <= positions, dots, -float("inf"))
        top, weights, carry = weigh(top, dots, scale, DTYPE, POWER, 0)
        added = ()
        for piece in tl.static_range(tl.constexpr(SIZES.pieces)):
            added = added + (tl.dot(keys[piece].T, weights, accs[piece] * carry, input_precision="ieee"),)
        accs, sums = added, tl.dot(tl.full((16, BLOCK), 1.0, DTYPE), weights, sums * carry, input_precision="ieee")
    if tl.float32 == DTYPE:
        accs = [acc + 0.0 for acc in accs]  # a chain of FMAs can underflow to -0.0
    return Softmax(top, tl.max(sums, axis=0, keep_dims=True), accs)


@triton.jit(do_not_specialize=["page_stride", "heads", "first_sequence", "tiles", "segments"])
def _latent_attention(
    queries, extents, pages, page_stride, heads, first_sequence, tiles, segments, scale, parts, out, folded, cache,
    SIZES: tl.constexpr, RANK: tl.constexpr, ROWS: tl.constexpr, POWER: tl.constexpr,
):  # fmt: skip
    chaining.follow_and_lead()
    job = Job(queries, extents, pages, page_stride, heads, first_sequence, tiles, segments, scale, parts, out, folded)
    item = own_item(job, ROWS)
    rows, columns = rows_of(job, item, tl.arange(0, ROWS)[None, :]), tl.arange(0, SIZES.piece)[:, None]
    qs = _pieces(queries + rows.places.T * (RANK + SIZES.end), rows.real.T, SIZES)
    done = (tl.full((1, ROWS), -float("inf"), tl.float32), tl.zeros((1, ROWS), tl.float32))
    for start in range(item.begin, item.end, SEGMENT):
        stop = tl.minimum(start + SEGMENT, item.end)
        own = _segment(qs, cache, item.pages, rows.positions, start, stop, scale, SIZES, POWER)
        done = store_segment(job, item, rows, start, done, own, columns, RANK, POWER)


def latent_attention(
    q: torch.Tensor, cache: torch.Tensor, extents: torch.Tensor, host_extents: torch.Tensor, pages: torch.Tensor,
    rank: int, scale: float, version: int,
) -> torch.Tensor:  # fmt: skip
    (tokens, heads, width), padded = q.shape, next_power_of_two(rank)
    q, out, piece = q.contiguous(), q.new_empty((tokens, heads, rank)), min(padded, PIECE)
    if not out.numel():
        return out
    require_room_for_latents(device.card(), rank, width - rank, q.itemsize)
    sizes = Sizes(rank, piece, ceil_div(rank, piece), width - rank, max(next_power_of_two(width - rank), 16))
    decoded, power = count_decoded(host_extents), softmax_power(dtype_name(q.dtype), version)

    def launch(sequences: range, count: int, segments: int, *results: torch.Tensor | None) -> None:
        """The longest of these sequences has `count` tokens."""
        is_fast = specialised.takes(cache, rank)
        rows = specialised.ROWS if is_fast and (heads > ROWS or sequences.start == decoded) else ROWS
        tiles = ceil_div(count * heads, rows)
        job = Job(q, extents, pages, pages.stride(0), heads, sequences.start, tiles, segments, scale, *results)
        programs = len(sequences) * segments * tiles
        if is_fast:
            specialised.run(job, cache, programs, rows, rank, power)
        else:
            arguments = (*job, cache, sizes, rank, rows, power)
            launcher.run(_latent_attention, (programs,), *arguments, num_warps=4, num_stages=1, **chaining.early())

    if decoded:
        segments = count_segments(host_extents, pages, decoded)
        parts = q.new_empty((decoded, heads, segments, padded + 16), dtype=torch.float32)
        launch(range(decoded), 1, segments, parts, None, None)
        fold_segments(parts, extents, q, out.flatten(1), rank, power)
    if others := range(decoded, len(host_extents)):
        _, count, length = host_extents.numpy()[decoded:].max(axis=0).tolist()
        folded = out.new_empty(out.numel() if length > KEY_SEGMENT else 1, dtype=torch.float32)
        launch(others, count, 1, None, out, folded)
    return out
