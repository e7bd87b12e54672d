"""The FP8 ops on users' arrays, and their fused forms rank by rank. `torch_backend` has the same names.

`a` is e4m3 [..., K] with `a_scale` as `quantize` gives it, or one scale for each row or for all. `b` is e4m3 [K, N],
the transpose of what `quantize_weight` gives, and `b_scale` is the transpose of its scales.
"""

from typing import Any

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from samesum.core.errors import InputError, require_choice
from samesum.core.model.shards import leaf_borders
from samesum.core.numerics import fp8
from samesum.core.numerics.arithmetics import ARITHMETICS
from samesum.core.numerics.constants import MLP_UNIT
from samesum.core.numerics.formats import DTYPES, dtype_name
from samesum.core.numerics.orders import Order
from samesum.jax_reference import sharded
from samesum.jax_reference.arrays import as_float32, as_rows, from_rows, on_cpu, to_dtype, to_float64, xp
from samesum.jax_reference.collectives import all_reduce
from samesum.jax_reference.functional import checked_like, checked_rows
from samesum.jax_reference.model import scaled
from samesum.jax_reference.tracing import traceable


@traceable(None)
def quantize(
    x: ArrayLike, *, scheme: str, scale: ArrayLike | None = None, leaves: int = 1, unit: int = MLP_UNIT
) -> tuple[Array, Array]:
    """Quantise x [..., K], and return e4m3 values and float32 scales.

    The scales are [..., ceil(K / 128)] for a scheme with blocks, and otherwise [..., leaves], with the leaves cut at
    multiples of `unit`. `fp8-tensor` takes its one static `scale` from the caller.
    """
    fp8.check_static_scale(scheme, scale is not None)
    if scale is not None and np.size(scale) != 1:
        raise InputError(f"the static scale has shape {list(np.shape(scale))}; give one number")
    x = checked_rows(x)
    static_scale = None if scale is None else to_float64(as_float32(scale).reshape(()))
    borders = leaf_borders(x.shape[-1], leaves, scheme, unit)
    values, scales = scaled.quantize(as_rows(x), scheme, borders, static_scale)
    return from_rows(values, x.shape, fp8.E4M3), from_rows(scales, x.shape, "float32")


@traceable(None)
def quantize_weight(weight: ArrayLike, *, scheme: str) -> tuple[Array, Array]:
    """Quantise a weight [N, K], and return e4m3 values and float32 scales.

    By `scheme`, the scales are [1, 1], [N, 1] or [ceil(N / 128), ceil(K / 128)].
    """
    require_choice("scheme", scheme, fp8.SCHEMES)
    if np.ndim(weight) != 2:
        raise InputError(f"the weight has shape {list(np.shape(weight))}; give [N, K]")
    return scaled.quantize_weight(on_cpu(weight), scheme)


def _row_scales(a: Any, a_scale: ArrayLike, scheme: str, leaves: int) -> Any:
    """Check a's scales, and broadcast them so that each row has its own."""
    count = fp8.scales_per_row(scheme, a.shape[-1], leaves)
    fp8.check_row_scales(np.shape(a_scale), a.shape[:-1], count)
    return xp.broadcast_to(as_float32(a_scale), (*a.shape[:-1], count))


@traceable(None)
def scaled_matmul(
    a: ArrayLike,
    b: ArrayLike,
    a_scale: ArrayLike,
    b_scale: ArrayLike,
    *,
    scheme: str,
    dtype: object = "bfloat16",
    bias: ArrayLike | None = None,
    leaves: int = 1,
    unit: int = MLP_UNIT,
    arithmetic: str = "hopper",
) -> Array:
    """Multiply e4m3 a [..., K] by e4m3 b [K, N], apply their scales, and return [..., N] of `dtype`.

    `bias`, `leaves` and `unit` are as for `linear`. Raises `InputError` for shapes that do not fit.
    """
    require_choice("arithmetic", arithmetic, ARITHMETICS)
    result_dtype = dtype_name(dtype)
    require_choice("dtype", result_dtype, DTYPES)
    left = xp.asarray(on_cpu(a, [fp8.E4M3]))
    right = xp.asarray(on_cpu(b, [fp8.E4M3]))
    if not left.ndim or right.ndim != 2 or left.shape[-1] != len(right):
        raise InputError(f"cannot multiply {list(left.shape)} by {list(right.shape)}; give [..., K] and [K, N]")
    weight_scales = xp.atleast_2d(as_float32(b_scale)).T
    fp8.check_weight_scales(scheme, weight_scales.shape, right.shape[1], len(right), "b_scale transposed")
    bias = None if bias is None else checked_like("the bias", bias, right.shape[1:], DTYPES[result_dtype])

    scales = as_rows(_row_scales(left, a_scale, scheme, leaves))
    borders = leaf_borders(len(right), leaves, scheme, unit)
    partials = scaled.partials(
        as_rows(left), scales, right.T, weight_scales, bias, scheme, borders, result_dtype, arithmetic
    )
    total = all_reduce(to_dtype(partials, result_dtype), order="pairwise-narrow")
    return from_rows(total, left.shape, result_dtype)


def _by_rank(
    a: ArrayLike, b: ArrayLike, a_scale: ArrayLike, b_scale: ArrayLike, scheme: str, leaves: int
) -> tuple[Any, ...]:
    """Check the four arrays of a fused op, which all start with the ranks, and return them."""
    left, right = sharded.checked_factors(a, b, [fp8.E4M3])
    if not np.ndim(b_scale) or np.shape(b_scale)[0] != len(left):
        raise InputError(f"b_scale has shape {list(np.shape(b_scale))}; give each of the {len(left)} ranks its own")
    return left, right, _row_scales(left, a_scale, scheme, leaves), as_float32(b_scale)


@traceable(None)
def all_gather_scaled_matmul(
    a: ArrayLike,
    b: ArrayLike,
    a_scale: ArrayLike,
    b_scale: ArrayLike,
    *,
    scheme: str,
    dtype: object = "bfloat16",
    arithmetic: str = "hopper",
    rows: int | None = None,
    dim: int = 0,
) -> Array:
    """Compute `all_gather_matmul` in FP8. All four arrays start with the ranks, and scales travel with their rows."""
    left, right, scales, weight_scales = _by_rank(a, b, a_scale, b_scale, scheme, 1)

    def multiply(rank: Any, source: Any) -> Array:
        factors = (left[source], right[rank], scales[source], weight_scales[rank])
        return scaled_matmul(*factors, scheme=scheme, dtype=dtype, arithmetic=arithmetic)

    return sharded.gather_and_multiply(len(left), multiply, sharded.split_axis(left, dim), rows)


@traceable(None)
def scaled_matmul_reduce_scatter(
    a: ArrayLike,
    b: ArrayLike,
    a_scale: ArrayLike,
    b_scale: ArrayLike,
    *,
    scheme: str,
    dtype: object = "bfloat16",
    order: str | Order = "rank",
    arithmetic: str = "hopper",
    bias: ArrayLike | None = None,
    leaves: int = 1,
    unit: int = MLP_UNIT,
    dim: int = 0,
) -> Array:
    """Compute `matmul_reduce_scatter` in FP8. All four arrays start with the ranks."""
    left, right, scales, weight_scales = _by_rank(a, b, a_scale, b_scale, scheme, leaves)
    axis = sharded.split_axis(left, dim)
    blocks = sharded.split_rows(left, axis)
    block_scales = sharded.split_rows(scales, axis)

    def multiply(source: Any, owner: Any, source_bias: Any) -> Array:
        factors = (blocks[owner][source], right[source], block_scales[owner][source], weight_scales[source])
        return scaled_matmul(
            *factors, scheme=scheme, dtype=dtype, bias=source_bias, leaves=leaves, unit=unit, arithmetic=arithmetic
        )

    partials_shape = (*left.shape[:-1], right.shape[-1])
    return sharded.scatter_products(partials_shape, sharded.by_owner(len(left), multiply, bias), order, axis)


@traceable(None)
def all_reduce_norm_quantize(
    x: ArrayLike,
    residual: ArrayLike | None,
    weight: ArrayLike,
    *,
    scheme: str,
    scale: ArrayLike | None = None,
    eps: float = 1e-5,
    order: str | Order = "rank",
) -> tuple[Array, Array, Array]:
    """Compute `all_reduce_norm` and quantise the norm. Return its values, its scales, and the sum.

    The norm is rounded to the dtype before it is quantised.
    """
    normed, total = sharded.all_reduce_norm(x, residual, weight, eps=eps, order=order)
    return *quantize(normed, scheme=scheme, scale=scale), total
