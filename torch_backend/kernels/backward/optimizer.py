# mypy: disable-error-code="no-untyped-def"
"""AdamW as `Update` spells it out, and the exact sum of a gradient's squares. Neither flushes subnormals."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from samesum.core.numerics.constants import SQUARE_BIN, SQUARE_LIMBS
from samesum.core.numerics.formats import ceil_div
from samesum.torch_backend.kernels import launcher

TILE = 2048  # elements
TILES = 16  # for a program of `sum_squares`


@triton.jit
def _adamw(
    grads,
    masters,
    first_moments,
    second_moments,
    out,
    count,
    clip,
    beta1,
    share1,
    beta2,
    share2,
    correction,
    eps,
    rate,
    decay,
    TILE: tl.constexpr,
):
    """Update a tile of the moments and the master weights. Each operation is rounded to fp32, and none is fused."""
    offsets = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    inside = offsets < count
    grad = tl.load(grads + offsets, inside) * clip
    m = tl.load(first_moments + offsets, inside) * beta1 + grad * share1
    v = tl.load(second_moments + offsets, inside) * beta2 + grad * grad * share2
    decayed = tl.load(masters + offsets, inside) * decay
    master = decayed - tl.div_rn(m, tl.sqrt_rn(v) * correction + eps) * rate
    tl.store(first_moments + offsets, m, inside)
    tl.store(second_moments + offsets, v, inside)
    tl.store(masters + offsets, master, inside)
    tl.store(out + offsets, master, inside)


def adamw(
    grad: torch.Tensor,
    master: torch.Tensor,
    first_moment: torch.Tensor,
    second_moment: torch.Tensor,
    out: torch.Tensor,
    update: Sequence[float],
) -> None:
    """Take one step of AdamW in place, and round the new master weights into `out`.

    All tensors are [n], and all but `out` are fp32. `update` has the fields of an `Update`.
    """
    count = len(grad)
    launcher.run(_adamw, (ceil_div(count, TILE),), grad, master, first_moment, second_moment, out, count, *update, TILE)


@triton.jit
def _sum_squares(x, out, count, TILE: tl.constexpr, TILES: tl.constexpr, BIN: tl.constexpr, LIMBS: tl.constexpr):
    """Round each square to fp32, and add them as integers, which is exact and so has no order.

    A square is its significand times 2^shift, in units of 2^-149. It goes to the limb `shift // BIN`.
    """
    program = tl.program_id(0).to(tl.int64)
    limbs = tl.arange(0, LIMBS)
    totals = tl.zeros((LIMBS,), tl.int64)
    for tile in range(TILES):
        offsets = (program * TILES + tile) * TILE + tl.arange(0, TILE)
        values = tl.load(x + offsets, offsets < count, other=0)
        bits = (values * values).to(tl.int32, bitcast=True) & 0x7FFFFFFF
        shift = tl.maximum((bits >> 23) - 1, 0)
        significands = (bits - (shift << 23)).to(tl.int64)
        terms = significands << (shift % BIN)

        # A tile reaches few of the limbs, so visit only those.
        largest_bits = tl.max(bits)
        first_limb = tl.min(tl.where(bits == 0, 0xFF, shift)) // BIN
        last_limb = tl.maximum((largest_bits >> 23) - 1, 0) // BIN
        for limb in range(first_limb, last_limb + 1):
            total = tl.sum(tl.where(shift // BIN == limb, terms, 0))
            carry = total >> 32  # It moves up, so that sums of many programs' limbs have room.
            low_words = tl.where(limbs == limb, total - (carry << 32), 0)
            totals += low_words + tl.where(limbs == limb + 32 // BIN, carry, 0)
        totals += ((limbs == LIMBS - 1) & (largest_bits >= 0x7F800000)).to(tl.int64)  # an infinity or a NaN
    tl.store(out + program * LIMBS + limbs, totals)


def sum_squares(x: torch.Tensor) -> torch.Tensor:
    """Return the sum of the squares of fp32 `x` [n], as int64 limbs.

    Limb i counts units of 2^(16 i - 149). The last is 0 unless a square is not finite.
    """
    count = len(x)
    programs = ceil_div(count, TILES * TILE)
    out = x.new_empty((programs, SQUARE_LIMBS), dtype=torch.int64)
    launcher.run(_sum_squares, (programs,), x, out, count, TILE, TILES, SQUARE_BIN, SQUARE_LIMBS)
    return out.sum(0)
