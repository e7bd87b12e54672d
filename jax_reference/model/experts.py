"""Routing, and the sum of the experts' outputs."""

from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from samesum.core.model.spec import ExpertsSpec, RouterSpec
from samesum.core.numerics.constants import LEAST_SIGMOID_SUM, LOG2_E
from samesum.jax_reference.dots import dot, with_wide_vectors
from samesum.jax_reference.ieee import add, div, mul, rounded, sub, widen
from samesum.jax_reference.model.functions import exp2, pairwise_sum


@jax.jit
def with_bias(logits: Array, bias: Array) -> Array:
    """Add the router's bias [E] to its logits [T E], in fp32."""
    return add(logits, widen(bias))


@with_wide_vectors("dtype", "arithmetic")
def wide_logits(x: Array, weight: Array, dtype: str, arithmetic: str) -> Array:
    """Return a router's fp32 logits [T E] for a float32 weight [E D].

    In a 16-bit model the weight is split into three terms of the dtype. Each has a chain, and the chains are added
    from the smallest term up.
    """
    remainder = widen(weight)
    chains = []
    for _ in range(1 if dtype == "float32" else 3):
        term = rounded(remainder, dtype)
        chains.append(dot(x, term, dtype, arithmetic))
        remainder = sub(remainder, term)
    return reduce(add, reversed(chains))


def best(scores: Any, count: int, xp: Any = jnp) -> Any:
    """Return a mask of the `count` largest scores in each row. Ties go to the lowest id."""
    descending = xp.argsort(-scores, axis=1, stable=True)
    places = xp.argsort(descending, axis=1)
    return places < count


def _in_best_groups(scores: Array, router: RouterSpec) -> Array:
    """Set to -inf the scores [T E] of the experts outside each token's best groups.

    A group's score is its largest, or for a sigmoid router the sum of its two largest.
    """
    ordered = jnp.sort(scores.reshape(len(scores), router.groups, -1), axis=2)
    group_scores = add(ordered[..., -1], ordered[..., -2]) if router.sigmoid else ordered[..., -1]
    in_chosen_group = best(group_scores, router.chosen_groups).repeat(ordered.shape[2], axis=1)
    return jnp.where(in_chosen_group, scores, -jnp.inf)


@partial(jax.jit, static_argnames="spec")
def route(logits: Array, spec: ExpertsSpec, scale: float, bias: Array | None = None) -> tuple[Array, Array]:
    """From the fp32 logits [T E], return whether each token takes each expert, and with what fp32 weight.

    A sigmoid router must give its selection `bias`, which affects only the choice. Without one, it is a softmax.
    """
    if bias is None:
        scores = logits
        shifted = sub(logits, logits.max(axis=1, keepdims=True))
        terms = exp2(mul(shifted, LOG2_E))
    else:
        terms = div(1.0, add(1.0, exp2(mul(logits, -LOG2_E))))
        scores = add(terms, widen(bias))
    if spec.router.groups > 1:
        scores = _in_best_groups(scores, spec.router)
    taken = best(scores, spec.chosen)

    total = pairwise_sum(jnp.where(taken, terms, 0.0) if spec.normalised else terms)
    if bias is not None:
        total = add(total, LEAST_SIGMOID_SUM) if spec.normalised else jnp.ones_like(total)
    return taken, mul(div(terms, total), scale)


@jax.jit
def add_weighted(total: Array, outputs: Array, weights: Array) -> Array:
    """Add an expert's outputs [T D] times their weights [T] to `total`, in fp32. The product is rounded first."""
    return add(total, mul(outputs, weights[:, None]))
