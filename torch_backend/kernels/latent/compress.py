# mypy: disable-error-code="no-untyped-def"
"""Normalises the latents, rotates the key's shared rotary dimensions, and writes the cache. Each step rounds once."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from samesum.core.numerics.formats import ceil_div, next_power_of_two
from samesum.torch_backend.kernels import chaining, launcher, rope
from samesum.torch_backend.kernels.norm import add_and_normalise

COPY_TILE = 4096  # the columns that a block copies, of queries that have no norm


class Angles(NamedTuple):
    """The tensors that `rope.angles` reads."""

    positions: Any  # [T]
    cosines: Any  # [positions r/2]
    sines: Any


class Rotary(NamedTuple):
    """The rotary dimensions, which come last in a head."""

    size: int
    padded_half: int  # half of them, padded to a power of two
    interleaved: bool  # whether the input pairs neighbours, and not the two halves

    @classmethod
    def from_table(cls, cos: torch.Tensor, interleaved: bool) -> "Rotary":
        """Read the sizes from the table of cosines [positions r/2]."""
        half = cos.shape[1]
        return cls(2 * half, next_power_of_two(half), interleaved)


@triton.jit
def rotate_and_store(sources, targets, tokens, token_mask, angles, ROTARY: tl.constexpr):
    """Apply RoPE to the rotary dimensions at `sources`, and store them at `targets` for the tokens in the mask.

    The first four arguments are [T 1], or scalars. The result has the first of every pair, and then the second.
    """
    HALF: tl.constexpr = ROTARY.size // 2
    pairs = tl.arange(0, ROTARY.padded_half)[None, :]
    mask = token_mask & (pairs < HALF)
    low_pointers = sources + (2 * pairs if ROTARY.interleaved else pairs)
    low = tl.load(low_pointers, mask)
    high = tl.load(low_pointers + (1 if ROTARY.interleaved else HALF), mask)
    cos, sin = rope.angles(angles, tokens, token_mask, pairs % HALF, ROTARY.size)
    low, high = rope.rotated(low, high, cos, sin)
    tl.store(targets + pairs, low, mask)
    tl.store(targets + HALF + pairs, high, mask)


@triton.jit
def _rms_norm(values, weights, width, eps):
    """Return the RMSNorm of one row [1 2^k] that is zero past `width`, with no residual."""
    return add_and_normalise(
        values, residual=None, new_residual=None, row_offset=0, weights=weights, width=width, eps=eps
    )


@triton.jit
def _compress(
    x,
    q_norm,
    kv_norm,
    out,
    slots,
    cache,
    angles,
    eps,
    query_width,
    RANK: tl.constexpr,
    PADDED_RANK: tl.constexpr,
    ROTARY: tl.constexpr,
    TILE: tl.constexpr,
):
    """Write one token's row of the cache in its program 0, and a tile of its queries in each of the others.

    Queries that have a norm must fit in one tile.
    """
    chaining.follow_and_lead()
    token = tl.program_id(0).to(tl.int64)
    row = x + token * (query_width + RANK + ROTARY.size)
    if tl.program_id(1) > 0:
        query_columns = (tl.program_id(1) - 1) * TILE + tl.arange(0, TILE)[None, :]
        q = tl.load(row + query_columns, query_columns < query_width, other=0)
        if q_norm is not None:
            q = _rms_norm(q, q_norm, query_width, eps)
        tl.store(out + token * query_width + query_columns, q, query_columns < query_width)
    else:
        slot = tl.load(slots + token)
        columns = tl.arange(0, PADDED_RANK)[None, :]
        cache_row = cache + slot * (RANK + ROTARY.size)
        latent = tl.load(row + query_width + columns, columns < RANK, other=0)
        latent = _rms_norm(latent, kv_norm, RANK, eps)
        tl.store(cache_row + columns, latent, (columns < RANK) & (slot >= 0))
        rotate_and_store(row + query_width + RANK, cache_row + RANK, token, slot >= 0, angles, ROTARY)


def compress(
    x: torch.Tensor,
    q_norm: torch.Tensor | None,
    kv_norm: torch.Tensor,
    eps: float,
    slots: torch.Tensor,
    cache: torch.Tensor,
    positions: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    interleaved: bool,
) -> torch.Tensor:
    """Return the queries [T Q] of x [T Q+rank+r], normalised if there is a `q_norm` [Q], and cache the other columns.

    The latent is normalised with `kv_norm` [rank], and the rotary dimensions are rotated. Both go to `slots` [T] in the
    cache [pages 64 rank+r], or nowhere if the slot is negative.
    """
    tokens, width = x.shape
    query_width = width - cache.shape[2]
    rank = kv_norm.shape[0]
    out = x.new_empty((tokens, query_width))
    tile = COPY_TILE if q_norm is None else next_power_of_two(query_width)
    launcher.run(
        _compress,
        (tokens, 1 + ceil_div(query_width, tile)),
        x.contiguous(),
        q_norm,
        kv_norm,
        out,
        slots,
        cache,
        Angles(positions, cos, sin),
        eps,
        query_width,
        rank,
        next_power_of_two(rank),
        Rotary.from_table(cos, interleaved),
        tile,
        **chaining.early(),
    )
    return out
