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
from samesum.jax_reference.collectives import all_reduce, checked_by_rank, reduce_scatter, sum_in_order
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
    """Return a [ranks T ... K] and b [ranks K N] as arrays of `xp`, or raise `InputError`."""
    left = xp.asarray(checked_by_rank(a, 3, dtypes))
    right = xp.asarray(on_cpu(b, dtypes))
    if right.ndim != 3 or len(left) != len(right):
        raise InputError(f"a is {list(left.shape)} and b is {list(right.shape)}; give b as [{len(left)}, K, N]")
    return left, right


def split_axis(x: Shards, dim: int, *, may_be_last: bool = False) -> int:
    """Return the axis of x [ranks ...] that is a rank's dimension `dim`, or raise `InputError`."""
    dimensions = x.ndim - 1
    if not -dimensions <= dim < dimensions or (dim % dimensions == dimensions - 1 and not may_be_last):
        raise InputError(f"cannot split dimension {dim} of {list(x.shape[1:])}; give one before the last")
    return dim % dimensions + 1


def _accumulated(a: Sequence[Shards], b: Sequence[Shards], tree: Sum, arithmetic: str) -> Array:
    """Multiply each rank's a by its b, and sum the products in the order of `tree`.

    Each add takes its left operand rounded, as it would arrive, and its right one straight from the fp32 chain.
    """
    dtype = a[0].dtype.name
    rounded = partial(ieee.rounded, dtype=dtype)
    chains = []
    for x, weight in zip(a, b, strict=True):
        rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
        chains.append(to_float64(matmul(rows, weight, arithmetic=arithmetic)))
    total = tree.evaluate(chains, lambda left, right: ieee.add(rounded(left), right), rounded)
    return to_dtype(rounded(total), dtype).reshape(*a[0].shape[:-1], b[0].shape[-1])


def _joined(blocks: Shards, axis: int) -> Shards:
    """Join the ranks' parts of [ranks ...] along what was `axis`."""
    return xp.concatenate(list(blocks), axis - 1)


def _first_rows(x: Shards, axis: int, rows: int | None) -> Shards:
    """Keep the first `rows` along an axis, or all of them for None."""
    return x[(slice(None),) * axis + (slice(rows),)]


def gather_and_multiply(shards: int, multiply: Callable[[Any, Any], ArrayLike], axis: int, rows: int | None) -> Array:
    """Return for each rank its products `multiply(rank, source)` with all sources' shards, joined along `axis`."""
    whole = for_each(shards, lambda rank: _joined(for_each(shards, partial(multiply, rank)), axis))
    if rows is not None and not 0 <= rows <= whole.shape[axis]:
        raise InputError(f"{rows} rows were asked for, and the ranks hold {whole.shape[axis]}")
    return on_cpu(_first_rows(whole, axis, rows))


def split_rows(x: Shards, axis: int) -> Shards:
    """Split [ranks ...] along `axis` into each owner's rows, [owner ranks ...]. Rows past the end are zero."""
    ranks = len(x)
    padding = [(0, 0)] * x.ndim
    padding[axis] = (0, -x.shape[axis] % ranks)
    return xp.stack(xp.split(xp.pad(x, padding), ranks, axis))


def scatter_products(shape: Sequence[int], blocks: Shards, order: str | Order, axis: int) -> Array:
    """Let each owner sum its blocks in `order`, and return the owners' sums.

    `blocks[owner, source]` is a rounded block of the partials, which as a whole have `shape` [ranks ...].
    """
    ranks = shape[0]
    shard_rows = ceil_div(shape[axis], ranks)
    sums = []
    for owner, terms in enumerate(blocks):
        # The rows of padding are set to zero again, because they may hold a bias.
        real = _first_rows(terms, axis, max(shape[axis] - owner * shard_rows, 0))
        padded = xp.pad(real, [(0, whole - part) for whole, part in zip(terms.shape, real.shape, strict=True)])
        message_bytes = math.prod(shape[1:]) * terms.dtype.itemsize
        sums.append(sum_in_order(padded, reduce_scatter_sum(as_order(order), ranks, message_bytes, owner)))
    return on_cpu(xp.stack(sums))


def by_owner(ranks: int, multiply: Callable[[Any, Any, Any], ArrayLike], bias: ArrayLike | None) -> Shards:
    """Stack `multiply(source, owner, bias)` as [owner source ...]. Only source 0 gets the bias."""
    blocks = for_each(ranks, lambda owner: for_each(ranks, lambda source: multiply(source, owner, None)))
    if bias is None:
        return blocks
    from_rank_0 = for_each(ranks, lambda owner: multiply(0, owner, bias))
    return xp.concatenate([from_rank_0[:, None], blocks[:, 1:]], axis=1)


def _all_gather_matmul_backward(
    grad: Array, a: Array, b: Array, *, order: str | Order, arithmetic: str, dim: int, **_: Any
) -> Gradients:
    """The gradient of a is a matmul and then a reduce-scatter in `order`."""
    ranks = len(a)
    axis = split_axis(a, dim, may_be_last=True)
    partials = for_each(ranks, lambda rank: linear(grad[rank], b[rank], arithmetic=arithmetic))
    rows = partials.shape[axis]
    padding = [(0, 0)] * a.ndim
    padding[axis] = (0, ranks * a.shape[axis] - rows)
    rows_first = xp.moveaxis(xp.pad(partials, padding), axis, 1)
    grad_a = xp.moveaxis(reduce_scatter(rows_first, order=order), 1, axis)

    gathered = _first_rows(_joined(a, axis), axis - 1, rows)
    grad_b = for_each(ranks, lambda rank: weight_gradient(gathered, grad[rank], arithmetic))
    return {"a": grad_a, "b": grad_b}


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
    """Gather a [ranks, T/r, ..., K] along `dim`, and multiply it by each rank's b [ranks, K, N].

    The result is [ranks, T, ..., N], or its first `rows` along `dim`. Shapes that do not fit raise `InputError`.

    No sum crosses ranks, unless `dim` is the last: then `a` is split along K, and each rank adds the shards' rounded
    products in `order`, as their owner. PyTorch's op has the order `two-stage-narrow` there.
    """
    left, right = checked_factors(a, b)
    ranks = len(left)
    axis = split_axis(left, dim, may_be_last=True)
    order = as_order(order)

    def multiply_rows(rank: Any, source: Any) -> Array:
        return linear(left[source], right[rank].T, arithmetic=arithmetic)

    if axis < left.ndim - 1:
        return gather_and_multiply(ranks, multiply_rows, axis, rows)

    if right.shape[1] != ranks * left.shape[-1]:
        raise InputError(f"the shards hold {ranks * left.shape[-1]} columns of K, and b has {right.shape[1]} rows")
    right_parts = xp.stack(xp.split(right, ranks, axis=1), axis=1)  # [rank source K/r N]

    def multiply_columns(rank: Any, source: Any) -> Array:
        return linear(left[source], right_parts[rank, source].T, arithmetic=arithmetic)

    products = for_each(ranks, lambda rank: for_each(ranks, partial(multiply_columns, rank)))
    sums = []
    for rank, terms in enumerate(products):
        sums.append(sum_in_order(terms, reduce_scatter_sum(order, ranks, terms.nbytes, rank)))
    return on_cpu(xp.stack(sums))


def _matmul_reduce_scatter_backward(
    grad: Array, a: Array, b: Array, *, arithmetic: str, dim: int, **_: Any
) -> Gradients:
    """Each gradient is an all-gather and then a local op, so no sum crosses ranks."""
    axis = split_axis(a, dim)
    gathered_grad = _first_rows(_joined(grad, axis), axis - 1, a.shape[axis])
    return {
        "a": for_each(len(a), lambda rank: linear(gathered_grad, b[rank], arithmetic=arithmetic)),
        "b": for_each(len(a), lambda rank: weight_gradient(a[rank], gathered_grad, arithmetic)),
        "bias": bias_gradient(gathered_grad),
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
    """Multiply each rank's a [ranks, T, ..., K/r] by its b [ranks, K/r, N], and reduce-scatter along `dim`.

    The result is [ranks, ceil(T / ranks), ..., N]. Rank 0 adds the bias, and `leaves` and `unit` are as for `linear`.

    Each rank multiplies each owner's rows in turn, and the owner adds the rounded blocks in `order`. PyTorch's op has
    the order `torch-sum`. With `accumulate`, a rank adds its unrounded block to the running sum that reaches it, and
    rounds that to pass it on: with `nccl-ring`, this is accumulation round a ring.

    Raises `InputError` for shapes that do not fit, and for `accumulate` with leaves or a bias.
    """
    left, right = checked_factors(a, b)
    ranks = len(left)
    axis = split_axis(left, dim)
    partials_shape = (*left.shape[:-1], right.shape[-1])
    blocks = split_rows(left, axis)
    if accumulate:
        if leaves != 1 or bias is not None:
            raise InputError("accumulate takes one chain a rank, with no leaves and no bias")
        message_bytes = math.prod(partials_shape[1:]) * left.dtype.itemsize
        sums = []
        for owner, owner_blocks in enumerate(blocks):
            tree = reduce_scatter_sum(as_order(order), ranks, message_bytes, owner)
            sums.append(_accumulated(list(owner_blocks), list(right), tree, arithmetic))
        return on_cpu(xp.stack(sums))

    def multiply(source: Any, owner: Any, source_bias: Any) -> Array:
        x = blocks[owner][source]
        return linear(x, right[source].T, bias=source_bias, leaves=leaves, unit=unit, arithmetic=arithmetic)

    return scatter_products(partials_shape, by_owner(ranks, multiply, bias), order, axis)


def _all_reduce_norm_backward(
    grad: tuple[Array, Array], x: Array, residual: Array | None, weight: Array, **options: Any
) -> Gradients:
    _, total = all_reduce_norm(x, residual, weight, **options)
    grads = add_norm_backward(grad, total, None, weight, eps=options["eps"])
    return grads | {"x": xp.broadcast_to(grads["x"], x.shape)}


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
    """Sum x [ranks, T, ..., D] in `order` and add any `residual` [T, ..., D]. Return that sum's RMSNorm, and the sum.

    Each rank sums, adds and norms only its own rows, and the results are gathered. There is no dot product, so both
    arithmetics give the same bits. Shapes that do not fit raise `InputError`.
    """
    require_choice("arithmetic", arithmetic, ARITHMETICS)
    terms = xp.asarray(checked_by_rank(x, 3))
    sums = xp.asarray(scatter_products(terms.shape, split_rows(terms, 1), order, 1))
    if residual is None:
        results = [(norm(shard, weight, eps=eps), shard) for shard in sums]
    else:
        if np.shape(residual) != terms.shape[1:]:
            raise InputError(f"the residual has shape {list(np.shape(residual))}; give {list(terms.shape[1:])}")
        residuals = split_rows(xp.broadcast_to(xp.asarray(on_cpu(residual)), terms.shape), 1)
        results = [add_norm(shard, residuals[rank][rank], weight, eps=eps) for rank, shard in enumerate(sums)]
    normed_shards, total_shards = zip(*results, strict=True)
    rows = terms.shape[1]
    return on_cpu(xp.concatenate(normed_shards)[:rows]), on_cpu(xp.concatenate(total_shards)[:rows])


def _sequence_parallel_backward(
    grad: Array, x: Array, norm_weight: Array, gate_up: Array, down: Array, *, eps: float, **options: Any
) -> Gradients:
    """Compute the activations again, and go back through the block's four ops."""
    normed = norm(x, norm_weight, eps=eps)
    projected = all_gather_matmul(normed, gate_up, arithmetic=options["arithmetic"])
    down_grads = _matmul_reduce_scatter_backward(grad, swiglu(projected), down, dim=0, **options)
    grad_projected = swiglu_backward(down_grads["a"], projected)["x"]
    gate_up_grads = _all_gather_matmul_backward(grad_projected, normed, gate_up, dim=0, **options)
    norm_grads = add_norm_backward((gate_up_grads["a"], grad), x, None, norm_weight, eps=eps)
    return {
        "x": norm_grads["x"],
        "norm_weight": norm_grads["weight"],
        "gate_up": gate_up_grads["b"],
        "down": down_grads["b"],
    }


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
    """Return x + MLP(RMSNorm(x)), with the tokens split outside the MLP: [ranks, T/r, D] -> [ranks, T/r, D].

    `gate_up` is [ranks, D, 2F/r] with the gate first, and `down` is [ranks, F/r, D]. `order`, `leaves` and `accumulate`
    are as for `matmul_reduce_scatter`. Shapes that do not fit raise `InputError`.
    """
    shards = checked_by_rank(x, 3)
    normed = xp.stack([norm(shard, norm_weight, eps=eps) for shard in xp.asarray(shards)])  # [T/r D]
    hidden = swiglu(all_gather_matmul(normed, gate_up, arithmetic=arithmetic))  # [T F/r]
    update = matmul_reduce_scatter(
        hidden, down, order=order, arithmetic=arithmetic, leaves=leaves, accumulate=accumulate
    )
    if update.shape != shards.shape:
        raise InputError(f"down gives rows of {update.shape[-1]}, and x has rows of {shards.shape[-1]}")
    return all_reduce(xp.stack([update, shards]))  # one add, rounded once
