"""Collectives with a fixed order on a named axis: inside `shard_map`, or `vmap` with an `axis_name`.

JAX only moves the terms' bits. Each device adds them itself, so the sums are those of the stacked forms. A collective's
gradient is its transpose, in the same order.
"""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import jaxpr_as_fun
from jax.typing import ArrayLike

from samesum.core.errors import InputError, require_choice
from samesum.core.numerics.constants import MLP_UNIT
from samesum.core.numerics.formats import DTYPES
from samesum.core.numerics.orders import Order, as_order
from samesum.jax_reference.collectives import all_reduce, reduce_scatter
from samesum.jax_reference.functional import add_norm, linear, norm
from samesum.jax_reference.ieee import raw_bits
from samesum.jax_reference.tracing import varying_axes

Axis = Hashable  # a name, or a tuple of names


def _checked(x: ArrayLike, axis: Axis, dimensions: int = 0) -> Array:
    """Return x as an array, or raise `InputError` for an unknown axis, a wrong dtype or too few `dimensions`."""
    try:
        lax.axis_size(axis)
    except NameError:
        raise InputError(
            f"there is no axis {axis!r}; call this inside shard_map, or vmap with that axis_name"
        ) from None
    array = jnp.asarray(x)
    require_choice("dtype", array.dtype.name, DTYPES)
    if array.ndim < dimensions:
        raise InputError(f"got shape {list(array.shape)}; give [T, ...]")
    return array


def _tracks_varying(axis: Axis) -> bool:
    """Return whether JAX knows which values are the same on all devices, as `shard_map` does unless told not to."""
    return bool(varying_axes(lax.axis_index(axis)))


def _varying(x: Array, axis: Axis) -> Array:
    """Mark x as a value that may differ along the axis."""
    return lax.pcast(x, tuple(varying_axes(lax.axis_index(axis)) - varying_axes(x)), to="varying")


def _from_bits(bits: Array, like: Array) -> Array:
    """Reinterpret unsigned integers as floats of the dtype of `like`."""
    return lax.bitcast_convert_type(bits.astype(f"uint{8 * like.dtype.itemsize}"), like.dtype)


def _from_all_devices(x: Array, axis: Axis) -> Array:
    """Gather every device's x: [...] -> [ranks, ...].

    It is written as a sum of integers, so that JAX knows the result to be the same on all devices.
    """
    is_this_device = (jnp.arange(lax.axis_size(axis)) == lax.axis_index(axis)).reshape(-1, *[1] * x.ndim)
    bits = jnp.where(is_this_device, raw_bits(x)[None].astype(jnp.uint32), 0)
    return _from_bits(lax.psum(bits, axis), x)


def _this_devices_part(x: Array, axis: Axis) -> Array:
    """Select this device's part: [ranks, ...] -> [...]."""
    return _from_bits(_varying(raw_bits(x), axis)[lax.axis_index(axis)], x)


def _for_each_member(x: Array, axis: Axis) -> Array:
    """Give each member of the axis its own copy of x, or `vmap` would add their gradients in an order of its own."""
    return _this_devices_part(jnp.broadcast_to(x, (lax.axis_size(axis), *x.shape)), axis)


def _linear_map(forward: Callable[[Array], Array], transpose: Callable[[Array], Array], x: Array) -> Array:
    """Return `forward(x)`, with `transpose` as its backward pass.

    Both are traced now, because JAX may differentiate after a `vmap` has ended and forgotten the name of its axis.
    """
    result = forward(lax.stop_gradient(x))
    backward = jaxpr_as_fun(jax.make_jaxpr(transpose)(result))
    function = jax.custom_vjp(lambda _, result: result)
    function.defvjp(lambda _, result: (result, None), lambda _, grad: (*backward(grad), None))
    return function(x, result)


def psum(x: Any, axis_name: Axis, *, order: str | Order = "rank") -> Any:
    """Return the sum over the axis, added in `order`, with the same bits on each device. `x` is a pytree of arrays."""
    order = as_order(order)

    def total(term: Array) -> Array:
        summed = all_reduce(_from_all_devices(term, axis_name), order=order)
        return summed if _tracks_varying(axis_name) else _for_each_member(summed, axis_name)

    def sum_array(array: ArrayLike) -> Array:
        term = _varying(_checked(array, axis_name), axis_name)
        transpose = partial(_varying, axis=axis_name) if _tracks_varying(axis_name) else total
        return _linear_map(total, transpose, term)

    return jax.tree.map(sum_array, x)


def pvary(x: Any, axis_name: Axis, *, order: str | Order = "rank") -> Any:
    """Hand a pytree that all devices share to steps that differ between them. Its gradient is a `psum` in `order`.

    Without this, `shard_map` adds those gradients in an order of its own.
    """
    order = as_order(order)

    def vary_array(array: ArrayLike) -> Array:
        shared = _checked(array, axis_name)
        if varying_axes(shared) >= varying_axes(lax.axis_index(axis_name)):
            return shared
        return _linear_map(partial(_varying, axis=axis_name), partial(psum, axis_name=axis_name, order=order), shared)

    return jax.tree.map(vary_array, x)


def _scatter(x: Array, axis: Axis, order: Order, rows: int) -> Array:
    """Pad x with zeros to `rows` rows, and return this device's rows of the sum."""
    bits = jnp.pad(raw_bits(x), [(0, rows - len(x))] + [(0, 0)] * (x.ndim - 1))
    terms = _from_all_devices(_from_bits(bits, x), axis)
    return _this_devices_part(reduce_scatter(terms, order=order), axis)


def _gather(x: Array, axis: Axis, rows: int) -> Array:
    """Join all devices' rows, and return the first `rows` of them."""
    whole = _from_bits(lax.all_gather(raw_bits(x), axis, tiled=True)[:rows], x)
    return whole if _tracks_varying(axis) else _for_each_member(whole, axis)


def psum_scatter(x: ArrayLike, axis_name: Axis, *, order: str | Order = "rank") -> Array:
    """Return this device's rows of the sum, added in `order`: [T, ...] -> [ceil(T / ranks), ...].

    Rows past T are zero.
    """
    term = _varying(_checked(x, axis_name, 1), axis_name)
    scatter = partial(_scatter, axis=axis_name, order=as_order(order), rows=len(term))
    gather = partial(_gather, axis=axis_name, rows=len(term))
    return _linear_map(scatter, gather, term)


def pgather(x: ArrayLike, axis_name: Axis, *, order: str | Order = "rank", rows: int | None = None) -> Array:
    """Return all devices' rows, or the first `rows` of them: [T/r, ...] -> [T, ...].

    Its gradient is a `psum_scatter` in `order`. Raises `InputError` for more `rows` than the devices hold.
    """
    shard = _varying(_checked(x, axis_name, 1), axis_name)
    order = as_order(order)
    held = len(shard) * lax.axis_size(axis_name)
    if rows is not None and not 0 <= rows <= held:
        raise InputError(f"{rows} rows were asked for, and the ranks hold {held}")
    gather = partial(_gather, axis=axis_name, rows=held if rows is None else rows)
    scatter = partial(_scatter, axis=axis_name, order=order, rows=held)
    return _linear_map(gather, scatter, shard)


def pgather_matmul(
    a: ArrayLike,
    b: ArrayLike,
    axis_name: Axis,
    *,
    order: str | Order = "rank",
    rows: int | None = None,
    output_leaves: int = 1,
    arithmetic: str = "hopper",
) -> Array:
    """Gather a [T/r, ..., K] and multiply it by b [K, N] -> [T, ..., N], as `all_gather_matmul` does.

    `order` and `output_leaves` affect only the gradient of a.
    """
    whole = pgather(a, axis_name, order=order, rows=rows)
    return linear(whole, jnp.transpose(b), output_leaves=output_leaves, arithmetic=arithmetic)


def matmul_psum_scatter(
    a: ArrayLike,
    b: ArrayLike,
    axis_name: Axis,
    *,
    order: str | Order = "rank",
    leaves: int = 1,
    unit: int = MLP_UNIT,
    arithmetic: str = "hopper",
) -> Array:
    """Multiply a [T, ..., K/r] by b [K/r, N], and return this device's rows of the sum, [ceil(T / ranks), ..., N].

    The bits are those of `matmul_reduce_scatter`.
    """
    partial_sum = linear(a, jnp.transpose(b), leaves=leaves, unit=unit, arithmetic=arithmetic)
    return psum_scatter(partial_sum, axis_name, order=order)


def sharded_norm(
    x: ArrayLike, residual: ArrayLike, weight: ArrayLike, axis_name: Axis, *, eps: float = 1e-5
) -> tuple[Array, Array]:
    """Apply `add_norm` to this device's tokens [T/r, D]. The weight's gradient is summed over all T, as without SP."""
    x = _varying(_checked(x, axis_name, 1), axis_name)
    residual = _varying(_checked(residual, axis_name, 1), axis_name)
    weight = jnp.asarray(weight)
    local = partial(add_norm, eps=eps)
    if not _tracks_varying(axis_name) or varying_axes(weight):
        return local(x, residual, weight)

    def all_tokens(shard: Array) -> Array:
        return _from_all_devices(shard, axis_name).reshape(-1, *shard.shape[1:])

    def forward(*inputs: Array) -> tuple[tuple[Array, Array], tuple[Array, ...]]:
        normed, total = local(*inputs)
        return (normed, total), (*inputs, total)

    def backward(saved: tuple[Array, ...], grads: tuple[Array, Array]) -> tuple[Array, ...]:
        x, residual, weight, total = saved
        whole_total = all_tokens(total)
        whole_grad_normed = all_tokens(grads[0])
        _, pull_back_locally = jax.vjp(partial(local, weight=weight), x, residual)
        grad_x, grad_residual = pull_back_locally(grads)
        _, pull_back_to_weight = jax.vjp(partial(norm, whole_total, eps=eps), weight)
        [grad_weight] = pull_back_to_weight(whole_grad_normed)
        return grad_x, grad_residual, grad_weight

    function = jax.custom_vjp(lambda *inputs: local(*inputs))
    function.defvjp(forward, backward)
    return function(x, residual, weight)


def psum_norm(
    x: ArrayLike,
    residual: ArrayLike | None,
    weight: ArrayLike,
    axis_name: Axis,
    *,
    eps: float = 1e-5,
    order: str | Order = "rank",
) -> tuple[Array, Array]:
    """Sum x [T, ..., D] over the axis and add any `residual`. Return the RMSNorm of that sum, and the sum.

    The bits are those of `all_reduce_norm`.
    """
    total = psum(x, axis_name, order=order)
    if residual is None:
        residual = jnp.full_like(total, -0.0)  # which changes no sum
    return add_norm(total, residual, weight, eps=eps)
