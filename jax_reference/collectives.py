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


def _sum_tile(terms: np.ndarray, how: Sum, dtype: str) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        (padded := np.zeros((len(terms), TILE)))[:, : terms.shape[1]] = terms
    return np.asarray(how.evaluate(list(padded), _add, partial(ieee.jitted_rounded, dtype=dtype)))[: terms.shape[1]]


def sum_spans(terms: Array | np.ndarray, spans: Sequence[Span], dtype: str) -> Array:
    """[ranks ...] -> [...], held in float64. Elements past the last span are padding, and come out as zero."""
    flat = xp.asarray(terms).reshape(len(terms), count := math.prod(terms.shape[1:]))
    if is_staging():
        rounded = partial(ieee.jitted_rounded, dtype=dtype)
        sums = [how.evaluate(list(to_float64(flat[:, start:stop])), _add, rounded) for start, stop, how in spans]
        return xp.concatenate([*sums, xp.zeros(count - sum(map(len, sums)))]).reshape(terms.shape[1:])
    totals, alike = np.zeros(count), defaultdict(list)
    for start, stop, how in spans:
        alike[how].append(np.arange(start, stop))
    for how, parts in alike.items():
        places = np.concatenate(parts)
        for tile in np.split(places, range(TILE, len(places), TILE)):
            totals[tile] = _sum_tile(flat[:, tile], how, dtype)
    return to_float64(totals.reshape(terms.shape[1:]))


def sum_in_order(terms: Any, how: Sum) -> Array:
    """[ranks ...] -> [...], in the terms' dtype."""
    dtype = terms.dtype.name
    return to_dtype(sum_spans(terms, [Span(0, terms[0].size, how)], dtype), dtype)


def sum_and_scatter(terms: Array, order: Order, dtype: str) -> Any:
    """[ranks T ...] -> [ranks T/r ...], held in float64."""
    ranks, rows, *rest = terms.shape
    size = terms.size // ranks * DTYPES[dtype].itemsize
    own = ceil_div(rows, ranks)
    padded = xp.pad(terms, [(0, 0), (0, own * ranks - rows)] + [(0, 0)] * len(rest))
    part = padded.size // ranks**2
    spans = [Span(r * part, (r + 1) * part, reduce_scatter_sum(order, ranks, size, r)) for r in range(ranks)]
    return xp.asarray(sum_spans(padded, spans, dtype)).reshape(ranks, own, *rest)


def by_rank(x: ArrayLike, dimensions: int, dtypes: Collection[str] = DTYPES) -> Array:
    terms = on_cpu(x, dtypes)
    if terms.ndim < dimensions or not len(terms):
        raise InputError(f"got shape {list(terms.shape)}; give [ranks, {'T, ' * (dimensions - 1)}...]")
    return terms


def _all_reduce_backward(grad: Array, x: Array, **_: Any) -> dict[str, Array]:
    return {"x": xp.broadcast_to(grad, x.shape)}


@traceable(_all_reduce_backward)
def all_reduce(x: ArrayLike, *, order: str | Order = "rank") -> Array:
    """[ranks, ...] -> [...]: the sum that every rank receives."""
    terms = by_rank(x, 1)
    spans = all_reduce_spans(as_order(order), len(terms), terms.size // len(terms), terms.dtype.itemsize)
    return to_dtype(sum_spans(terms, spans, terms.dtype.name), terms.dtype.name)


def _reduce_scatter_backward(grad: Array, x: Array, **_: Any) -> dict[str, Array]:
    return {"x": xp.broadcast_to(all_gather(grad, rows=x.shape[1]), x.shape)}


@traceable(_reduce_scatter_backward)
def reduce_scatter(x: ArrayLike, *, order: str | Order = "rank") -> Array:
    """[ranks, T, ...] -> [ranks, ceil(T / ranks), ...]: each rank's rows of the sum. Rows past T are zero."""
    terms = by_rank(x, 2)
    return to_dtype(sum_and_scatter(to_float64(terms), as_order(order), terms.dtype.name), terms.dtype.name)


def _all_gather_backward(grad: Array, x: Array, **_: Any) -> dict[str, Array]:
    padding = [(0, x.shape[0] * x.shape[1] - len(grad))] + [(0, 0)] * (grad.ndim - 1)
    return {"x": xp.pad(grad, padding).reshape(x.shape)}


@traceable(_all_gather_backward)
def all_gather(x: ArrayLike, *, rows: int | None = None) -> Array:
    """[ranks, T/r, ...] -> [T, ...]: the rows that every rank receives, the first `rows` of them if given."""
    parts = xp.asarray(by_rank(x, 2))
    return on_cpu(parts.reshape(parts.shape[0] * parts.shape[1], *parts.shape[2:])[:rows])
