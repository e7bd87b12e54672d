"""fp32 functions from correctly rounded steps. torch's own fp32 sqrt and `scalar / tensor` are not."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from samesum.core.numerics import ex2
from samesum.core.numerics.constants import EXP2_CUBIC, EXP2_SEXTIC, LN_2, LOG_SERIES, SQRT_2, fp32
from samesum.core.numerics.formats import next_power_of_two

_HALF_A_STEP = 1 << 28  # of fp32, in the bits of a float64


def fma(a: Tensor, b: Tensor, c: Tensor | float) -> Tensor:
    """a*b + c with one rounding, by rounding the float64 sum to odd. A plain number c must be at least |a*b|."""
    product = a.double() * b.double()
    total = product + c
    from_product = total - c
    error = product - from_product
    if isinstance(c, Tensor):
        error += c - (total - from_product)
    odd = (total.view(torch.int64) - (error * total < 0).long()) | 1
    return torch.where(error.abs() > 0, odd.view(torch.float64), total).float()


def _horner(coefficients: Sequence[float], x: Tensor) -> Tensor:
    value = torch.full_like(x, coefficients[0])
    for coefficient in coefficients[1:]:
        value.mul_(x).add_(coefficient)
    return value


def _fused_horner(coefficients: Sequence[float], x: Tensor) -> Tensor:
    """For steps whose results are normal. Rounding twice is then wrong only on an fp32 tie, which is rare."""
    wide = x.double()
    value = wide.new_full((), coefficients[0])
    for coefficient in coefficients[1:]:
        bits = (wide * value).add_(coefficient).view(torch.int64).add_(_HALF_A_STEP)
        rounded = bits & -2 * _HALF_A_STEP
        has_tie = bits.numel() and not bits.sub_(rounded).min()
        value = fma(value, wide, coefficient).double() if has_tie else rounded.view(torch.float64)
    return value.float()


def exp2(x: Tensor, *, cubic: bool = False) -> Tensor:
    x = x.clamp(-127, 127)
    whole = x.round()
    power = ((whole.int() + 127) << 23).view(torch.float32)
    return (_fused_horner(EXP2_CUBIC, x - whole) if cubic else _horner(EXP2_SEXTIC, x - whole)) * power


@cache
def _ex2_tables() -> tuple[Tensor, Tensor]:
    return torch.from_numpy(ex2.ROWS.T.copy()), torch.from_numpy(ex2.cut_square(np.arange(1 << ex2.WITHIN_ROW)))


def instruction_exp2(x: Tensor) -> Tensor:
    """The GPU's own."""
    (c0, c1, c2), squares = (table.to(x.device) for table in _ex2_tables())
    fixed = (x.nan_to_num().clamp_(-127, 128) * 2.0**ex2.FRACTION_BITS).long()
    fixed -= ((fixed < 0) & (fixed & (1 << ex2.FRACTION_BITS) - 1 != 0)).long()
    row, u = fixed >> ex2.WITHIN_ROW & 63, fixed & (1 << ex2.WITHIN_ROW) - 1
    significand = c0.take(row).addcmul_(c1.take(row), u).addcmul_(c2.take(row), squares.take(u)) >> ex2.DROPPED_BITS
    power = (significand + (126 + (fixed >> ex2.FRACTION_BITS) << 23)).int().view(torch.float32)
    return torch.where(x >= -126, power, x.clamp(min=0))


def log(x: Tensor) -> Tensor:
    mantissa, exponent = torch.frexp(x)
    small = 2 * mantissa <= SQRT_2
    mantissa = torch.where(small, 2 * mantissa, mantissa)
    z = (mantissa - 1) / (mantissa + 1)
    return (exponent - small.int()).float() * LN_2 + z * _horner(LOG_SERIES, z * z)


def pairwise_sum(x: Tensor) -> Tensor:
    """[... n] -> [... 1], with neighbours added level by level."""
    x = pad(x, (0, next_power_of_two(x.shape[-1]) - x.shape[-1]))
    while x.shape[-1] > 1:
        x = x[..., 0::2] + x[..., 1::2]
    return x


def inverse_rms(x: Tensor, eps: float) -> Tensor:
    """[... D] fp32 -> [... 1]"""
    width, squares = x.shape[-1], pairwise_sum(x * x)
    root = (squares / torch.full_like(squares, width) + fp32(eps)).double().sqrt().float()
    return torch.ones_like(root) / root
