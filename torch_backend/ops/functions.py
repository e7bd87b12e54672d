"""fp32 functions that are built from correctly rounded steps, so that every device gives the same bits.

torch's own fp32 sqrt and `scalar / tensor` are not correctly rounded, so these functions avoid them.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from samesum.core.numerics import ex2
from samesum.core.numerics.constants import (
    EXP2_CUBIC,
    EXP2_SEXTIC,
    LN_2,
    LOG2_E,
    LOG_SERIES,
    SOFTPLUS_SERIES,
    SQRT_2,
    fp32,
)
from samesum.core.numerics.formats import next_power_of_two
from samesum.torch_backend.ops import small_functions
from samesum.torch_backend.ops.small_functions import is_small

_HALF_FP32_STEP = 1 << 28  # half of the last place of an fp32 number, in the bits of a float64


def fma(a: Tensor, b: Tensor, c: Tensor | float) -> Tensor:
    """Return a*b + c with one rounding to fp32. If `c` is a plain number, it must be at least |a*b|.

    The product is exact in float64. The sum is rounded to odd there, so rounding it again to fp32 does no harm.
    """
    if is_small(a) and b.dtype == torch.float32 and isinstance(c, Tensor) and is_small(c):
        return small_functions.call(small_functions.fma, a, b, c)
    product = a.double() * b.double()
    total = product + c
    # Two-sum gives the rounding error of `total`. Its second term is zero where c is the larger operand.
    from_product = total - c
    error = product - from_product
    if isinstance(c, Tensor):
        error += c - (total - from_product)
    truncated_bits = total.view(torch.int64) - (error * total < 0).long()
    rounded_to_odd = (truncated_bits | 1).view(torch.float64)
    return torch.where(error.abs() > 0, rounded_to_odd, total).float()


def _horner(coefficients: Sequence[float], x: Tensor) -> Tensor:
    """Evaluate a polynomial from its highest power down, rounding each product and each sum."""
    value = torch.full_like(x, coefficients[0])
    for coefficient in coefficients[1:]:
        value.mul_(x).add_(coefficient)
    return value


def _fused_horner(coefficients: Sequence[float], x: Tensor) -> Tensor:
    """Evaluate a polynomial with the bits of one `fma` for each step. Each step's result must be a normal number.

    Rounding to float64 and then to fp32 is then wrong only on an fp32 tie. Ties are rare, so only a step that has
    one pays for `fma`.
    """
    wide = x.double()
    value = wide.new_full((), coefficients[0])
    for coefficient in coefficients[1:]:
        bits = (wide * value).add_(coefficient).view(torch.int64).add_(_HALF_FP32_STEP)
        rounded = bits & (-2 * _HALF_FP32_STEP)
        has_tie = bits.numel() and not bits.sub_(rounded).min()
        value = fma(value, wide, coefficient).double() if has_tie else rounded.view(torch.float64)
    return value.float()


def exp2(x: Tensor, *, cubic: bool = False) -> Tensor:
    """Return 2^x as a power of two times a polynomial of degree 6, or with `cubic` a fused one of degree 3.

    x is clamped to [-127, 127], and the result is 0 where it rounds to -127.
    """
    if not cubic and is_small(x):
        return small_functions.call(small_functions.exp2, x)
    x = x.clamp(-127, 127)
    whole = x.round()
    fraction = x - whole
    power_of_two = ((whole.int() + 127) << 23).view(torch.float32)
    polynomial = _fused_horner(EXP2_CUBIC, fraction) if cubic else _horner(EXP2_SEXTIC, fraction)
    return polynomial * power_of_two


def sigmoid(x: Tensor) -> Tensor:
    """Return 1 / (1 + e^-x) in fp32."""
    wide = x.float()
    return torch.ones_like(wide) / (1 + exp2(wide * -LOG2_E))


@cache
def _ex2_tables() -> tuple[Tensor, Tensor]:
    """Return the coefficients [3 64] of the instruction's quadratics, and the square of each offset within a row."""
    coefficients = torch.from_numpy(ex2.ROWS.T.copy())
    squares = torch.from_numpy(ex2.cut_square(np.arange(1 << ex2.WITHIN_ROW)))
    return coefficients, squares


def instruction_exp2(x: Tensor) -> Tensor:
    """Return 2^x with the bits of the GPU's `ex2.approx.ftz.f32`, which `core.numerics.ex2` describes."""
    if is_small(x):
        return small_functions.call(small_functions.instruction_exp2, x)
    coefficients, squares = (table.to(x.device) for table in _ex2_tables())
    constant, linear, quadratic = coefficients

    fixed_point = (x.nan_to_num().clamp_(-127, 128) * 2.0**ex2.FRACTION_BITS).long()
    has_fraction = (fixed_point & ((1 << ex2.FRACTION_BITS) - 1)) != 0
    fixed_point -= ((fixed_point < 0) & has_fraction).long()  # a negative fraction is taken in ones' complement
    whole = fixed_point >> ex2.FRACTION_BITS
    row = (fixed_point >> ex2.WITHIN_ROW) & 63
    offset = fixed_point & ((1 << ex2.WITHIN_ROW) - 1)

    significand = constant.take(row)
    significand.addcmul_(linear.take(row), offset)
    significand.addcmul_(quadratic.take(row), squares.take(offset))
    significand >>= ex2.DROPPED_BITS
    # The significand's leading one completes the exponent's bias of 127.
    power = (significand + ((126 + whole) << 23)).int().view(torch.float32)
    return torch.where(x >= -126, power, x.clamp(min=0))  # subnormal results become 0, and NaN stays NaN


def log(x: Tensor) -> Tensor:
    """Return the natural logarithm of positive numbers, from a series in a mantissa between sqrt(1/2) and sqrt(2)."""
    mantissa, exponent = torch.frexp(x)
    is_small = 2 * mantissa <= SQRT_2
    mantissa = torch.where(is_small, 2 * mantissa, mantissa)
    exponent = exponent - is_small.int()
    z = (mantissa - 1) / (mantissa + 1)
    return exponent.float() * LN_2 + z * _horner(LOG_SERIES, z * z)


def softplus(x: Tensor) -> Tensor:
    """Return log(1 + e^x), as max(x, 0) + 2 atanh z, where z = e^-|x| / (e^-|x| + 2)."""
    small = exp2(x.abs() * -LOG2_E)
    z = small / (small + 2)
    return x.clamp(min=0) + z * _horner(SOFTPLUS_SERIES, z * z)


def pairwise_sum(x: Tensor) -> Tensor:
    """Pad the last dimension with zeros to a power of two, and add neighbours level by level: [... n] -> [... 1]."""
    x = pad(x, (0, next_power_of_two(x.shape[-1]) - x.shape[-1]))
    while x.shape[-1] > 1:
        x = x[..., 0::2] + x[..., 1::2]
    return x


def inverse_rms(x: Tensor, eps: float) -> Tensor:
    """Return 1 / sqrt(mean(x^2) + eps), with the squares summed pairwise: fp32 [... D] -> [... 1]."""
    if is_small(x):
        return small_functions.call(small_functions.inverse_rms, x, eps)
    sum_of_squares = pairwise_sum(x * x)
    mean_square = sum_of_squares / torch.full_like(sum_of_squares, x.shape[-1])
    rms = (mean_square + fp32(eps)).double().sqrt().float()
    return torch.ones_like(rms) / rms
