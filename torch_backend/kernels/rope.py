# mypy: disable-error-code="no-untyped-def"
"""Applies the per-head norm if there is one (as in Qwen3), then RoPE, and writes the keys and values to the KV cache.

The norm and RoPE each compute in fp32 and round once. Heads are numbered through the queries, the keys and the values.
RoPE rotates a head's first r columns, which may be all d.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from samesum.core.numerics.constants import KEY_BLOCK
from samesum.core.numerics.formats import ceil_div, next_power_of_two
from samesum.torch_backend.kernels import chaining, launcher
from samesum.torch_backend.kernels.functions import inverse_rms

HEADS = 16  # in one block
_PAGE = tl.constexpr(KEY_BLOCK)


class RopeTensors(NamedTuple):
    """The tensors that RoPE reads and writes beside its input."""

    positions: Any  # [T]
    slots: Any  # [T]: page * 64 + row in the cache, or negative for nowhere
    cosines: Any  # [positions r/2]
    sines: Any
    q: Any  # [T heads d], which receives the queries
    cache: Any  # [pages 2 kv 64 d]


@triton.jit
def angles(tensors, tokens, token_mask, columns, ROTARY_SIZE: tl.constexpr):
    """Load the cosines and sines [T n] for `tokens` [T 1], and `columns` [1 n] of the rotary columns' first half."""
    offsets = tl.load(tensors.positions + tokens, token_mask, other=0) * (ROTARY_SIZE // 2) + columns
    return tl.load(tensors.cosines + offsets), tl.load(tensors.sines + offsets)


@triton.jit
def _normed(x, scale, weights):
    """Compute (x * scale) * weights in fp32, and round once."""
    return (x.to(tl.float32) * scale * weights.to(tl.float32)).to(x.dtype)


@triton.jit
def rotated(low, high, cos, sin):
    """Rotate the two halves of a head. The products and their sum round to fp32, and the result to the dtype."""
    x, y = low.to(tl.float32), high.to(tl.float32)
    return (x * cos - y * sin).to(low.dtype), (y * cos + x * sin).to(low.dtype)


@triton.jit
def destinations(tensors, tokens, token_mask, head, heads, kv_heads, HEAD_SIZE: tl.constexpr):
    """Return pointers to where this head of each token goes, in the queries or the cache, and a mask for the store."""
    slot = tl.load(tensors.slots + tokens, token_mask, other=-1)
    cache_row = (slot // _PAGE * 2 * kv_heads + head - heads) * _PAGE + slot % _PAGE
    in_cache = tensors.cache + cache_row * HEAD_SIZE
    is_query = head < heads
    in_queries = tensors.q + (tokens.to(tl.int64) * heads + head) * HEAD_SIZE
    pointers = tl.where(is_query, in_queries, in_cache)
    return pointers, token_mask & (head < heads + 2 * kv_heads) & (is_query | (slot >= 0))


@triton.jit(do_not_specialize=["heads", "kv_heads"])
def _rope(
    qkv,
    tensors,
    q_norm,
    k_norm,
    eps,
    heads,
    kv_heads,
    HEAD_SIZE: tl.constexpr,
    PADDED_HEAD: tl.constexpr,
    ROTARY_SIZE: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    GATED: tl.constexpr,
    HEADS: tl.constexpr,
):
    """Normalise, rotate and store `HEADS` heads of one token. Values are stored unchanged.

    The norm sums a head's squares pairwise. `PADDED_HEAD` is a head, and `PADDED_HALF` half of its rotary columns, each
    padded to a power of two. If `GATED`, a gate follows each query in `qkv`.
    """
    HALF: tl.constexpr = ROTARY_SIZE // 2
    chaining.follow_and_lead()
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None]
    columns = tl.arange(0, PADDED_HALF)[None, :]
    head_mask = head < heads + 2 * kv_heads
    sources = qkv + (token * (heads + 2 * kv_heads) + head) * HEAD_SIZE
    if GATED:  # skip the gates of the earlier tokens and of the earlier heads
        sources += (token * heads + tl.minimum(head, heads)) * HEAD_SIZE
    mask = head_mask & (columns < HALF)
    raw_low = tl.load(sources + columns, mask)
    raw_high = tl.load(sources + HALF + columns, mask)

    low, high = raw_low, raw_high
    if q_norm is not None or ROTARY_SIZE < HEAD_SIZE:
        all_columns = tl.arange(0, PADDED_HEAD)[None, :]
        whole_heads = tl.load(sources + all_columns, head_mask & (all_columns < HEAD_SIZE), other=0)
    if q_norm is not None:
        scale = inverse_rms(whole_heads.to(tl.float32), HEAD_SIZE, eps)
        weight_pointers = tl.where(head < heads, q_norm, k_norm) + columns
        low = _normed(low, scale, tl.load(weight_pointers, mask))
        high = _normed(high, scale, tl.load(weight_pointers + HALF, mask))

    cos, sin = angles(tensors, token, token_mask=True, columns=columns % HALF, ROTARY_SIZE=ROTARY_SIZE)
    low, high = rotated(low, high, cos, sin)

    targets, is_stored = destinations(tensors, token, True, head, heads, kv_heads, HEAD_SIZE)
    tl.store(targets + columns, tl.where(head < heads + kv_heads, low, raw_low), is_stored & mask)
    tl.store(targets + HALF + columns, tl.where(head < heads + kv_heads, high, raw_high), is_stored & mask)

    if ROTARY_SIZE < HEAD_SIZE:
        is_unrotated = (all_columns >= ROTARY_SIZE) & (all_columns < HEAD_SIZE)
        unrotated = whole_heads
        if q_norm is not None:
            weights = tl.load(tl.where(head < heads, q_norm, k_norm) + all_columns, head_mask & is_unrotated)
            unrotated = tl.where(head < heads + kv_heads, _normed(whole_heads, scale, weights), whole_heads)
        tl.store(targets + all_columns, unrotated, is_stored & is_unrotated)


def rope(
    qkv: torch.Tensor,
    positions: torch.Tensor,
    slots: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    q_norm: torch.Tensor | None,
    k_norm: torch.Tensor | None,
    eps: float,
    cache: torch.Tensor,
    gated: bool = False,
) -> torch.Tensor:
    """Return the rotated queries [T heads d] of qkv [T (heads + 2 kv) d], and write its keys and values to the cache.

    It takes both norms' weights [d], or neither. `RopeTensors` gives the shapes of the other tensors.
    With `gated`, a gate of d columns follows each query in qkv.
    """
    _, _, kv_heads, _, head_size = cache.shape
    tokens, width = qkv.shape
    heads = (width // head_size - 2 * kv_heads) // (2 if gated else 1)
    q = qkv.new_empty((tokens, heads, head_size))
    tensors = RopeTensors(positions, slots, cos, sin, q, cache)
    rotary_half = cos.shape[1]
    launcher.run(
        _rope,
        (tokens, ceil_div(heads + 2 * kv_heads, HEADS)),
        qkv.contiguous(),
        tensors,
        q_norm,
        k_norm,
        eps,
        heads,
        kv_heads,
        head_size,
        next_power_of_two(head_size),
        2 * rotary_half,
        next_power_of_two(rotary_half),
        gated,
        HEADS,
        **chaining.early(),
    )
    return q
