"""Sequence parallelism, async TP and the fused norm, computed rank by rank and shard by shard.

Nothing here calls the plain tensor-parallel form, so where the two agree, that is a finding. The first axis of every
sharded array is the rank, and `dim` counts a rank's own dimensions.
"""

import math
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from samesum.core.errors import InputError, require_choice
from samesum.core.numerics.arithmetics import ARITHMETICS
from samesum.core.numerics.constants import MLP_UNIT
from samesum.core.numerics.formats import DTYPES, ceil_div
from samesum.core.numerics.orders import Order, as_order, reduce_scatter_sum
from samesum.core.numerics.trees import Sum
from samesum.jax_reference import ieee
from samesum.jax_reference.arrays import for_each, on_cpu, to_dtype, to_float64, xp
from samesum.jax_reference.collectives import all_reduce, by_rank, reduce_scatter, sum_in_order
from samesum.jax_reference.functional import (
    Gradients,
    add_norm,
    add_norm_backward,
    bias_gradient,
    linear,
    matmul,
    norm,
    swiglu,
    swiglu_backward,
    weight_gradient,
)
from samesum.jax_reference.tracing import traceable

Shards = Any  # an array of `xp`


def checked_factors(a: ArrayLike, b: ArrayLike, dtypes: Collection[str] = DTYPES) -> tuple[Shards, Shards]:
    left, right = xp.asarray(by_rank(a, 3, dtypes)), xp.asarray(on_cpu(b, dtypes))
    if right.ndim != 3 or len(left) != len(right):
        raise InputError(f"a is {list(left.shape)} and b is {list(right.shape)}; give b as [{len(left)}, K, N]")
    return left, right


def split_axis(x: Shards, dim: int, *, may_be_last: bool = False) -> int:
    """The axis of [ranks, ...] that is a rank's dimension `dim`."""
    dimensions = x.ndim - 1
    if not -dimensions <= dim < dimensions or (dim % dimensions == dimensions - 1 and not may_be_last):
        raise InputError(f"cannot split dimension {dim} of {list(x.shape[1:])}; give one before the last")
    return dim % dimensions + 1


def _accumulated(a: Sequence[Shards], b: Sequence[Shards], how: Sum, arithmetic: str) -> Array:
    """Each add takes its left operand as it would arrive, rounded, and its right one straight from the chain."""
    rounded = partial(ieee.rounded, dtype=a[0].dtype.name)
    chains = [
        to_float64(matmul(x.reshape(math.prod(x.shape[:-1]), x.shape[-1]), w, arithmetic=arithmetic))
        for x, w in zip(a, b, strict=True)
    ]
    total = how.evaluate(chains, lambda left, right: ieee.add(rounded(left), right), rounded)
    return to_dtype(rounded(total), a[0].dtype.name).reshape(*a[0].shape[:-1], b[0].shape[-1])


def _joined(blocks: Shards, axis: int) -> Shards:
    """[ranks ...] -> the ranks' parts side by side, along what was `axis`"""
    return xp.concatenate(list(blocks), axis - 1)


def _first_rows(x: Shards, axis: int, rows: int | None) -> Shards:
    return x[(slice(None),) * axis + (slice(rows),)]


def gather_and_multiply(shards: int, multiply: Callable[[Any, Any], ArrayLike], axis: int, rows: int | None) -> Array:
    """Each rank takes `multiply(rank, source)` for each shard."""
    whole = for_each(shards, lambda rank: _joined(for_each(shards, partial(multiply, rank)), axis))
    if rows is not None and not 0 <= rows <= whole.shape[axis]:
        raise InputError(f"{rows} rows were asked for, and the ranks hold {whole.shape[axis]}")
    return on_cpu(_first_rows(whole, axis, rows))


def split_rows(x: Shards, axis: int) -> Shards:
    """[owner, ranks, ...]: each owner's rows of [ranks, ...]. Rows past the end are zero."""
    padding = [(0, -x.shape[axis] % len(x) * (other == axis)) for other in range(x.ndim)]
    return xp.stack(xp.split(xp.pad(x, padding), len(x), axis))


def scatter_products(shape: Sequence[int], blocks: Shards, order: str | Order, axis: int) -> Array:
    """`blocks[owner, source]` is a rounded block of the partials, which as a whole have `shape` [ranks, ...]."""
    ranks, own, results = shape[0], ceil_div(shape[axis], shape[0]), []
    for owner, terms in enumerate(blocks):
        real = _first_rows(terms, axis, max(shape[axis] - owner * own, 0))  # a bias stays out of the padding
        padded = xp.pad(real, [(0, whole - part) for whole, part in zip(terms.shape, real.shape, strict=True)])
        how = reduce_scatter_sum(as_order(order), ranks, math.prod(shape[1:]) * terms.dtype.itemsize, owner)
        results.append(sum_in_order(padded, how))
    return on_cpu(xp.stack(results))


def by_owner(ranks: int, multiply: Callable[[Any, Any, Any], ArrayLike], bias: ArrayLike | None) -> Shards:
    """[owner, source, ...] of `multiply(source, owner, bias)`. Only rank 0 gets the bias."""
    blocks = for_each(ranks, lambda owner: for_each(ranks, lambda source: multiply(source, owner, None)))
    if bias is None:
        return blocks
    return xp.concatenate([for_each(ranks, lambda owner: multiply(0, owner, bias))[:, None], blocks[:, 1:]], axis=1)


def _all_gather_matmul_backward(
    grad: Array, a: Array, b: Array, *, order: str | Order, arithmetic: str, dim: int, **_: Any
) -> Gradients:
    """A matmul and a reduce-scatter in `order`."""
    axis = split_axis(a, dim, may_be_last=True)
    partials = for_each(len(a), lambda rank: linear(grad[rank], b[rank], arithmetic=arithmetic))
    whole = _first_rows(_joined(a, axis), axis - 1, rows := partials.shape[axis])
    padding = [(0, len(a) * a.shape[axis] - rows if other == axis else 0) for other in range(a.ndim)]
    return {
        "a": xp.moveaxis(reduce_scatter(xp.moveaxis(xp.pad(partials, padding), axis, 1), order=order), 1, axis),
        "b": for_each(len(a), lambda rank: weight_gradient(whole, grad[rank], arithmetic)),
    }


@traceable(_all_gather_matmul_backward)
def all_gather_matmul(
    a: ArrayLike,
    b: ArrayLike,
    *,
    order: str | Order = "rank",
    arithmetic: str = "hopper",
    rows: int | None = None,
    dim: int = 0,
) -> Array:
    """[ranks, T/r, ..., K] and [ranks, K, N] -> [ranks, T, ..., N], or the first `rows` along `dim`.

    No sum crosses ranks, unless `dim` is the last: then `a` is split along K, and each rank adds the shards' rounded
    products in `order`, as their owner. PyTorch's op has the order `two-stage-narrow` there.
    """
    left, right = checked_factors(a, b)
    axis, order = split_axis(left, dim, may_be_last=True), as_order(order)
    if axis < left.ndim - 1:
        return gather_and_multiply(
            len(left), lambda rank, source: linear(left[source], right[rank].T, arithmetic=arithmetic), axis, rows
        )
    if right.shape[1] != len(left) * left.shape[-1]:
        raise InputError(f"the shards hold {len(left) * left.shape[-1]} columns of K, and b has {right.shape[1]} rows")
    results, ranks, parts = [], len(left), xp.stack(xp.split(right, len(left), axis=1), axis=1)
    products = for_each(
        ranks, lambda rank: for_each(ranks, lambda s: linear(left[s], parts[rank, s].T, arithmetic=arithmetic))
    )
    for rank, terms in enumerate(products):
        results.append(sum_in_order(terms, reduce_scatter_sum(order, len(left), terms.nbytes, rank)))
    return on_cpu(xp.stack(results))


def _matmul_reduce_scatter_backward(
    grad: Array, a: Array, b: Array, *, arithmetic: str, dim: int, **_: Any
) -> Gradients:
    """An all-gather and a matmul."""
    axis = split_axis(a, dim)
    whole = _first_rows(_joined(grad, axis), axis - 1, a.shape[axis])
    return {
        "a": for_each(len(a), lambda rank: linear(whole, b[rank], arithmetic=arithmetic)),
        "b": for_each(len(a), lambda rank: weight_gradient(a[rank], whole, arithmetic)),
        "bias": bias_gradient(whole),
    }


@traceable(_matmul_reduce_scatter_backward)
def matmul_reduce_scatter(
    a: ArrayLike,
    b: ArrayLike,
    *,
    order: str | Order = "rank",
    arithmetic: str = "hopper",
    bias: ArrayLike | None = None,
    leaves: int = 1,
    unit: int = MLP_UNIT,
    accumulate: bool = False,
    dim: int = 0,
) -> Array:
    """[ranks, T, ..., K/r] and [ranks, K/r, N] -> [ranks, ceil(T / ranks), ..., N]. Rank 0 adds the bias.

    Each rank multiplies each owner's rows in turn, and the owner adds the rounded blocks in `order`. PyTorch's op has
    the order `torch-sum`. With `accumulate`, a rank adds its unrounded block to the running sum that reaches it, and
    rounds that to pass it on: with `nccl-ring`, this is accumulation round a ring.
    """
    left, right = checked_factors(a, b)
    ranks, axis, shape = len(left), split_axis(left, dim), (*left.shape[:-1], right.shape[-1])
    blocks = split_rows(left, axis)
    if accumulate:
        if leaves != 1 or bias is not None:
            raise InputError("accumulate takes one chain a rank, with no leaves and no bias")
        size = math.prod(shape[1:]) * left.dtype.itemsize
        sums = (reduce_scatter_sum(as_order(order), ranks, size, owner) for owner in range(ranks))
        parts = zip(blocks, sums, strict=True)
        return on_cpu(xp.stack([_accumulated(list(x), list(right), how, arithmetic) for x, how in parts]))

    def multiply(source: Any, owner: Any, own_bias: Any) -> Array:
        x, weight = blocks[owner][source], right[source].T
        return linear(x, weight, bias=own_bias, leaves=leaves, unit=unit, arithmetic=arithmetic)

    return scatter_products(shape, by_owner(ranks, multiply, bias), order, axis)


def _all_reduce_norm_backward(
    grad: tuple[Array, Array], x: Array, residual: Array | None, weight: Array, **options: Any
) -> Gradients:
    found = add_norm_backward(
        grad, all_reduce_norm(x, residual, weight, **options)[1], None, weight, eps=options["eps"]
    )
    return found | {"x": xp.broadcast_to(found["x"], x.shape)}


@traceable(_all_reduce_norm_backward)
def all_reduce_norm(
    x: ArrayLike,
    residual: ArrayLike | None,
    weight: ArrayLike,
    *,
    eps: float = 1e-5,
    order: str | Order = "rank",
    arithmetic: str = "hopper",
) -> tuple[Array, Array]:
    """[ranks, T, ..., D] -> the RMSNorm of the sum plus `residual` [T, ..., D], and that sum.

    Each rank sums, adds and norms only its own rows, and the results are gathered. There is no dot product, so both
    arithmetics give the same bits.
    """
    require_choice("arithmetic", arithmetic, ARITHMETICS)
    terms = xp.asarray(by_rank(x, 3))
    sums = xp.asarray(scatter_products(terms.shape, split_rows(terms, 1), order, 1))
    if residual is None:
        shards = [(norm(own, weight, eps=eps), own) for own in sums]
    else:
        if np.shape(residual) != terms.shape[1:]:
            raise InputError(f"the residual has shape {list(np.shape(residual))}; give {list(terms.shape[1:])}")
        earlier = split_rows(xp.broadcast_to(xp.asarray(on_cpu(residual)), terms.shape), 1)
        shards = [add_norm(own, earlier[rank][rank], weight, eps=eps) for rank, own in enumerate(sums)]
    normed, total = (on_cpu(xp.concatenate(parts)[: terms.shape[1]]) for parts in zip(*shards, strict=True))
    return normed, total


def _sequence_parallel_backward(
    grad: Array, x: Array, norm_weight: Array, gate_up: Array, down: Array, *, eps: float, **options: Any
) -> Gradients:
    normed, arithmetic = norm(x, norm_weight, eps=eps), options["arithmetic"]
    both = all_gather_matmul(normed, gate_up, arithmetic=arithmetic)
    second = _matmul_reduce_scatter_backward(grad, swiglu(both), down, dim=0, **options)
    first = _all_gather_matmul_backward(swiglu_backward(second["a"], both)["x"], normed, gate_up, dim=0, **options)
    found = add_norm_backward((first["a"], grad), x, None, norm_weight, eps=eps)
    return {"x": found["x"], "norm_weight": found["weight"], "gate_up": first["b"], "down": second["b"]}


@traceable(_sequence_parallel_backward)
def sequence_parallel_block(
    x: ArrayLike,
    norm_weight: ArrayLike,
    gate_up: ArrayLike,
    down: ArrayLike,
    *,
    eps: float = 1e-5,
    order: str | Order = "rank",
    arithmetic: str = "hopper",
    leaves: int = 1,
    accumulate: bool = False,
) -> Array:
    """x + MLP(RMSNorm(x)), with the tokens split outside the MLP: [ranks, T/r, D] -> the same.

    `gate_up` is [ranks, D, 2F/r] with the gate first, and `down` is [ranks, F/r, D].
    """
    shards = by_rank(x, 3)
    normed = xp.stack([norm(shard, norm_weight, eps=eps) for shard in xp.asarray(shards)])  # [T/r D]
    hidden = swiglu(all_gather_matmul(normed, gate_up, arithmetic=arithmetic))  # [T F/r]
    update = matmul_reduce_scatter(
        hidden, down, order=order, arithmetic=arithmetic, leaves=leaves, accumulate=accumulate
    )
    if update.shape != shards.shape:
        raise InputError(f"down gives rows of {update.shape[-1]}, and x has rows of {shards.shape[-1]}")
    return all_reduce(xp.stack([update, shards]))  # one add, rounded once
