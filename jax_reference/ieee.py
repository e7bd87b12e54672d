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
    """The context of every eager call. It leaves the caller's JAX settings as they were."""
    with (
        jax.enable_x64(),
        jax.default_device(jax.devices("cpu")[0]),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        nullcontext() if jax.sharding.get_abstract_mesh().empty else jax.set_mesh(None),
    ):
        yield


def to_bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.int64)


def from_bits(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float64)


def power_of_two(exponent: Array) -> Array:
    return from_bits((exponent.astype(jnp.int64) + 1023) << 52)


def leading_power(x: Array) -> Array:
    """The largest power of two that is at most |x|; 0 for a zero."""
    return from_bits(to_bits(x) & _EXPONENT_FIELD)


def raw_bits(x: Array) -> Array:
    """Slice and transpose narrow floats in this form: XLA would do it in fp32, slowly."""
    return lax.bitcast_convert_type(x, jnp.dtype(f"uint{8 * x.dtype.itemsize}"))


def widen(x: Array) -> Array:
    """Any float format to float64, exactly. A subnormal goes through its bits."""
    info, size = finfo(x.dtype.name), 8 * x.dtype.itemsize
    bits = raw_bits(x).astype(jnp.int64)
    magnitude = bits & ((1 << (size - 1)) - 1)
    small = magnitude.astype(jnp.float64) * float(info.smallest_subnormal)
    small = jnp.where(bits == magnitude, small, -small)
    return jnp.where(magnitude < (1 << info.nmant), small, x.astype(jnp.float64))


def rounded(x: Array, dtype: str = "float32") -> Array:
    """The nearest number of `dtype`, ties to even, still held in float64."""
    info = finfo(dtype)
    step = float(info.smallest_subnormal)
    on_grid = lax.round(x * (1 / step), lax.RoundingMethod.TO_NEAREST_EVEN) * step
    y = jnp.where(jnp.abs(x) < float(info.smallest_normal), on_grid, lax.reduce_precision(x, 11, info.nmant))
    return jnp.where(jnp.abs(y) > float(info.max), y * jnp.inf, y)


jitted_rounded = jax.jit(rounded, static_argnames="dtype")


def rounded_normal(x: Array) -> Array:
    """`rounded` to fp32 for the normal range. XLA's compile time explodes on a long chain of the full form."""
    return lax.reduce_precision(x, 11, 23)


def narrow(x: Array, dtype: str) -> Array:
    """float64 that holds numbers of `dtype`, to an array of that dtype."""
    info, size = finfo(dtype), 8 * np.dtype(dtype).itemsize
    unsigned = jnp.dtype(f"uint{size}")
    small = (jnp.abs(x) * (1 / float(info.smallest_subnormal))).astype(jnp.int64)
    small = (small | (jnp.signbit(x).astype(jnp.int64) << (size - 1))).astype(unsigned)
    normal = raw_bits(x.astype(jnp.float32).astype(dtype))
    return lax.bitcast_convert_type(jnp.where(jnp.abs(x) < float(info.smallest_normal), small, normal), dtype)


def positive_zero(x: Array) -> Array:
    """x + 0.0, which XLA would drop."""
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
    """a*b + c with one rounding. The float64 sum is rounded to odd, which keeps the second rounding innocent."""
    product, c = jnp.multiply(a, b), lax.optimization_barrier(jnp.asarray(c))  # or XLA folds (x + c) - c to x
    total = product + c
    from_c = total - product
    error = (product - (total - from_c)) + (c - from_c)
    bits = to_bits(total)
    odd = from_bits((bits - ((error < 0) != (total < 0))) | 1)
    return rounded(jnp.where(jnp.abs(error) > 0, odd, total))
