"""IEEE fp32 arithmetic, spelled out so that XLA cannot change it.

On a CPU, XLA fuses a*b+c, rewrites divisions, skips 16-bit roundings and flushes fp32 subnormals. So every value is
held in float64, where each fp32 number is normal, and rounded explicitly after each operation. For +, -, *, / and sqrt
of fp32 values, rounding to float64 first never changes the fp32 result.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from samesum.core.numerics.formats import finfo

Value = Array | float
_EXPONENT_FIELD = 0x7FF << 52


@contextmanager
def float64_on_cpu() -> Iterator[None]:
    """Enter 64-bit mode on the CPU, as every eager call does. The caller's JAX settings are restored afterwards."""
    with (
        jax.enable_x64(),
        jax.default_device(jax.devices("cpu")[0]),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        nullcontext() if jax.sharding.get_abstract_mesh().empty else jax.set_mesh(None),
    ):
        yield


def to_bits(x: Array) -> Array:
    """Reinterpret float64 as int64."""
    return lax.bitcast_convert_type(x, jnp.int64)


def from_bits(bits: Array) -> Array:
    """Reinterpret int64 as float64."""
    return lax.bitcast_convert_type(bits, jnp.float64)


def power_of_two(exponent: Array) -> Array:
    """Return 2^exponent as float64, for a whole exponent in float64's normal range."""
    return from_bits((exponent.astype(jnp.int64) + 1023) << 52)


def leading_power(x: Array) -> Array:
    """Return the largest power of two that is at most |x|, or 0 for a zero."""
    return from_bits(to_bits(x) & _EXPONENT_FIELD)


def raw_bits(x: Array) -> Array:
    """Reinterpret floats as unsigned integers. Slice and transpose narrow floats so: XLA would use fp32, slowly."""
    return lax.bitcast_convert_type(x, jnp.dtype(f"uint{8 * x.dtype.itemsize}"))


def widen(x: Array) -> Array:
    """Convert any float format to float64, exactly. A subnormal is computed from its bits, as XLA may flush it."""
    info = finfo(x.dtype.name)
    sign_bit = 1 << (8 * x.dtype.itemsize - 1)
    bits = raw_bits(x).astype(jnp.int64)
    magnitude = bits & (sign_bit - 1)
    subnormal = magnitude.astype(jnp.float64) * float(info.smallest_subnormal)
    subnormal = jnp.where(bits == magnitude, subnormal, -subnormal)
    return jnp.where(magnitude < (1 << info.nmant), subnormal, x.astype(jnp.float64))


def rounded(x: Array, dtype: str = "float32") -> Array:
    """Round to the nearest number of `dtype`, ties to even. The result is still held in float64."""
    info = finfo(dtype)
    step = float(info.smallest_subnormal)
    as_subnormal = lax.round(x * (1 / step), lax.RoundingMethod.TO_NEAREST_EVEN) * step
    as_normal = lax.reduce_precision(x, exponent_bits=11, mantissa_bits=info.nmant)
    nearest = jnp.where(jnp.abs(x) < float(info.smallest_normal), as_subnormal, as_normal)
    return jnp.where(jnp.abs(nearest) > float(info.max), nearest * jnp.inf, nearest)


jitted_rounded = jax.jit(rounded, static_argnames="dtype")


def rounded_normal(x: Array) -> Array:
    """Round to fp32, in its normal range only. XLA's compile time explodes on a long chain of `rounded`."""
    return lax.reduce_precision(x, 11, 23)


def narrow(x: Array, dtype: str) -> Array:
    """Convert float64 that holds numbers of `dtype` to an array of that dtype. A subnormal's bits are computed."""
    info = finfo(dtype)
    width = 8 * np.dtype(dtype).itemsize
    magnitude = (jnp.abs(x) * (1 / float(info.smallest_subnormal))).astype(jnp.int64)
    sign = jnp.signbit(x).astype(jnp.int64) << (width - 1)
    subnormal_bits = (magnitude | sign).astype(jnp.dtype(f"uint{width}"))
    normal_bits = raw_bits(x.astype(jnp.float32).astype(dtype))
    bits = jnp.where(jnp.abs(x) < float(info.smallest_normal), subnormal_bits, normal_bits)
    return lax.bitcast_convert_type(bits, dtype)


def positive_zero(x: Array) -> Array:
    """Turn -0.0 into 0.0, as x + 0.0 does. XLA would drop that add."""
    return jnp.where(x == 0, 0.0, x)


def add(a: Value, b: Value) -> Array:
    return rounded(jnp.add(a, b))


def sub(a: Value, b: Value) -> Array:
    return rounded(jnp.subtract(a, b))


def mul(a: Value, b: Value) -> Array:
    return rounded(jnp.multiply(a, b))


def div(a: Value, b: Value) -> Array:
    # XLA multiplies by the reciprocal of a constant or broadcast divisor, which would break a subnormal tie.
    a, b = lax.optimization_barrier(tuple(jnp.broadcast_arrays(a, b)))
    return rounded(jnp.divide(a, b))


def sqrt(a: Array) -> Array:
    return rounded(jnp.sqrt(a))


def fma(a: Value, b: Value, c: Value) -> Array:
    """Return a*b + c with one rounding to fp32.

    The product is exact in float64. The float64 sum is rounded to odd, so rounding it again to fp32 gives what one
    rounding of the exact sum would.
    """
    product = jnp.multiply(a, b)
    c = lax.optimization_barrier(jnp.asarray(c))  # or XLA folds (x + c) - c to x
    total = product + c
    # Knuth's two-sum gives the exact error of that add.
    from_c = total - product
    error = (product - (total - from_c)) + (c - from_c)
    # To round an inexact sum to odd, truncate it towards zero and set its last bit.
    was_rounded_away = (error < 0) != (total < 0)
    odd = from_bits((to_bits(total) - was_rounded_away) | 1)
    return rounded(jnp.where(jnp.abs(error) > 0, odd, total))
