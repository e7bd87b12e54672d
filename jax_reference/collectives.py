"""All-reduce, reduce-scatter and all-gather over a leading axis of ranks."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from samesum.core.errors import InputError
from samesum.core.numerics.formats import DTYPES, ceil_div
from samesum.core.numerics.orders import Order, Span, all_reduce_spans, as_order, reduce_scatter_sum
from samesum.core.numerics.trees import Sum
from samesum.jax_reference import ieee
from samesum.jax_reference.arrays import on_cpu, to_dtype, to_float64, xp
from samesum.jax_reference.staging import is_staging
from samesum.jax_reference.tracing import traceable

TILE = 1 << 13  # elements that are summed at a time: one shape is compiled once
_add = jax.jit(ieee.add)


def _sum_tile(terms: np.ndarray, tree: Sum, dtype: str) -> np.ndarray:
    """Sum at most `TILE` elements [ranks n] -> [n] eagerly, in the order of `tree`."""
    ranks, count = terms.shape
    padded = np.zeros((ranks, TILE))
    with np.errstate(invalid="ignore"):
        padded[:, :count] = terms
    total = tree.evaluate(list(padded), _add, partial(ieee.jitted_rounded, dtype=dtype))
    return np.asarray(total)[:count]


def sum_spans(terms: Array | np.ndarray, spans: Sequence[Span], dtype: str) -> Array:
    """Sum [ranks ...] -> [...], held in float64. Each span of the flattened elements has its own tree of adds.

    Elements past the last span are padding, and come out as zero.
    """
    shape = terms.shape[1:]
    count = math.prod(shape)
    flat = xp.asarray(terms).reshape(len(terms), count)
    if is_staging():
        rounded = partial(ieee.jitted_rounded, dtype=dtype)
        sums = [tree.evaluate(list(to_float64(flat[:, start:stop])), _add, rounded) for start, stop, tree in spans]
        padding = xp.zeros(count - sum(map(len, sums)))
        return xp.concatenate([*sums, padding]).reshape(shape)

    ranges_by_tree = defaultdict(list)
    for start, stop, tree in spans:
        ranges_by_tree[tree].append(np.arange(start, stop))
    totals = np.zeros(count)
    for tree, ranges in ranges_by_tree.items():
        indices = np.concatenate(ranges)
        for tile in np.split(indices, range(TILE, len(indices), TILE)):
            totals[tile] = _sum_tile(flat[:, tile], tree, dtype)
    return to_float64(totals.reshape(shape))


def sum_in_order(terms: Any, tree: Sum) -> Array:
    """Sum [ranks ...] -> [...] with one tree for all elements, in the terms' dtype."""
    dtype = terms.dtype.name
    return to_dtype(sum_spans(terms, [Span(0, terms[0].size, tree)], dtype), dtype)


def sum_and_scatter(terms: Array, order: Order, dtype: str) -> Any:
    """Sum [ranks T ...] and return each rank's rows [ranks T/r ...], held in float64."""
    ranks, rows, *row_shape = terms.shape
    message_bytes = terms.size // ranks * DTYPES[dtype].itemsize
    shard_rows = ceil_div(rows, ranks)
    padded = xp.pad(terms, [(0, 0), (0, shard_rows * ranks - rows)] + [(0, 0)] * len(row_shape))
    shard_size = padded.size // ranks**2
    spans = [
        Span(owner * shard_size, (owner + 1) * shard_size, reduce_scatter_sum(order, ranks, message_bytes, owner))
        for owner in range(ranks)
    ]
    return xp.asarray(sum_spans(padded, spans, dtype)).reshape(ranks, shard_rows, *row_shape)


def checked_by_rank(x: ArrayLike, dimensions: int, dtypes: Collection[str] = DTYPES) -> Array:
    """Return x on the CPU, or raise `InputError` unless it has a rank or more and at least `dimensions` dimensions."""
    terms = on_cpu(x, dtypes)
    if terms.ndim < dimensions or not len(terms):
        raise InputError(f"got shape {list(terms.shape)}; give [ranks, {'T, ' * (dimensions - 1)}...]")
    return terms


def _all_reduce_backward(grad: Array, x: Array, **_: Any) -> dict[str, Array]:
    return {"x": xp.broadcast_to(grad, x.shape)}


@traceable(_all_reduce_backward)
def all_reduce(x: ArrayLike, *, order: str | Order = "rank") -> Array:
    """Return the sum that every rank receives, added in `order`: [ranks, ...] -> [...]."""
    terms = checked_by_rank(x, 1)
    spans = all_reduce_spans(as_order(order), len(terms), terms.size // len(terms), terms.dtype.itemsize)
    return to_dtype(sum_spans(terms, spans, terms.dtype.name), terms.dtype.name)


def _reduce_scatter_backward(grad: Array, x: Array, **_: Any) -> dict[str, Array]:
    return {"x": xp.broadcast_to(all_gather(grad, rows=x.shape[1]), x.shape)}


@traceable(_reduce_scatter_backward)
def reduce_scatter(x: ArrayLike, *, order: str | Order = "rank") -> Array:
    """Return each rank's rows of the sum, added in `order`: [ranks, T, ...] -> [ranks, ceil(T / ranks), ...].

    Rows past T are zero.
    """
    terms = checked_by_rank(x, 2)
    return to_dtype(sum_and_scatter(to_float64(terms), as_order(order), terms.dtype.name), terms.dtype.name)


def _all_gather_backward(grad: Array, x: Array, **_: Any) -> dict[str, Array]:
    padding = [(0, x.shape[0] * x.shape[1] - len(grad))] + [(0, 0)] * (grad.ndim - 1)
    return {"x": xp.pad(grad, padding).reshape(x.shape)}


@traceable(_all_gather_backward)
def all_gather(x: ArrayLike, *, rows: int | None = None) -> Array:
    """Return the rows that every rank receives, or the first `rows` of them: [ranks, T/r, ...] -> [T, ...]."""
    shards = xp.asarray(checked_by_rank(x, 2))
    return on_cpu(shards.reshape(shards.shape[0] * shards.shape[1], *shards.shape[2:])[:rows])
