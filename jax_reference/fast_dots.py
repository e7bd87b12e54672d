"""A tensor core's chains in fp32 and int32, which hold twice as many numbers in a vector as float64 does.

`dots.py` states the arithmetic. This form gives the same bits wherever no step leaves fp32's normal range, and NaN for
every other element; `dots.py` then computes the whole product itself. In that range a product of two 16-bit numbers is
exact in fp32, and so is its scaling by a power of two, unless the result is too small to survive truncation.
"""

from functools import reduce

import jax.numpy as jnp
from jax import Array, lax

from samesum.core.cores import usable_cores
from samesum.core.numerics.arithmetics import TensorCore
from samesum.core.numerics.formats import ceil_div, finfo
from samesum.jax_reference import ieee

_ELEMENTS_FOR_A_CORE = 1 << 15  # of a tile of the result
_COLUMNS_FOR_A_CORE = 1024
_LEAST_TILE = 256
_OPERAND_LIMIT = 50  # the exponent of an operand that is not zero may be this far from 0
_LEAST_ALIGNMENT = -2 * _OPERAND_LIMIT  # no product is smaller, and the last bit that alignment keeps is still normal
_LARGEST_ALIGNMENT = 120  # a group's sum is then still finite
_NO_EXPONENT = -1000  # of a zero: below the least alignment, whatever exponent in range is added
_OUT_OF_RANGE = 2000  # above the largest alignment, whatever exponent is added


def _operand(x: Array, dtype: str) -> tuple[Array, Array]:
    """Return an operand's values in fp32 and the exponents that `dtype` stores, from float64 or from its raw bits."""
    if x.dtype != jnp.float64 and dtype == "bfloat16":  # which is the upper half of an fp32 number
        values = lax.bitcast_convert_type(x.astype(jnp.uint32) << 16, jnp.float32)
        exponents = ((x >> 7) & 0xFF).astype(jnp.int16) - 127
        is_zero = (x & 0x7FFF) == 0
    else:
        wide = x if x.dtype == jnp.float64 else ieee.widen(lax.bitcast_convert_type(x, dtype))
        values = wide.astype(jnp.float32)
        exponents = jnp.maximum(((ieee.to_bits(wide) >> 52).astype(jnp.int16) & 0x7FF) - 1023, finfo(dtype).minexp)
        is_zero = wide == 0
    exponents = jnp.where(jnp.abs(exponents) > _OPERAND_LIMIT, _OUT_OF_RANGE, exponents)
    return values, jnp.where(is_zero, _NO_EXPONENT, exponents)


def _power_of_two(exponent: Array) -> Array:
    """Return 2^exponent as fp32, for an int32 exponent in its normal range."""
    return lax.bitcast_convert_type((exponent + 127) << 23, jnp.float32)


def _step(acc: Array, a: Array, b: Array, dtype: str, core: TensorCore) -> Array:
    """Add one group of products of a [G M] and b [G N] to fp32 acc [M N]. An element that is NaN stays so."""
    (a, a_exponent), (b, b_exponent) = lax.optimization_barrier((_operand(a, dtype), _operand(b, dtype)))
    product_exponents = [a_exponent[k, :, None] + b_exponent[k] for k in range(core.group)]
    acc_exponent = ((lax.bitcast_convert_type(acc, jnp.int32) >> 23) & 0xFF) - 127
    # An acc below the least alignment is a multiple of the last bit that is kept there, so it loses nothing.
    alignment = jnp.maximum(reduce(jnp.maximum, product_exponents), jnp.maximum(acc_exponent, _LEAST_ALIGNMENT))

    # The conversion truncates. Each product is below 2^(aligned_bits + 2) units, so a group of them fits int32.
    to_units = _power_of_two(core.aligned_bits - alignment)
    terms = [(a[k, :, None] * b[k] * to_units).astype(jnp.int32) for k in range(core.group)]
    total = reduce(jnp.add, terms).astype(jnp.float64) + jnp.trunc(acc * to_units).astype(jnp.float64)

    truncated = ieee.from_bits(ieee.to_bits(total) & -(1 << (52 - core.result_bits))).astype(jnp.float32)
    return jnp.where(alignment > _LARGEST_ALIGNMENT, jnp.nan, truncated * _power_of_two(alignment - core.aligned_bits))


def _transposed(group: Array) -> Array:
    """Transpose [N G] in words of 64 bits, because XLA moves one element at a time, whatever its size."""
    if group.dtype == jnp.float64:
        return group.T
    bits = 8 * group.dtype.itemsize
    # Each barrier keeps XLA from repeating the step before it inside a loop that it then cannot vectorise.
    words = lax.bitcast_convert_type(lax.optimization_barrier(group).reshape(len(group), -1, 64 // bits), jnp.uint64)
    words = lax.optimization_barrier(lax.optimization_barrier(words).T.ravel()).reshape(-1, 1, len(group))
    shifts = jnp.arange(0, 64, bits, dtype=jnp.uint64)[:, None]
    return lax.optimization_barrier((words >> shifts).astype(group.dtype)).reshape(-1, len(group))


def _tile(rows: int, columns: int) -> int:
    """Return how many of the result's columns to compute together.

    XLA shares each step between the cores, which pays only if it is long. So the tile grows with their number, as far
    as each core's part of it stays in that core's cache.
    """
    cores = usable_cores()
    widest = min(max(cores * _ELEMENTS_FOR_A_CORE // rows, _LEAST_TILE), cores * _COLUMNS_FOR_A_CORE)
    share = ceil_div(columns, ceil_div(columns, widest))
    # An odd number of cache lines, or a group's rows would evict each other from one set of the cache.
    return min(columns, 32 * (ceil_div(share, 32) | 1))


def product_in_range(x: Array, weight: Array, dtype: str, core: TensorCore, transposed: bool, acc: Array) -> Array:
    """Return acc + x weight^T, for x [M K] and a weight [N K], or [K N] if `transposed`. What is out of range is NaN.

    x, acc and the result are held in float64. The weight is too, or is given as the raw bits of `dtype`.
    """
    rows, columns = acc.shape
    tile = _tile(rows, columns)
    padding = (0, -x.shape[1] % core.group)
    x_groups = jnp.pad(x, ((0, 0), padding)).T.reshape(-1, core.group, rows)
    weight = jnp.pad(weight, (padding, (0, 0)) if transposed else ((0, 0), padding))
    is_too_small = (acc != 0) & (jnp.abs(acc) < 2.0**_LEAST_ALIGNMENT)
    start = jnp.where(is_too_small, jnp.nan, acc).astype(jnp.float32)

    def weight_group(group: Array, first: Array) -> Array:
        """Read [G tile] from the whole weight. A copy of the tile would cost as much as a few rows' products."""
        if transposed:
            return lax.dynamic_slice(weight, (group * core.group, first), (core.group, tile))
        return _transposed(lax.dynamic_slice(weight, (first, group * core.group), (tile, core.group)))

    def fill(index: Array, out: Array) -> Array:
        first = jnp.minimum(index * tile, columns - tile)  # the last tile overlaps its neighbour

        def add_group(group: Array, total: Array) -> Array:
            return _step(total, x_groups[group], weight_group(group, first), dtype, core)

        total = lax.fori_loop(0, len(x_groups), add_group, lax.dynamic_slice_in_dim(start, first, tile, axis=1))
        return lax.dynamic_update_slice_in_dim(out, total, first, axis=1)

    return lax.fori_loop(0, ceil_div(columns, tile), fill, jnp.zeros_like(start)).astype(jnp.float64)
