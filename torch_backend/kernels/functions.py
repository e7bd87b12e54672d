# mypy: disable-error-code="no-untyped-def"
"""The maths that kernels share. Every fp32 operation here is correctly rounded, so that a CPU can repeat it."""

import triton
import triton.language as tl

from samesum.core.numerics import constants

LOG2_E = tl.constexpr(constants.LOG2_E)
_LN_2 = tl.constexpr(constants.LN_2)
_SQRT_2 = tl.constexpr(constants.SQRT_2)
_EXP2_CUBIC = tl.constexpr(constants.EXP2_CUBIC)
_EXP2_SEXTIC = tl.constexpr(constants.EXP2_SEXTIC)
_LOG_SERIES = tl.constexpr(constants.LOG_SERIES)
_SOFTPLUS_SERIES = tl.constexpr(constants.SOFTPLUS_SERIES)
_ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it leaves the nearest integer in the low bits


@triton.jit
def negative_zero():
    """Return -0.0, which changes no sum. Triton would turn that literal into +0.0."""
    return tl.full([], 1 << 31, tl.uint32).to(tl.float32, bitcast=True)


@triton.jit
def _horner(x, COEFFICIENTS: tl.constexpr, FUSED: tl.constexpr):
    """Evaluate a polynomial from its highest coefficient down, with FMAs if `FUSED`."""
    value = COEFFICIENTS[0]
    for i in tl.static_range(1, len(COEFFICIENTS)):
        value = tl.fma(value, x, COEFFICIENTS[i]) if FUSED else value * x + COEFFICIENTS[i]
    return value


@triton.jit
def exp2(x, CUBIC: tl.constexpr):
    """Compute 2^x with a polynomial. The result is 0 below -126.5, and 2^127 above 127.

    The cubic polynomial uses FMAs, and the sextic one rounds each product.
    """
    return decay(tl.minimum(x, 127.0, tl.PropagateNan.ALL), CUBIC)


@triton.jit
def decay(x, CUBIC: tl.constexpr):
    """Compute `exp2` for an x that cannot be above 127."""
    x = tl.maximum(x, -127.0, tl.PropagateNan.ALL)
    shifted = x + _ROUNDER
    fraction = x - (shifted - _ROUNDER)  # from -0.5 to 0.5
    power_of_two = ((shifted.to(tl.int32, bitcast=True) + 127) << 23).to(tl.float32, bitcast=True)
    polynomial = _horner(fraction, _EXP2_CUBIC, FUSED=True) if CUBIC else _horner(fraction, _EXP2_SEXTIC, FUSED=False)
    return polynomial * power_of_two


@triton.jit
def sigmoid(x):
    """Compute 1 / (1 + e^-x) in fp32."""
    return tl.div_rn(1.0, 1.0 + exp2(x.to(tl.float32) * -LOG2_E, CUBIC=False))


@triton.jit
def log(x):
    """Compute the natural logarithm of a normal, positive x, from its exponent and a series in its mantissa."""
    bits = x.to(tl.int32, bitcast=True)
    mantissa = ((bits & 0x7FFFFF) | 0x3F800000).to(tl.float32, bitcast=True)
    exponent = (bits >> 23) - 127 + (mantissa > _SQRT_2).to(tl.int32)
    mantissa = tl.where(mantissa > _SQRT_2, mantissa * 0.5, mantissa)
    z = tl.div_rn(mantissa - 1.0, mantissa + 1.0)
    return exponent.to(tl.float32) * _LN_2 + z * _horner(z * z, _LOG_SERIES, FUSED=False)


@triton.jit
def softplus(x):
    """Compute log(1 + e^x), as max(x, 0) + 2 atanh z, where z = e^-|x| / (e^-|x| + 2)."""
    small = decay(tl.abs(x) * -LOG2_E, CUBIC=False)
    z = tl.div_rn(small, small + 2.0)
    return tl.maximum(x, 0.0) + z * _horner(z * z, _SOFTPLUS_SERIES, FUSED=False)


@triton.jit
def pairwise_sum(x):
    """Sum each row by adding neighbours, level by level: [rows 2^k] -> [rows 1].

    The order of `tl.sum` over a whole row would depend on the launch's shape.
    """
    for _ in tl.static_range(16):
        if x.shape[1] > 1:
            x = tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)), axis=2)
    return x


@triton.jit
def inverse_root_of_mean(total, width, eps):
    """Compute 1 / sqrt(total / width + eps), with a rounding after each step."""
    return tl.div_rn(1.0, tl.sqrt_rn(tl.div_rn(total, tl.cast(width, tl.float32)) + eps))


@triton.jit
def inverse_rms(x, width, eps):
    """Return 1 / RMS [rows 1] of fp32 rows [rows 2^k] that are zero past `width`. The squares are summed pairwise."""
    return inverse_root_of_mean(pairwise_sum(x * x), width, eps)


@triton.jit
def pick(values, index):
    """Return `values[index]` from a tuple, for an index, or a tensor of them, that is known only at run time."""
    chosen = tl.where(index == 0, values[0], values[1])
    for other in tl.static_range(2, len(values)):
        chosen = tl.where(index == other, values[other], chosen)
    return chosen
