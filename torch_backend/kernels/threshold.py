# mypy: disable-error-code="no-untyped-def"
"""Finds top-k's or top-p's threshold with no sort: each launch settles three more bits of it.

A weight is 0 or an fp32 number from 1 to 2^40. Its key is 0, or 1 + its bits above those of 1.0, and fits in 29 bits.
Each round tries the 8 candidates for the next three bits of the threshold's key, and sums the mass that is at least as
heavy as each: the weights themselves for top-p, or their number for top-k. Those sums are integers, so the order of the
atomic adds does not matter.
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
def _key_so_far(sums, needed, rounds_done):
    """Return the high bits of the threshold's key, from a row's `sums` [rounds candidates] of the first rounds.

    A round's digit is the number of its candidates whose sum reaches `needed`. Candidate 0 has no sum, and adds none.
    """
    rounds = tl.arange(0, 16)[:, None]
    candidates = tl.arange(0, _CANDIDATES)[None, :]
    reaches = tl.load(sums + rounds * _CANDIDATES + candidates, rounds < rounds_done, other=0) >= needed
    return tl.sum(reaches.to(tl.int32) << (_BITS * tl.maximum(ROUNDS - 1 - rounds, 0)))


@triton.jit(do_not_specialize=["rounds_done"])
def _narrow(weights, needed, sums, width, rounds_done, BY_WEIGHT: tl.constexpr, TILE: tl.constexpr):
    """Add one tile of a row to the next round's integer sums: for each candidate, the mass at or above it."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    tile = tl.load(weights + row * width + columns, columns < width, other=0.0)
    sums += row * ROUNDS * _CANDIDATES
    keys = tl.maximum(tile.to(tl.int32, bitcast=True), _BELOW_ONE) - _BELOW_ONE
    key_so_far = _key_so_far(sums, tl.load(needed + row), rounds_done)
    digits = (keys - key_so_far) >> (_BITS * (ROUNDS - 1 - rounds_done))
    masses = tile.to(tl.int64) if BY_WEIGHT else 1
    for candidate in tl.static_range(1, _CANDIDATES):
        total = tl.sum(tl.where(digits >= candidate, masses, 0))
        tl.atomic_add(sums + rounds_done * _CANDIDATES + candidate, total.to(tl.int64), sem="relaxed")


@triton.jit
def _as_weight(needed, sums, out):
    """Read one row's key from the sums of all rounds, and store the weight that it stands for."""
    row = tl.program_id(0).to(tl.int64)
    key = _key_so_far(sums + row * ROUNDS * _CANDIDATES, tl.load(needed + row), ROUNDS)
    tl.store(out + row, tl.where(key > 0, (key + _BELOW_ONE).to(tl.float32, bitcast=True), 0.0))


def threshold(weights: torch.Tensor, needed: torch.Tensor, by_weight: bool) -> torch.Tensor:
    """Return each row's largest weight such that those at least as heavy reach `needed`, or 0 if there is none.

    They count by their sum if `by_weight`, and otherwise by their number. `weights` is fp32 [T V], `needed` is
    int64 [T] and at least 1, and the result is fp32 [T].
    """
    rows, width = weights.shape
    weights = weights.contiguous()
    needed = needed.contiguous()
    sums = needed.new_zeros((rows, ROUNDS.value, _CANDIDATES.value))
    out = weights.new_empty(rows)
    grid = (rows, ceil_div(width, TILE))
    for rounds_done in range(ROUNDS.value):
        launcher.run(_narrow, grid, weights, needed, sums, width, rounds_done, by_weight, TILE)
    launcher.run(_as_weight, (rows,), needed, sums, out)
    return out
