"""Sums fp32 squares exactly, so that the order of the sum does not matter.

The sum is a long integer in units of 2^-149, the least fp32 number. It is held in int64 limbs, of which limb i is worth
2^(SQUARE_BIN * i) units. The last limb instead counts the squares that are not finite.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from samesum.core.numerics.constants import SQUARE_BIN, SQUARE_LIMBS
from samesum.torch_backend.ops.library import define, triton_form

CHUNK = 1 << 18  # the CPU takes this many elements at a time


def on_cpu(x: Tensor) -> Tensor:
    """Compute `sum_squares`, a chunk at a time."""
    limbs = x.new_zeros(SQUARE_LIMBS, dtype=torch.int64)
    for chunk in x.split(CHUNK):
        bits = (chunk * chunk).view(torch.int32).long() & 0x7FFFFFFF
        exponent_field = bits >> 23
        # Each square is `significand << shift` units, whether it is normal or subnormal.
        shift = (exponent_field - 1).clamp(min=0)
        significand = bits - (shift << 23)
        sums = torch.zeros_like(limbs).index_add_(0, shift // SQUARE_BIN, significand << (shift % SQUARE_BIN))
        # The upper half of each sum is carried to a higher limb, so that the limbs have room for many more.
        carries = (sums >> 32).roll(32 // SQUARE_BIN)
        limbs += (sums & 0xFFFFFFFF) + carries
        limbs[-1] += (exponent_field == 0xFF).sum()
    return limbs


def _fake(x: Tensor) -> Tensor:
    return x.new_empty(SQUARE_LIMBS, dtype=torch.int64)


# Rounds each square to fp32, and returns their exact sum: fp32 [n] -> int64 [SQUARE_LIMBS].
# The results of several calls may be added up, before `total_of` reads them.
sum_squares = define(
    "sum_squares(Tensor x) -> Tensor",
    cpu=on_cpu,
    cuda=triton_form("backward.optimizer", "sum_squares"),
    fake=_fake,
)


def total_of(limbs: Sequence[int]) -> int | None:
    """Return the sum that the limbs hold, in units of 2^-149, or None if a square was not finite."""
    if limbs[-1]:
        return None
    return sum(limb << (SQUARE_BIN * place) for place, limb in enumerate(limbs))
