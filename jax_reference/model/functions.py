"""2^x and log x in fp32, from the constants in `core`, and the sum of a row."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from samesum.core.numerics import ex2
from samesum.core.numerics.constants import EXP2_CUBIC, EXP2_SEXTIC, LN_2, LOG_SERIES, SQRT_2
from samesum.core.numerics.formats import next_power_of_two
from samesum.jax_reference import ieee
from samesum.jax_reference.ieee import add, div, fma, mul, rounded_normal, sub


def _horner(coefficients: Sequence[float], x: Array, *, fused: bool = False) -> Array:
    """For |x| < 1. A subnormal product vanishes beside the next coefficient, so it needs no care."""
    value = jnp.full_like(x, coefficients[0])
    for coefficient in coefficients[1:]:
        value = fma(value, x, coefficient) if fused else rounded_normal(rounded_normal(value * x) + coefficient)
    return value


def exp2(x: Array, *, cubic: bool = False) -> Array:
    """0 below -126.5, and 2^127 above 127. The cubic uses FMAs, and the sextic rounds each product."""
    x = jnp.clip(x, -127, 127)
    whole = jnp.round(x)
    fraction = _horner(EXP2_CUBIC if cubic else EXP2_SEXTIC, x - whole, fused=cubic)
    return mul(fraction, jnp.where(whole == -127, 0.0, ieee.power_of_two(whole)))


def instruction_exp2(x: Array) -> Array:
    """The GPU's own."""
    fixed = (jnp.minimum(jnp.abs(x), 256) * 2.0**ex2.FRACTION_BITS).astype(jnp.int64)
    fixed = jnp.where(x < 0, -fixed - (fixed % (1 << ex2.FRACTION_BITS) != 0), fixed)
    row, u = jnp.asarray(ex2.ROWS)[fixed >> ex2.WITHIN_ROW & 63], fixed % (1 << ex2.WITHIN_ROW)
    significand = row[..., 0] + row[..., 1] * u + row[..., 2] * ex2.cut_square(u.astype(jnp.int32)) >> ex2.DROPPED_BITS
    power = significand.astype(jnp.float64) * ieee.power_of_two((fixed >> ex2.FRACTION_BITS) - 23)
    return jnp.where(x < -126, 0.0, jnp.where(x < 128, power, x * jnp.inf))


def log(x: Array) -> Array:
    """For normal, positive x."""
    exponent = (ieee.to_bits(x) >> 52) - 1023
    exponent += x * ieee.power_of_two(-exponent) > SQRT_2
    mantissa = x * ieee.power_of_two(-exponent)
    z = div(sub(mantissa, 1.0), add(mantissa, 1.0))
    return add(mul(exponent.astype(jnp.float64), LN_2), mul(z, _horner(LOG_SERIES, mul(z, z))))


def pairwise_sum(x: Array) -> Array:
    """[... n] -> [... 1]. The terms are padded to a power of two, and neighbours added level by level."""
    x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, next_power_of_two(x.shape[-1]) - x.shape[-1])])
    while x.shape[-1] > 1:
        pairs = lax.optimization_barrier(x).reshape(*x.shape[:-1], x.shape[-1] // 2, 2)
        x = add(pairs[..., 0], pairs[..., 1])
    return x
