"""A sum of squares that is exact, and so has no order."""

from collections.abc import Sequence

import torch
from torch import Tensor

from samesum.core.numerics.constants import SQUARE_BIN, SQUARE_LIMBS
from samesum.torch_backend.ops.library import define, triton_form

CHUNK = 1 << 18


def _sum_squares(x: Tensor) -> Tensor:
    limbs = x.new_zeros(SQUARE_LIMBS, dtype=torch.int64)
    for part in x.split(CHUNK):
        bits = (part * part).view(torch.int32).long() & 0x7FFFFFFF
        shift = ((field := bits >> 23) - 1).clamp(min=0)
        terms = (bits - (shift << 23)) << (shift % SQUARE_BIN)
        sums = torch.zeros_like(limbs).index_add_(0, shift // SQUARE_BIN, terms)
        limbs += (sums & 0xFFFFFFFF) + (sums >> 32).roll(32 // SQUARE_BIN)
        limbs[-1] += (field == 0xFF).sum()
    return limbs


# fp32 [n] -> int64 [limbs], which may be added up. See `total_of`.
sum_squares = define(
    "sum_squares(Tensor x) -> Tensor",
    cpu=_sum_squares,
    cuda=triton_form("backward.optimizer", "sum_squares"),
    fake=lambda x: x.new_empty(SQUARE_LIMBS, dtype=torch.int64),
)


def total_of(limbs: Sequence[int]) -> int | None:
    """The sum of the fp32 squares, in units of 2^-149. The last limb counts those that are not finite."""
    return None if limbs[-1] else sum(limb << (SQUARE_BIN * place) for place, limb in enumerate(limbs))
