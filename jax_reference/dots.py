"""Dot products in the two arithmetics.

`exact` accumulates in float64 and rounds once. `hopper` is what an H100 computes: the tensor cores' arithmetic for
16-bit and 8-bit inputs, and a chain of FMAs for fp32. The tensor-core rules are those published with MMA-Sim
(Microsoft) and with the MATLAB tensor-core models (North Numerical Computing).
"""

from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from einops import rearrange
from jax import Array, lax
from jax.typing import ArrayLike

from samesum.core.errors import InputError, require_choice
from samesum.core.numerics.formats import ceil_div, finfo
from samesum.jax_reference import ieee
from samesum.jax_reference.arrays import on_cpu

ARITHMETICS = ("exact", "hopper")
COLUMN_TILE = 256  # columns of the result that are computed together, to stay in the cache


class TensorCore(NamedTuple):
    group: int  # products that are added in one step
    aligned_bits: int  # fraction bits kept of each term, below the group's largest exponent
    result_bits: int  # fraction bits kept of the sum


TENSOR_CORES = {
    "bfloat16": TensorCore(16, 25, 23),
    "float16": TensorCore(16, 25, 23),
    "float8_e4m3fn": TensorCore(32, 13, 13),
}
_LEAST_ALIGNMENT = 2.0**-133
_FP32 = finfo("float32")


def _exponent(x: Array, dtype: str) -> Array:
    """2 to the stored exponent: a subnormal has its format's least, and a zero takes no part."""
    power = jnp.clip(ieee.leading_power(x), float(finfo(dtype).smallest_normal), 2.0**127)
    return jnp.where(x == 0, 0.0, power)


def _reciprocal(power: Array) -> Array:
    return ieee.from_bits((2046 << 52) - ieee.to_bits(power))


def _tensor_core_step(acc: Array, a: Array, b: Array, dtype: str) -> Array:
    """acc [M N] plus one group of products of a [G M] and b [G N]."""
    core = TENSOR_CORES[dtype]
    a, b, a_power, b_power = lax.optimization_barrier((a, b, _exponent(a, dtype), _exponent(b, dtype)))
    powers = [a_power[k, :, None] * b_power[k] for k in range(core.group)]
    top = reduce(jnp.maximum, powers, jnp.maximum(_exponent(acc, "float32"), _LEAST_ALIGNMENT))
    unit = top * 2.0**-core.aligned_bits
    scale = _reciprocal(unit)
    terms = [jnp.trunc(a[k, :, None] * b[k] * scale) for k in range(core.group)]
    total = reduce(jnp.add, terms, jnp.trunc(acc * scale)) * unit
    last_bit = jnp.clip(ieee.leading_power(total), float(_FP32.smallest_normal), 2.0**127) * 2.0**-core.result_bits
    total = jnp.trunc(total * _reciprocal(last_bit)) * last_bit
    return jnp.where(jnp.abs(total) > float(_FP32.max), total * jnp.inf, total)


def dot(a: Array, b: Array, dtype: str, arithmetic: str, acc: Array | None = None) -> Array:
    """acc + a b^T as one chain over K, for a [M K] and b [N K] that hold numbers of `dtype`.

    a, acc and the fp32 result [M N] are held in float64. b is too, or is given as the raw bits of `dtype`.
    """

    def wide(x: Array) -> Array:
        return x if x.dtype == jnp.float64 else ieee.widen(lax.bitcast_convert_type(x, dtype))

    if acc is None:
        acc = jnp.zeros((len(a), len(b)))
    if arithmetic == "exact":
        return ieee.positive_zero(ieee.rounded(acc + a @ wide(b).T))

    def step(acc: Array, group: tuple[Array, ...]) -> tuple[Array, None]:
        left, right = group[0], wide(group[1])
        if dtype == "float32":
            return ieee.fma(left.T, right, acc), None
        return _tensor_core_step(acc, left, right, dtype), None

    size = 1 if dtype == "float32" else TENSOR_CORES[dtype].group
    padded = (jnp.pad(x, ((0, 0), (0, -x.shape[1] % size))) for x in (a, b))
    acc, _ = lax.scan(step, acc, tuple(rearrange(x, "row (step k) -> step k row", k=size) for x in padded))
    return ieee.positive_zero(acc)


def dot_with_weight(x: Array, weight: Array, dtype: str, arithmetic: str) -> Array:
    """`dot` for a weight [N K] given as raw bits, a tile of columns at a time."""
    columns = len(weight)
    tile = min(columns, COLUMN_TILE)
    if not (x.size and weight.size):
        return jnp.zeros((len(x), columns))

    def fill(index: Array, out: Array) -> Array:
        first = jnp.minimum(index * tile, columns - tile)  # the last tile overlaps its neighbour
        rows = lax.dynamic_slice_in_dim(weight, first, tile)
        return lax.dynamic_update_slice_in_dim(out, dot(x, rows, dtype, arithmetic), first, axis=1)

    return lax.fori_loop(0, ceil_div(columns, tile), fill, jnp.zeros((len(x), columns)))


@partial(jax.jit, static_argnames="arithmetic")
def _matmul(a: Array, b: Array, arithmetic: str) -> Array:
    return ieee.narrow(dot_with_weight(ieee.widen(a), ieee.raw_bits(b).T, b.dtype.name, arithmetic), "float32")


def matmul(a: ArrayLike, b: ArrayLike, *, arithmetic: str = "hopper") -> Array:
    """[M, K] and [K, N] of one dtype -> float32 [M, N], each element one chain over K."""
    require_choice("arithmetic", arithmetic, ARITHMETICS)
    with ieee.float64_on_cpu():
        left, right = (on_cpu(x, ("float32", *TENSOR_CORES)) for x in (a, b))
        if left.ndim != 2 or right.ndim != 2 or left.shape[1] != right.shape[0]:
            raise InputError(f"cannot multiply {list(left.shape)} by {list(right.shape)}; give [M, K] and [K, N]")
        if left.dtype != right.dtype:
            raise InputError(f"cannot multiply {left.dtype} by {right.dtype}; give both the same dtype")
        return _matmul(left, right, arithmetic)
