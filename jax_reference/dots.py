"""Dot products in each of `core`'s arithmetics. `dot` states them, and `fast_dots.py` has a faster form of some."""

from collections.abc import Callable
from functools import partial, reduce, wraps

import jax
import jax.numpy as jnp
from jax import Array, lax

from samesum.core.numerics.arithmetics import EXACT, TENSOR_CORES, TensorCore, require_arithmetic
from samesum.core.numerics.formats import ceil_div, finfo
from samesum.jax_reference import ieee
from samesum.jax_reference.fast_dots import product_in_range
from samesum.jax_reference.staging import is_staging

COLUMN_TILE = 256  # columns of the result that are computed together, to stay in the cache
# XLA shares each tensor-core step between threads, which pays only if the step is long.
TENSOR_CORE_TILE = 2048
FAST_FORM_FROM = 1 << 24  # multiply-adds. A smaller product would not repay the time to compile a second form.
_WIDE_VECTORS = {"xla_cpu_prefer_vector_width": 512}  # where the CPU has them; XLA stops at 256 bits by itself
_NO_EXPONENT = -1000  # below the least alignment, whatever exponent is added
_FP32 = finfo("float32")


def _exponent(x: Array, dtype: str) -> Array:
    """Return the exponent that `dtype` stores for x. A subnormal has the format's least, and a zero never counts."""
    field = (ieee.to_bits(x) >> 52).astype(jnp.int16) & 0x7FF  # a maximum of int16 is far cheaper than one of floats
    return jnp.where(x == 0, _NO_EXPONENT, jnp.clip(field - 1023, finfo(dtype).minexp, 127))


def _reciprocal(power: Array) -> Array:
    """Return 1 / power for a power of two, by negating its exponent."""
    return ieee.from_bits((2046 << 52) - ieee.to_bits(power))


def _tensor_core_step(acc: Array, a: Array, b: Array, dtype: str, core: TensorCore) -> Array:
    """Add one group of products of a [G M] and b [G N] to acc [M N], as a tensor core does.

    The products and acc are aligned to the largest exponent among them, truncated, and added exactly. The sum is then
    truncated to the result's precision. Nothing is rounded to nearest.
    """
    a, b, a_exponent, b_exponent = lax.optimization_barrier((a, b, _exponent(a, dtype), _exponent(b, dtype)))
    product_exponents = [a_exponent[k, :, None] + b_exponent[k] for k in range(core.group)]
    acc_exponent = jnp.maximum(_exponent(acc, "float32"), core.least_exponent)
    largest_exponent = reduce(jnp.maximum, product_exponents, acc_exponent)

    unit = ieee.power_of_two(largest_exponent - core.aligned_bits)  # the last bit that alignment keeps
    to_units = _reciprocal(unit)
    terms = [jnp.trunc(a[k, :, None] * b[k] * to_units) for k in range(core.group)]
    total = reduce(jnp.add, terms, jnp.trunc(acc * to_units)) * unit

    leading_bit = jnp.clip(ieee.leading_power(total), float(_FP32.smallest_normal), 2.0**127)
    last_bit = leading_bit * 2.0**-core.result_bits
    total = jnp.trunc(total * _reciprocal(last_bit)) * last_bit
    return jnp.where(jnp.abs(total) > float(_FP32.max), total * jnp.inf, total)


def dot(a: Array, b: Array, dtype: str, arithmetic: str, acc: Array | None = None) -> Array:
    """Return acc + a b^T, each element one chain over K, for a [M K] and b [N K] that hold numbers of `dtype`.

    a, acc and the fp32 result [M N] are held in float64. b is too, or is given as the raw bits of `dtype`.

    The `exact` arithmetic sums in float64 and rounds once. Otherwise the chain goes through K from the start: in
    float32 with an FMA for each product, and in narrower dtypes with a tensor-core step for each group of products.
    """

    def wide(x: Array) -> Array:
        return x if x.dtype == jnp.float64 else ieee.widen(lax.bitcast_convert_type(x, dtype))

    require_arithmetic(arithmetic, dtype)
    if acc is None:
        acc = jnp.zeros((len(a), len(b)))
    if arithmetic == EXACT:
        return ieee.positive_zero(ieee.rounded(acc + a @ wide(b).T))
    group_size = 1 if dtype == "float32" else TENSOR_CORES[arithmetic][dtype].group

    def in_groups(x: Array) -> Array:
        """Cut [rows K] into [K/G G rows], padded with zeros."""
        padded = jnp.pad(x.T, ((0, -x.shape[1] % group_size), (0, 0)))
        return padded.reshape(-1, group_size, len(x))

    def step(acc: Array, group: tuple[Array, Array]) -> tuple[Array, None]:
        a_group, b_group = group
        b_group = wide(b_group)
        if dtype == "float32":
            return ieee.fma(a_group.T, b_group, acc), None
        return _tensor_core_step(acc, a_group, b_group, dtype, TENSOR_CORES[arithmetic][dtype]), None

    acc, _ = lax.scan(step, acc, (in_groups(a), in_groups(b)))
    return ieee.positive_zero(acc)


def _tile(columns: int, dtype: str, arithmetic: str) -> int:
    """Return how many of the result's columns to compute together."""
    if arithmetic == EXACT or dtype == "float32":
        return min(columns, COLUMN_TILE)
    share = ceil_div(columns, ceil_div(columns, TENSOR_CORE_TILE))
    # An odd number of cache lines, or a group's rows would evict each other from one set of the cache.
    return min(columns, 8 * (ceil_div(share, 8) | 1))


def plain_dot_with_weight(
    x: Array, weight: Array, dtype: str, arithmetic: str, transposed: bool = False, acc: Array | None = None
) -> Array:
    """Compute `dot` a tile of columns at a time, for the raw bits of a weight [N K], or [K N] if `transposed`."""
    axis = int(transposed)
    columns = weight.shape[axis]
    zeros = jnp.zeros((len(x), columns))
    if not (x.size and weight.size):
        return zeros if acc is None else ieee.positive_zero(acc)
    tile = _tile(columns, dtype, arithmetic)

    def fill(index: Array, out: Array) -> Array:
        first = jnp.minimum(index * tile, columns - tile)  # the last tile overlaps its neighbour
        rows = jnp.moveaxis(lax.dynamic_slice_in_dim(weight, first, tile, axis), axis, 0)
        tile_acc = None if acc is None else lax.dynamic_slice_in_dim(acc, first, tile, 1)
        return lax.dynamic_update_slice_in_dim(out, dot(x, rows, dtype, arithmetic, tile_acc), first, axis=1)

    return lax.fori_loop(0, ceil_div(columns, tile), fill, zeros)


def _replaced_if(condition: Array, value: Array, compute: Callable[[], Array]) -> Array:
    """Return `compute()` if the condition holds, and else `value`. Under `vmap`, `lax.cond` would always compute."""
    _, result = lax.while_loop(lambda state: state[0], lambda _: (jnp.array(False), compute()), (condition, value))
    return result


def dot_with_weight(
    x: Array, weight: Array, dtype: str, arithmetic: str, transposed: bool = False, acc: Array | None = None
) -> Array:
    """Return the bits of `plain_dot_with_weight`. A large product on tensor cores first tries the fast form."""
    require_arithmetic(arithmetic, dtype)
    plain = partial(plain_dot_with_weight, x, weight, dtype, arithmetic, transposed, acc)
    if arithmetic == EXACT or dtype == "float32" or len(x) * weight.size < FAST_FORM_FROM:
        return plain()
    start = jnp.zeros((len(x), weight.shape[int(transposed)])) if acc is None else acc
    fast = product_in_range(x, weight, dtype, TENSOR_CORES[arithmetic][dtype], transposed, start)
    return _replaced_if(jnp.isnan(fast).any(), ieee.positive_zero(fast), plain)


def with_wide_vectors(*static: str) -> Callable[[Callable[..., Array]], Callable[..., Array]]:
    """Return a decorator like `jax.jit` for a function of dot products, whose `static` arguments are named.

    It asks for wide vectors only in an eager call, because JAX refuses compiler options inside another program.
    """

    def decorate(function: Callable[..., Array]) -> Callable[..., Array]:
        nested = jax.jit(function, static_argnames=static)
        alone = jax.jit(function, static_argnames=static, compiler_options=_WIDE_VECTORS)

        @wraps(function)
        def call(*arguments: object) -> Array:
            is_nested = is_staging() or isinstance(arguments[0], jax.core.Tracer)
            return nested(*arguments) if is_nested else alone(*arguments)

        return call

    return decorate


@with_wide_vectors("arithmetic")
def product(a: Array, b_bits: Array, acc: Array | None, arithmetic: str) -> Array:
    """Return acc + a b as float32 [M N], for a [M K], the raw bits of b [K N], and float32 acc [M N] or None."""
    x = ieee.widen(a)
    dtype = a.dtype.name
    start = None if acc is None else ieee.widen(acc)
    if arithmetic == EXACT:
        # The order of a float64 sum may depend on the layout, so b is given that of the model's weights.
        result = dot_with_weight(x, b_bits.T, dtype, arithmetic, acc=start)
    else:
        result = dot_with_weight(x, b_bits, dtype, arithmetic, transposed=True, acc=start)
    return ieee.narrow(result, "float32")
