# mypy: disable-error-code="no-untyped-def, assignment, var-annotated"
"""Attention over the latents, with the blocks, segments and roundings of `attention`.

A score is one chain over the latent and then the rotary dimensions. A page is loaded once, as keys and as values.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from samesum.core.cards import LATENT_ROWS, can_plan_latents, require_room_for_latents
from samesum.core.numerics.constants import KEY_SEGMENT
from samesum.core.numerics.formats import ceil_div, dtype_name, next_power_of_two
from samesum.core.numerics.versions import softmax_power
from samesum.torch_backend.kernels import chaining, device, launcher
from samesum.torch_backend.kernels.latent import specialised
from samesum.torch_backend.kernels.latent.tiles import PIECE, Job, program_work, rows_of, store_segment
from samesum.torch_backend.kernels.online_softmax import BLOCK, SEGMENT, Softmax, weigh
from samesum.torch_backend.kernels.planned import specialised as planned
from samesum.torch_backend.kernels.planned.tiles import Job as PlannedJob
from samesum.torch_backend.kernels.segments import count_decoded, count_segments, fold_segments

ROWS = LATENT_ROWS


class Sizes(NamedTuple):
    """How a row of the cache, or a query, is cut into tiles."""

    rank: int
    piece: int  # the columns in each piece of the latent
    pieces: int
    rotary: int
    padded_rotary: int  # a power of two, and at least the 16 that a dot needs


@triton.jit
def _load_pieces(row_pointers, row_mask, SIZES: tl.constexpr):
    """Load some rows as a tuple: [rows piece] for each piece of the latent, and then the rotary dimensions."""
    pieces = ()
    for piece in tl.static_range(tl.constexpr(SIZES.pieces)):
        columns = piece * SIZES.piece + tl.arange(0, SIZES.piece)[None, :]
        pieces = pieces + (tl.load(row_pointers + columns, row_mask & (columns < SIZES.rank), other=0),)
    rotary_columns = tl.arange(0, SIZES.padded_rotary)[None, :]
    rotary = tl.load(row_pointers + SIZES.rank + rotary_columns, row_mask & (rotary_columns < SIZES.rotary), other=0)
    return pieces + (rotary,)


@triton.jit
def _segment(q_pieces, cache, pages, positions, start, stop, scale, SIZES: tl.constexpr, POWER: tl.constexpr):
    """Return the `Softmax` state over the keys [start, stop) of one segment. Its `acc` has a tile for each piece.

    Blocks go in ascending order. Each rescales the fp32 sums, and continues their chains with its rounded weights.
    """
    ROWS: tl.constexpr = positions.shape[1]
    DTYPE: tl.constexpr = cache.dtype.element_ty
    top = tl.full((1, ROWS), -float("inf"), tl.float32)
    totals = tl.zeros((16, ROWS), tl.float32)  # 16 equal rows, because a dot needs that many
    accs = ()
    for _ in tl.static_range(tl.constexpr(SIZES.pieces)):
        accs = accs + (tl.full((SIZES.piece, ROWS), 0.0, tl.float32),)

    for block_start in range(start, stop, BLOCK):
        # Score the page's keys, in one chain through all pieces.
        page = tl.load(pages + block_start // BLOCK).to(tl.int64)
        offsets = tl.arange(0, BLOCK)[:, None]
        key_pointers = cache + (page * BLOCK + offsets) * (SIZES.rank + SIZES.rotary)
        key_positions = block_start + offsets
        keys = _load_pieces(key_pointers, key_positions < stop, SIZES)
        dots = tl.zeros((BLOCK, ROWS), tl.float32)
        for piece in tl.static_range(len(keys)):
            dots = tl.dot(keys[piece], q_pieces[piece].T, dots, input_precision="ieee")
        dots = tl.where(key_positions <= positions, dots, -float("inf"))
        top, weights, rescale = weigh(top, dots, scale, DTYPE, POWER, KEY_AXIS=0)

        # The same latents are the values.
        new_accs = ()
        for piece in tl.static_range(tl.constexpr(SIZES.pieces)):
            new_accs = new_accs + (tl.dot(keys[piece].T, weights, accs[piece] * rescale, input_precision="ieee"),)
        accs = new_accs
        ones = tl.full((16, BLOCK), 1.0, DTYPE)
        totals = tl.dot(ones, weights, totals * rescale, input_precision="ieee")
    if tl.float32 == DTYPE:
        accs = [acc + 0.0 for acc in accs]  # a chain of FMAs can underflow to -0.0
    return Softmax(top, tl.max(totals, axis=0, keep_dims=True), accs)


@triton.jit(do_not_specialize=["page_stride", "heads", "first_sequence", "tiles", "segments"])
def _latent_attention(
    queries,
    extents,
    pages,
    page_stride,
    heads,
    first_sequence,
    tiles,
    segments,
    scale,
    parts,
    out,
    folded,
    cache,
    SIZES: tl.constexpr,
    RANK: tl.constexpr,
    ROWS: tl.constexpr,
    POWER: tl.constexpr,
):
    """Attend with one tile of rows, and pass the segments to `store_segment` from left to right."""
    chaining.follow_and_lead()
    job = Job(queries, extents, pages, page_stride, heads, first_sequence, tiles, segments, scale, parts, out, folded)
    work = program_work(job, ROWS)
    rows = rows_of(job, work, tl.arange(0, ROWS)[None, :])
    columns = tl.arange(0, SIZES.piece)[:, None]
    q_pieces = _load_pieces(queries + rows.indices.T * (RANK + SIZES.rotary), rows.mask.T, SIZES)
    earlier = (tl.full((1, ROWS), -float("inf"), tl.float32), tl.zeros((1, ROWS), tl.float32))
    for start in range(work.keys_begin, work.keys_end, SEGMENT):
        stop = tl.minimum(start + SEGMENT, work.keys_end)
        segment = _segment(q_pieces, cache, work.pages, rows.positions, start, stop, scale, SIZES, POWER)
        earlier = store_segment(job, work, rows, start, earlier, segment, columns, RANK, POWER)


def latent_attention(
    q: torch.Tensor,
    cache: torch.Tensor,
    extents: torch.Tensor,
    host_extents: torch.Tensor,
    pages: torch.Tensor,
    rank: int,
    scale: float,
    version: int,
    plan: torch.Tensor | None = None,
) -> torch.Tensor:
    """Attend with the queries q [T heads rank+r] to the cache [pages 64 rank+r], giving [T heads rank].

    A row of the cache is every head's key, and its latent is their value. The other arguments are as in `attention`,
    but a `plan` is followed only where `can_plan_latents` says so.
    """
    tokens, heads, width = q.shape
    q = q.contiguous()
    out = q.new_empty((tokens, heads, rank))
    if not out.numel():
        return out
    rotary = width - rank
    require_room_for_latents(device.card(), rank, rotary, q.itemsize)
    padded_rank = next_power_of_two(rank)
    piece = min(padded_rank, PIECE)
    pieces = ceil_div(rank, piece)
    padded_rotary = max(next_power_of_two(rotary), 16)
    sizes = Sizes(rank, piece, pieces, rotary, padded_rotary)
    decoded = count_decoded(host_extents)
    power = softmax_power(dtype_name(q.dtype), version)

    def launch(
        sequences: range,
        max_tokens: int,
        segments: int,
        parts: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
        folded: torch.Tensor | None = None,
    ) -> None:
        """Launch either kernel for these sequences, none of which has more than `max_tokens` tokens in this step."""
        is_specialised = specialised.takes(cache, rank)
        is_prefill = sequences.start == decoded
        rows = specialised.ROWS if is_specialised and (heads > ROWS or is_prefill) else ROWS
        tiles = ceil_div(max_tokens * heads, rows)
        job = Job(
            q, extents, pages, pages.stride(0), heads, sequences.start, tiles, segments, scale, parts, out, folded
        )
        programs = len(sequences) * segments * tiles
        if is_specialised:
            specialised.run(job, cache, programs, rows, rank, power)
        else:
            launcher.run(
                _latent_attention,
                (programs,),
                *job,
                cache,
                sizes,
                rank,
                rows,
                power,
                num_warps=4,
                num_stages=1,
                **chaining.early(),
            )

    if decoded:
        segments = count_segments(host_extents, pages, decoded)
        parts = q.new_empty((decoded, heads, segments, padded_rank + 16), dtype=torch.float32)
        if plan is not None and specialised.takes(cache, rank) and can_plan_latents(device.card(), rank, rotary):
            job = PlannedJob(
                q, extents, plan, parts, heads, kv_heads=1, skipped=0, segments=segments, scale=scale, window=None
            )
            planned.run(job, cache, group=heads, power=power, latent_rank=rank)
        else:
            launch(range(decoded), max_tokens=1, segments=segments, parts=parts)
        fold_segments(parts, extents, q, out.flatten(1), rank, power)
    if prefilled := range(decoded, host_extents.shape[0]):
        _, max_tokens, max_length = host_extents.numpy()[decoded:].max(axis=0).tolist()
        folded = out.new_empty(out.numel() if max_length > KEY_SEGMENT else 1, dtype=torch.float32)
        launch(prefilled, max_tokens, segments=1, out=out, folded=folded)
    return out
