# mypy: disable-error-code="no-untyped-def"
"""The latents' norms, RoPE of the key's shared end, and the write to the cache. Each rounds once."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from samesum.core.numerics.formats import ceil_div, next_power_of_two
from samesum.torch_backend.kernels import chaining, launcher, rope
from samesum.torch_backend.kernels.norm import add_and_normalise

COPIED = 4096  # columns at a time


class Angles(NamedTuple):
    positions: Any
    cosines: Any
    sines: Any


class End(NamedTuple):
    """The part of a head that is turned."""

    size: int
    half: int  # padded to a power of two
    interleaved: bool

    @classmethod
    def of(cls, cos: torch.Tensor, interleaved: bool) -> "End":
        return cls(2 * cos.shape[1], next_power_of_two(cos.shape[1]), interleaved)


@triton.jit
def turn_end(sources, targets, tokens, real, angles, END: tl.constexpr):
    """All are [T 1]: where each token's end starts, and where it goes if it is `real`."""
    pairs = tl.arange(0, END.half)[None, :]
    inside, lows = real & (pairs < END.size // 2), sources + (2 * pairs if END.interleaved else pairs)
    low, high = tl.load(lows, inside), tl.load(lows + (1 if END.interleaved else END.size // 2), inside)
    cos, sin = rope.angles(angles, tokens, real, pairs % (END.size // 2), END.size)
    low, high = rope.turned(low, high, cos, sin)
    tl.store(targets + pairs, low, inside)
    tl.store(targets + END.size // 2 + pairs, high, inside)


@triton.jit
def _compress(
    x, q_norm, kv_norm, out, slots, cache, angles, eps, queries,
    RANK: tl.constexpr, PADDED: tl.constexpr, END: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """A token has a program for the cache, and one for each tile of its `queries` columns. A norm has one tile."""
    chaining.follow_and_lead()
    token = tl.program_id(0).to(tl.int64)
    row = x + token * (queries + RANK + END.size)
    if tl.program_id(1) > 0:
        own = (tl.program_id(1) - 1) * TILE + tl.arange(0, TILE)[None, :]
        q = tl.load(row + own, own < queries, other=0)
        if q_norm is not None:
            q = add_and_normalise(q, None, None, 0, q_norm, queries, eps)
        tl.store(out + token * queries + own, q, own < queries)
    else:
        slot, columns = tl.load(slots + token), tl.arange(0, PADDED)[None, :]
        place, latent = cache + slot * (RANK + END.size), tl.load(row + queries + columns, columns < RANK, other=0)
        latent = add_and_normalise(latent, None, None, 0, kv_norm, RANK, eps)
        tl.store(place + columns, latent, (columns < RANK) & (slot >= 0))
        turn_end(row + queries + RANK, place + RANK, token, slot >= 0, angles, END)


def compress(
    x: torch.Tensor, q_norm: torch.Tensor | None, kv_norm: torch.Tensor, eps: float, slots: torch.Tensor,
    cache: torch.Tensor, positions: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, interleaved: bool,
) -> torch.Tensor:  # fmt: skip
    queries, rank = x.shape[1] - cache.shape[2], len(kv_norm)
    out, tile = x.new_empty((len(x), queries)), COPIED if q_norm is None else next_power_of_two(queries)
    launcher.run(
        _compress, (len(x), 1 + ceil_div(queries, tile)),
        x.contiguous(), q_norm, kv_norm, out, slots, cache, Angles(positions, cos, sin), eps, queries,
        rank, next_power_of_two(rank), End.of(cos, interleaved), tile, **chaining.early(),
    )  # fmt: skip
    return out
