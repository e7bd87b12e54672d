# mypy: disable-error-code="no-untyped-def"
"""Finds top-k's or top-p's threshold with no sort: each launch settles three more bits of it.

A weight is 0 or an fp32 number from 1 to 2^40, so 1 + its bits above those of 1.0 make a key of 29 bits. A launch adds
up, for each of the 8 candidates, what is at least as heavy. Those sums are integers, so the atomics' order is free.
"""

import torch
import triton
import triton.language as tl

from samesum.core.numerics.formats import ceil_div
from samesum.torch_backend.kernels import launcher

TILE = 4096
ROUNDS = tl.constexpr(10)
_BITS = tl.constexpr(3)
_CANDIDATES = tl.constexpr(8)
_BELOW_ONE = tl.constexpr(0x3F800000 - 1)


@triton.jit
def _found(sums, needed, settled):
    """The key's bits that the first `settled` rounds give. Candidate 0 adds none, and has no sum."""
    rounds, candidates = tl.arange(0, 16)[:, None], tl.arange(0, _CANDIDATES)[None, :]
    reached = tl.load(sums + rounds * _CANDIDATES + candidates, rounds < settled, other=0) >= needed
    return tl.sum(reached.to(tl.int32) << (_BITS * tl.maximum(ROUNDS - 1 - rounds, 0)))


@triton.jit(do_not_specialize=["settled"])
def _narrow(weights, needed, sums, width, settled, BY_WEIGHT: tl.constexpr, TILE: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    own = tl.load(weights + row * width + columns, columns < width, other=0.0)
    sums += row * ROUNDS * _CANDIDATES
    keys = tl.maximum(own.to(tl.int32, bitcast=True), _BELOW_ONE) - _BELOW_ONE
    digits = (keys - _found(sums, tl.load(needed + row), settled)) >> (_BITS * (ROUNDS - 1 - settled))
    masses = own.to(tl.int64) if BY_WEIGHT else 1
    for candidate in tl.static_range(1, _CANDIDATES):
        total = tl.sum(tl.where(digits >= candidate, masses, 0))
        tl.atomic_add(sums + settled * _CANDIDATES + candidate, total.to(tl.int64), sem="relaxed")


@triton.jit
def _as_weight(needed, sums, out):
    row = tl.program_id(0).to(tl.int64)
    key = _found(sums + row * ROUNDS * _CANDIDATES, tl.load(needed + row), ROUNDS)
    tl.store(out + row, tl.where(key > 0, (key + _BELOW_ONE).to(tl.float32, bitcast=True), 0.0))


def threshold(weights: torch.Tensor, needed: torch.Tensor, by_weight: bool) -> torch.Tensor:
    (rows, width), weights, needed = weights.shape, weights.contiguous(), needed.contiguous()
    sums, out = needed.new_zeros((rows, ROUNDS.value, _CANDIDATES.value)), weights.new_empty(rows)
    for settled in range(ROUNDS.value):
        launcher.run(_narrow, (rows, ceil_div(width, TILE)), weights, needed, sums, width, settled, by_weight, TILE)
    launcher.run(_as_weight, (rows,), needed, sums, out)
    return out
