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
    return add(logits, widen(bias))


@with_wide_vectors("dtype", "arithmetic")
def wide_logits(x: Array, weight: Array, dtype: str, arithmetic: str) -> Array:
    """For a float32 weight: it is cut into three terms of the dtype, whose chains are added from the least up."""
    left, chains = widen(weight), []
    for _ in range(1 if dtype == "float32" else 3):
        chains.append(dot(x, term := rounded(left, dtype), dtype, arithmetic))
        left = sub(left, term)
    return reduce(add, reversed(chains))


def best(scores: Any, count: int, xp: Any = jnp) -> Any:
    """Which are the largest of each row. Ties go to the lowest id."""
    return xp.argsort(xp.argsort(-scores, axis=1, stable=True), axis=1) < count


def _in_best_groups(scores: Array, router: RouterSpec) -> Array:
    ordered = jnp.sort(scores.reshape(len(scores), router.groups, -1), axis=2)
    of_groups = add(ordered[..., -1], ordered[..., -2]) if router.sigmoid else ordered[..., -1]
    return jnp.where(best(of_groups, router.chosen_groups).repeat(ordered.shape[2], axis=1), scores, -jnp.inf)


@partial(jax.jit, static_argnames="spec")
def route(logits: Array, spec: ExpertsSpec, scale: float, bias: Array | None = None) -> tuple[Array, Array]:
    """fp32 [T E] -> whether each token takes each expert, and with what fp32 weight. Sigmoids need their `bias`."""
    if bias is None:
        scores, terms = logits, exp2(mul(sub(logits, logits.max(axis=1, keepdims=True)), LOG2_E))
    else:
        terms = div(1.0, add(1.0, exp2(mul(logits, -LOG2_E))))
        scores = add(terms, widen(bias))
    taken = best(_in_best_groups(scores, spec.router) if spec.router.groups > 1 else scores, spec.chosen)
    total = pairwise_sum(jnp.where(taken, terms, 0.0) if spec.normalised else terms)
    if bias is not None:
        total = add(total, LEAST_SIGMOID_SUM) if spec.normalised else jnp.ones_like(total)
    return taken, mul(div(terms, total), scale)


@jax.jit
def add_weighted(total: Array, outputs: Array, weights: Array) -> Array:
    """[T D], [T D], [T] -> [T D] in fp32. The product is rounded before it is added."""
    return add(total, mul(outputs, weights[:, None]))
