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
    try:
        lax.axis_size(axis)
    except NameError:
        raise InputError(
            f"there is no axis {axis!r}; call this inside shard_map, or vmap with that axis_name"
        ) from None
    require_choice("dtype", (array := jnp.asarray(x)).dtype.name, DTYPES)
    if array.ndim < dimensions:
        raise InputError(f"got shape {list(array.shape)}; give [T, ...]")
    return array


def _is_typed(axis: Axis) -> bool:
    """Whether JAX knows which values are the same on all devices, as `shard_map` does unless it is told not to."""
    return bool(varying_axes(lax.axis_index(axis)))


def _varying(x: Array, axis: Axis) -> Array:
    return lax.pcast(x, tuple(varying_axes(lax.axis_index(axis)) - varying_axes(x)), to="varying")


def _from_bits(bits: Array, like: Array) -> Array:
    return lax.bitcast_convert_type(bits.astype(f"uint{8 * like.dtype.itemsize}"), like.dtype)


def _everyones(x: Array, axis: Axis) -> Array:
    """[...] -> [ranks, ...]. As a sum of integers, it is known to be the same on all devices."""
    own = (jnp.arange(lax.axis_size(axis)) == lax.axis_index(axis)).reshape(-1, *[1] * x.ndim)
    return _from_bits(lax.psum(jnp.where(own, raw_bits(x)[None].astype(jnp.uint32), 0), axis), x)


def _own(x: Array, axis: Axis) -> Array:
    """[ranks, ...] -> this device's [...]"""
    return _from_bits(_varying(raw_bits(x), axis)[lax.axis_index(axis)], x)


def _for_each_member(x: Array, axis: Axis) -> Array:
    """So that `vmap` keeps the members' gradients apart, and does not add them in an order of its own."""
    return _own(jnp.broadcast_to(x, (lax.axis_size(axis), *x.shape)), axis)


def _linear_map(forward: Callable[[Array], Array], transpose: Callable[[Array], Array], x: Array) -> Array:
    """Both are traced now. JAX may differentiate after a `vmap` has ended, and forgotten the name of its axis."""
    result = forward(lax.stop_gradient(x))
    backward = jaxpr_as_fun(jax.make_jaxpr(transpose)(result))
    function = jax.custom_vjp(lambda _, result: result)
    function.defvjp(lambda _, result: (result, None), lambda _, grad: (*backward(grad), None))
    return function(x, result)


def psum(x: Any, axis_name: Axis, *, order: str | Order = "rank") -> Any:
    """The sum over the axis, with the same bits on each device. `x` is an array, or any nest of them."""
    order = as_order(order)

    def total(term: Array) -> Array:
        summed = all_reduce(_everyones(term, axis_name), order=order)
        return summed if _is_typed(axis_name) else _for_each_member(summed, axis_name)

    def one(given: ArrayLike) -> Array:
        term = _varying(_checked(given, axis_name), axis_name)
        return _linear_map(total, partial(_varying, axis=axis_name) if _is_typed(axis_name) else total, term)

    return jax.tree.map(one, x)


def pvary(x: Any, axis_name: Axis, *, order: str | Order = "rank") -> Any:
    """Hands a value that all devices share to steps that differ between them. Its gradient is a `psum` in `order`.

    Without this, `shard_map` adds those gradients in an order of its own.
    """
    order = as_order(order)

    def one(given: ArrayLike) -> Array:
        shared = _checked(given, axis_name)
        if varying_axes(shared) >= varying_axes(lax.axis_index(axis_name)):
            return shared
        return _linear_map(partial(_varying, axis=axis_name), partial(psum, axis_name=axis_name, order=order), shared)

    return jax.tree.map(one, x)


def _scatter(x: Array, axis: Axis, order: Order, rows: int) -> Array:
    """Of `rows` in all, of which x has the first."""
    bits = jnp.pad(raw_bits(x), [(0, rows - len(x))] + [(0, 0)] * (x.ndim - 1))
    return _own(reduce_scatter(_everyones(_from_bits(bits, x), axis), order=order), axis)


def _gather(x: Array, axis: Axis, rows: int) -> Array:
    whole = _from_bits(lax.all_gather(raw_bits(x), axis, tiled=True)[:rows], x)
    return whole if _is_typed(axis) else _for_each_member(whole, axis)


def psum_scatter(x: ArrayLike, axis_name: Axis, *, order: str | Order = "rank") -> Array:
    """[T, ...] -> [ceil(T / ranks), ...]: this device's rows of the sum. Rows past T are zero."""
    term, order = _varying(_checked(x, axis_name, 1), axis_name), as_order(order)
    shared = {"axis": axis_name, "rows": len(term)}
    return _linear_map(partial(_scatter, order=order, **shared), partial(_gather, **shared), term)  # type: ignore[arg-type]


def pgather(x: ArrayLike, axis_name: Axis, *, order: str | Order = "rank", rows: int | None = None) -> Array:
    """[T/r, ...] -> [T, ...], or the first `rows` of those. Its gradient is a `psum_scatter` in `order`."""
    own, order = _varying(_checked(x, axis_name, 1), axis_name), as_order(order)
    held = len(own) * lax.axis_size(axis_name)
    if rows is not None and not 0 <= rows <= held:
        raise InputError(f"{rows} rows were asked for, and the ranks hold {held}")
    gather = partial(_gather, axis=axis_name, rows=held if rows is None else rows)
    return _linear_map(gather, partial(_scatter, axis=axis_name, order=order, rows=held), own)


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
    """[T/r, ..., K] and [K, N] -> [T, ..., N], as `all_gather_matmul`. `order` and the leaves are the gradient's."""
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
    """[T, ..., K/r] and [K/r, N] -> [ceil(T / ranks), ..., N], as `matmul_reduce_scatter`."""
    partial_sum = linear(a, jnp.transpose(b), leaves=leaves, unit=unit, arithmetic=arithmetic)
    return psum_scatter(partial_sum, axis_name, order=order)


def sharded_norm(
    x: ArrayLike, residual: ArrayLike, weight: ArrayLike, axis_name: Axis, *, eps: float = 1e-5
) -> tuple[Array, Array]:
    """`add_norm` of this device's tokens [T/r, D]. The weight's gradient is summed over all T, as without SP."""
    x, residual = (_varying(_checked(each, axis_name, 1), axis_name) for each in (x, residual))
    local, weight = partial(add_norm, eps=eps), jnp.asarray(weight)
    if not _is_typed(axis_name) or varying_axes(weight):
        return local(x, residual, weight)

    def forward(*inputs: Array) -> tuple[tuple[Array, Array], tuple[Array, ...]]:
        results = local(*inputs)
        return results, (*inputs, results[1])

    def backward(saved: tuple[Array, ...], grads: tuple[Array, Array]) -> tuple[Array, ...]:
        x, residual, weight, total = saved
        whole, grad = (_everyones(each, axis_name).reshape(-1, *each.shape[1:]) for each in (total, grads[0]))
        own = jax.vjp(partial(local, weight=weight), x, residual)[1](grads)
        return *own, *jax.vjp(partial(norm, whole, eps=eps), weight)[1](grad)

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
    """[T, ..., D] -> the RMSNorm of the sum over the axis plus `residual`, and that sum, as `all_reduce_norm`."""
    total = psum(x, axis_name, order=order)
    return add_norm(total, jnp.full_like(total, -0.0) if residual is None else residual, weight, eps=eps)
