# mypy: disable-error-code="no-untyped-def"
"""Qwen3's per-head norm if there is one, RoPE, and the write to the KV cache. The norm and RoPE each round once."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from samesum.core.numerics.constants import KEY_BLOCK
from samesum.core.numerics.formats import ceil_div, next_power_of_two
from samesum.torch_backend.kernels import chaining, launcher
from samesum.torch_backend.kernels.functions import inverse_rms

HEADS = 16
_PAGE = tl.constexpr(KEY_BLOCK)


class Turning(NamedTuple):
    """What RoPE reads and writes beside its input. Heads count over the queries, the keys and the values."""

    positions: Any
    slots: Any
    cosines: Any
    sines: Any
    q: Any
    cache: Any


@triton.jit
def angles(turning, tokens, real, columns, SIZE: tl.constexpr):
    """The cosines and sines for tokens [T 1], and columns [1 n] of a head's first half."""
    places = tl.load(turning.positions + tokens, real, other=0) * (SIZE // 2) + columns
    return tl.load(turning.cosines + places), tl.load(turning.sines + places)


@triton.jit
def _normed(x, scale, weights):
    return (x.to(tl.float32) * scale * weights.to(tl.float32)).to(x.dtype)


@triton.jit
def turned(low, high, cos, sin):
    """The two halves of a head."""
    x, y = low.to(tl.float32), high.to(tl.float32)
    return (x * cos - y * sin).to(low.dtype), (y * cos + x * sin).to(low.dtype)


@triton.jit
def destinations(turning, tokens, real, head, heads, kv_heads, SIZE: tl.constexpr):
    """Where this head of each token starts, and whether it is stored."""
    slot = tl.load(turning.slots + tokens, real, other=-1)
    in_cache = turning.cache + ((slot // _PAGE * 2 * kv_heads + head - heads) * _PAGE + slot % _PAGE) * SIZE
    starts = tl.where(head < heads, turning.q + (tokens.to(tl.int64) * heads + head) * SIZE, in_cache)
    return starts, real & (head < heads + 2 * kv_heads) & ((head < heads) | (slot >= 0))


@triton.jit(do_not_specialize=["heads", "kv_heads"])
def _rope(
    qkv, turning, q_norm, k_norm, eps, heads, kv_heads, SIZE: tl.constexpr, HALF: tl.constexpr, HEADS: tl.constexpr
):
    """`HALF` is half of the head's size, padded to a power of two."""
    chaining.follow_and_lead()
    token, head = tl.program_id(0).to(tl.int64), (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None]
    columns, real = tl.arange(0, HALF)[None, :], head < heads + 2 * kv_heads
    row, inside = qkv + (token * (heads + 2 * kv_heads) + head) * SIZE, real & (columns < SIZE // 2)
    raw_low, raw_high = tl.load(row + columns, inside), tl.load(row + SIZE // 2 + columns, inside)
    low, high = raw_low, raw_high
    if q_norm is not None:
        whole = tl.arange(0, 2 * HALF)[None, :]
        scale = inverse_rms(tl.load(row + whole, real & (whole < SIZE), other=0).to(tl.float32), SIZE, eps)
        weights = tl.where(head < heads, q_norm, k_norm) + columns
        low, high = (
            _normed(low, scale, tl.load(weights, inside)),
            _normed(high, scale, tl.load(weights + SIZE // 2, inside)),
        )
    cos, sin = angles(turning, token, True, columns % (SIZE // 2), SIZE)
    low, high = turned(low, high, cos, sin)
    starts, stored = destinations(turning, token, True, head, heads, kv_heads, SIZE)
    tl.store(starts + columns, tl.where(head < heads + kv_heads, low, raw_low), stored & inside)
    tl.store(starts + SIZE // 2 + columns, tl.where(head < heads + kv_heads, high, raw_high), stored & inside)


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
) -> torch.Tensor:
    kv_heads, size = cache.shape[2], cache.shape[4]
    heads = qkv.shape[1] // size - 2 * kv_heads
    q = qkv.new_empty((len(qkv), heads, size))
    turning = Turning(positions, slots, cos, sin, q, cache)
    launcher.run(
        _rope, (len(qkv), ceil_div(heads + 2 * kv_heads, HEADS)),
        qkv.contiguous(), turning, q_norm, k_norm, eps, heads, kv_heads, size, next_power_of_two(size) // 2, HEADS,
        **chaining.early(),
    )  # fmt: skip
    return q
