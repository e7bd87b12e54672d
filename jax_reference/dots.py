"""Dot products in the two arithmetics.

`exact` accumulates in float64 and rounds once. `hopper` is what an H100 computes: the tensor cores' arithmetic for
16-bit and 8-bit inputs, and a chain of FMAs for fp32. The tensor-core rules are those published with MMA-Sim
(Microsoft) and with the MATLAB tensor-core models (North Numerical Computing).
"""

from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from samesum.core.errors import InputError, require_choice
from samesum.core.numerics.formats import ceil_div, finfo
from samesum.jax_reference import ieee
from samesum.jax_reference.arrays import on_cpu
from samesum.jax_reference.gradients import without_backward

ARITHMETICS = ("exact", "hopper")
COLUMN_TILE = 256  # columns of the result that are computed together, to stay in the cache
# XLA shares each tensor-core step between threads, which pays only if the step is long.
TENSOR_CORE_TILE = 2048
WIDE_VECTORS = {"xla_cpu_prefer_vector_width": 512}  # where the CPU has them; XLA stops at 256 bits by itself


class TensorCore(NamedTuple):
    group: int  # products that are added in one step
    aligned_bits: int  # fraction bits kept of each term, below the group's largest exponent
    result_bits: int  # fraction bits kept of the sum


TENSOR_CORES = {
    "bfloat16": TensorCore(16, 25, 23),
    "float16": TensorCore(16, 25, 23),
    "float8_e4m3fn": TensorCore(32, 13, 13),
}
DOT_DTYPES = ("float32", *TENSOR_CORES)
_LEAST_ALIGNMENT = -133
_NO_EXPONENT = -1000  # below the least alignment, whatever exponent is added
_FP32 = finfo("float32")


def _exponent(x: Array, dtype: str) -> Array:
    """The stored exponent: a subnormal has its format's least, and a zero takes no part."""
    field = (ieee.to_bits(x) >> 52).astype(jnp.int16) & 0x7FF  # a maximum of int16 is far cheaper than one of floats
    return jnp.where(x == 0, _NO_EXPONENT, jnp.clip(field - 1023, finfo(dtype).minexp, 127))


def _reciprocal(power: Array) -> Array:
    return ieee.from_bits((2046 << 52) - ieee.to_bits(power))


def _tensor_core_step(acc: Array, a: Array, b: Array, dtype: str) -> Array:
    """acc [M N] plus one group of products of a [G M] and b [G N]."""
    core = TENSOR_CORES[dtype]
    a, b, a_exponent, b_exponent = lax.optimization_barrier((a, b, _exponent(a, dtype), _exponent(b, dtype)))
    exponents = [a_exponent[k, :, None] + b_exponent[k] for k in range(core.group)]
    top = reduce(jnp.maximum, exponents, jnp.maximum(_exponent(acc, "float32"), _LEAST_ALIGNMENT))
    unit = ieee.power_of_two(top - core.aligned_bits)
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
    padded = (jnp.pad(x.T, ((0, -x.shape[1] % size), (0, 0))) for x in (a, b))
    acc, _ = lax.scan(step, acc, tuple(x.reshape(-1, size, x.shape[1]) for x in padded))
    return ieee.positive_zero(acc)


def _tile(columns: int, dtype: str, arithmetic: str) -> int:
    if arithmetic == "exact" or dtype not in TENSOR_CORES:
        return min(columns, COLUMN_TILE)
    share = ceil_div(columns, ceil_div(columns, TENSOR_CORE_TILE))
    # An odd number of cache lines, or a group's rows would evict each other from one set of the cache.
    return min(columns, 8 * (ceil_div(share, 8) | 1))


def dot_with_weight(x: Array, weight: Array, dtype: str, arithmetic: str, transposed: bool = False) -> Array:
    """`dot` for a weight [N K], or [K N] if `transposed`, given as raw bits, a tile of columns at a time."""
    axis = int(transposed)
    columns = weight.shape[axis]
    if not (x.size and weight.size):
        return jnp.zeros((len(x), columns))
    tile = _tile(columns, dtype, arithmetic)

    def fill(index: Array, out: Array) -> Array:
        first = jnp.minimum(index * tile, columns - tile)  # the last tile overlaps its neighbour
        rows = jnp.moveaxis(lax.dynamic_slice_in_dim(weight, first, tile, axis), axis, 0)
        return lax.dynamic_update_slice_in_dim(out, dot(x, rows, dtype, arithmetic), first, axis=1)

    return lax.fori_loop(0, ceil_div(columns, tile), fill, jnp.zeros((len(x), columns)))


def _matmul(a: Array, b_bits: Array, arithmetic: str) -> Array:
    x, dtype = ieee.widen(a), a.dtype.name
    if arithmetic == "exact":  # in the layout of the model's weights, on which the order of a float64 sum may depend
        return ieee.narrow(dot_with_weight(x, b_bits.T, dtype, arithmetic), "float32")
    return ieee.narrow(dot_with_weight(x, b_bits, dtype, arithmetic, transposed=True), "float32")


_wide_matmul = jax.jit(_matmul, static_argnames="arithmetic", compiler_options=WIDE_VECTORS)
_nested_matmul = jax.jit(_matmul, static_argnames="arithmetic")  # inside a caller's jit, JAX refuses options


@without_backward
def matmul(a: ArrayLike, b: ArrayLike, *, arithmetic: str = "hopper") -> Array:
    """[M, K] and [K, N] of one dtype -> float32 [M, N], each element one chain over K."""
    require_choice("arithmetic", arithmetic, ARITHMETICS)
    with ieee.float64_on_cpu():
        left, right = on_cpu(a, DOT_DTYPES), b if isinstance(b, Array) else np.asarray(b)
        require_choice("dtype", right.dtype.name, DOT_DTYPES)
        if left.ndim != 2 or right.ndim != 2 or left.shape[1] != right.shape[0]:
            raise InputError(f"cannot multiply {list(left.shape)} by {list(right.shape)}; give [M, K] and [K, N]")
        if left.dtype != right.dtype:
            raise InputError(f"cannot multiply {left.dtype} by {right.dtype}; give both the same dtype")
        bits = f"uint{8 * right.dtype.itemsize}"  # a view in NumPy, where XLA would copy the matrix
        operands = left, on_cpu(right.view(bits), [bits])
        traced = any(isinstance(x, jax.core.Tracer) for x in operands)
        return (_nested_matmul if traced else _wide_matmul)(*operands, arithmetic)
