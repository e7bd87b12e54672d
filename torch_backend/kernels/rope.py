# mypy: disable-error-code="no-untyped-def"
"""Qwen3's per-head norm if there is one, RoPE, and the write to the KV cache. The norm and RoPE each round once."""

import torch
import triton
import triton.language as tl

from samesum.core.numerics.constants import KEY_BLOCK
from samesum.core.numerics.formats import ceil_div, next_power_of_two
from samesum.torch_backend.kernels import chaining, launcher
from samesum.torch_backend.kernels.functions import inverse_rms

HEADS = 8
_PAGE = tl.constexpr(KEY_BLOCK)


@triton.jit(do_not_specialize=["heads", "kv_heads"])
def _rope(
    qkv, positions, slots, cosines, sines, q_norm, k_norm, q, cache, heads, kv_heads, eps,
    SIZE: tl.constexpr, PADDED: tl.constexpr, HEADS: tl.constexpr,
):  # fmt: skip
    chaining.follow_and_lead()
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None]  # over the queries, the keys and the values
    column = tl.arange(0, PADDED)[None, :]
    partner = (column + SIZE // 2) % SIZE
    inside = (head < heads + 2 * kv_heads) & (column < SIZE)
    row = qkv + (token * (heads + 2 * kv_heads) + head) * SIZE
    raw = tl.load(row + column, inside, other=0)
    x, y = raw.to(tl.float32), tl.load(row + partner, inside, other=0).to(tl.float32)
    if q_norm is not None:
        weights, scale = tl.where(head < heads, q_norm, k_norm), inverse_rms(x, SIZE, eps)
        x = (x * scale * tl.load(weights + column, inside).to(tl.float32)).to(raw.dtype).to(tl.float32)
        y = (y * scale * tl.load(weights + partner, inside).to(tl.float32)).to(raw.dtype).to(tl.float32)

    angle = tl.load(positions + token) * (SIZE // 2) + column % (SIZE // 2)
    along, across = x * tl.load(cosines + angle), y * tl.load(sines + angle)
    turned = tl.where(column < SIZE // 2, along - across, along + across).to(raw.dtype)
    tl.store(q + (token * heads + head) * SIZE + column, turned, inside & (head < heads))

    slot = tl.load(slots + token)
    place = ((slot // _PAGE * 2 * kv_heads + head - heads) * _PAGE + slot % _PAGE) * SIZE + column
    tl.store(cache + place, tl.where(head < heads + kv_heads, turned, raw), inside & (head >= heads) & (slot >= 0))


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
    launcher.run(
        _rope, (len(qkv), ceil_div(heads + 2 * kv_heads, HEADS)),
        qkv.contiguous(), positions, slots, cos, sin, q_norm, k_norm, q, cache, heads, kv_heads, eps,
        size, next_power_of_two(size), HEADS, **chaining.early(),
    )  # fmt: skip
    return q
