# mypy: disable-error-code="no-untyped-def"
"""AdamW as `Update` spells it out, and the exact sum of a gradient's squares. Neither flushes subnormals."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from samesum.core.numerics.constants import SQUARE_BIN, SQUARE_LIMBS
from samesum.core.numerics.formats import ceil_div
from samesum.torch_backend.kernels import launcher

TILE, TILES = 2048, 16  # a program of `sum_squares` takes several


@triton.jit
def _adamw(
    grad, master, first, second, out, count, clip, beta1, share1, beta2, share2, correction, eps, rate, decay,
    TILE: tl.constexpr,
):  # fmt: skip
    places = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    inside = places < count
    g = tl.load(grad + places, inside) * clip
    m = tl.load(first + places, inside) * beta1 + g * share1
    v = tl.load(second + places, inside) * beta2 + g * g * share2
    own = tl.load(master + places, inside) * decay - tl.div_rn(m, tl.sqrt_rn(v) * correction + eps) * rate
    tl.store(first + places, m, inside)
    tl.store(second + places, v, inside)
    tl.store(master + places, own, inside)
    tl.store(out + places, own, inside)


def adamw(
    grad: torch.Tensor, master: torch.Tensor, first: torch.Tensor, second: torch.Tensor, out: torch.Tensor,
    numbers: Sequence[float],
) -> None:  # fmt: skip
    launcher.run(_adamw, (ceil_div(len(grad), TILE),), grad, master, first, second, out, len(grad), *numbers, TILE)


@triton.jit
def _sum_squares(x, out, count, TILE: tl.constexpr, TILES: tl.constexpr, BIN: tl.constexpr, LIMBS: tl.constexpr):
    program, limbs = tl.program_id(0).to(tl.int64), tl.arange(0, LIMBS)
    totals = tl.zeros((LIMBS,), tl.int64)
    for tile in range(TILES):
        places = (program * TILES + tile) * TILE + tl.arange(0, TILE)
        values = tl.load(x + places, places < count, other=0)
        bits = (values * values).to(tl.int32, bitcast=True) & 0x7FFFFFFF
        shift = tl.maximum((bits >> 23) - 1, 0)
        terms, largest = (bits - (shift << 23)).to(tl.int64) << (shift % BIN), tl.max(bits)
        least = tl.min(tl.where(bits == 0, 0xFF, shift))
        for own in range(least // BIN, tl.maximum((largest >> 23) - 1, 0) // BIN + 1):  # a tile has few of the bins
            total = tl.sum(tl.where(shift // BIN == own, terms, 0))
            high = total >> 32
            totals += tl.where(limbs == own, total - (high << 32), 0) + tl.where(limbs == own + 32 // BIN, high, 0)
        totals += ((limbs == LIMBS - 1) & (largest >= 0x7F800000)).to(tl.int64)
    tl.store(out + program * LIMBS + limbs, totals)


def sum_squares(x: torch.Tensor) -> torch.Tensor:
    out = x.new_empty((ceil_div(len(x), TILES * TILE), SQUARE_LIMBS), dtype=torch.int64)
    launcher.run(_sum_squares, (len(out),), x, out, len(x), TILE, TILES, SQUARE_BIN, SQUARE_LIMBS)
    return out.sum(0)
