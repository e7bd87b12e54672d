"""2^x, log x and the functions made of them in fp32, from the constants in `core`, and the sum of a row."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from samesum.core.numerics import ex2
from samesum.core.numerics.constants import EXP2_CUBIC, EXP2_SEXTIC, LN_2, LOG2_E, LOG_SERIES, SOFTPLUS_SERIES, SQRT_2
from samesum.core.numerics.formats import next_power_of_two
from samesum.jax_reference import ieee
from samesum.jax_reference.ieee import add, div, fma, mul, rounded_normal, sub


def _horner(coefficients: Sequence[float], x: Array, *, fused: bool = False) -> Array:
    """Evaluate a polynomial at |x| < 1 by Horner's rule, with an FMA for each step if `fused`.

    A subnormal product vanishes beside the next coefficient, so it needs no care.
    """
    value = jnp.full_like(x, coefficients[0])
    for coefficient in coefficients[1:]:
        if fused:
            value = fma(value, x, coefficient)
        else:
            product = rounded_normal(value * x)
            value = rounded_normal(product + coefficient)
    return value


def exp2(x: Array, *, cubic: bool = False) -> Array:
    """Return 2^x in fp32, as 2^round(x) times a polynomial of the rest. It is 0 below -126.5, and 2^127 above 127.

    The cubic uses FMAs. The default polynomial, of degree six, rounds each product.
    """
    x = jnp.clip(x, -127, 127)
    whole = jnp.round(x)
    fraction = _horner(EXP2_CUBIC if cubic else EXP2_SEXTIC, x - whole, fused=cubic)
    return mul(fraction, jnp.where(whole == -127, 0.0, ieee.power_of_two(whole)))


def instruction_exp2(x: Array) -> Array:
    """Return 2^x as the GPU's instruction `ex2.approx.ftz.f32` gives it: a quadratic from a table, in integers."""
    # x becomes a fixed-point number. A negative one that has a fraction is one unit lower than its plain negation.
    magnitude = (jnp.minimum(jnp.abs(x), 256) * 2.0**ex2.FRACTION_BITS).astype(jnp.int64)
    has_fraction = magnitude % (1 << ex2.FRACTION_BITS) != 0
    fixed = jnp.where(x < 0, -magnitude - has_fraction, magnitude)

    # The fraction's top six bits choose the coefficients, and the other bits are the quadratic's argument.
    row = jnp.asarray(ex2.ROWS)[(fixed >> ex2.WITHIN_ROW) & 63]
    offset = fixed % (1 << ex2.WITHIN_ROW)
    quadratic = row[..., 0] + row[..., 1] * offset + row[..., 2] * ex2.cut_square(offset.astype(jnp.int32))
    significand = quadratic >> ex2.DROPPED_BITS

    whole = fixed >> ex2.FRACTION_BITS
    power = significand.astype(jnp.float64) * ieee.power_of_two(whole - 23)
    return jnp.where(x < -126, 0.0, jnp.where(x < 128, power, x * jnp.inf))


def log(x: Array) -> Array:
    """Return the natural logarithm of a normal, positive x, in fp32.

    With x = m 2^e and m between sqrt(1/2) and sqrt(2), it is e ln 2 + 2 atanh z, where z = (m - 1) / (m + 1).
    """
    exponent = (ieee.to_bits(x) >> 52) - 1023
    exponent += x * ieee.power_of_two(-exponent) > SQRT_2
    mantissa = x * ieee.power_of_two(-exponent)
    z = div(sub(mantissa, 1.0), add(mantissa, 1.0))
    log_mantissa = mul(z, _horner(LOG_SERIES, mul(z, z)))
    return add(mul(exponent.astype(jnp.float64), LN_2), log_mantissa)


def exp(x: Array) -> Array:
    """Return e^x in fp32, as 2^(x log2 e)."""
    return exp2(mul(x, LOG2_E))


def sigmoid(x: Array) -> Array:
    """Return 1 / (1 + e^-x) in fp32."""
    return div(1.0, add(1.0, exp(-x)))


def softplus(x: Array) -> Array:
    """Return log(1 + e^x) in fp32, as max(x, 0) + 2 atanh z, where z = e^-|x| / (e^-|x| + 2)."""
    small = exp(-jnp.abs(x))
    z = div(small, add(small, 2.0))
    return add(jnp.maximum(x, 0.0), mul(z, _horner(SOFTPLUS_SERIES, mul(z, z))))


def pairwise_sum(x: Array) -> Array:
    """Sum [... n] -> [... 1] in fp32: pad with zeros to a power of two, then add neighbours level by level."""
    x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, next_power_of_two(x.shape[-1]) - x.shape[-1])])
    while x.shape[-1] > 1:
        pairs = lax.optimization_barrier(x).reshape(*x.shape[:-1], x.shape[-1] // 2, 2)
        x = add(pairs[..., 0], pairs[..., 1])
    return x
