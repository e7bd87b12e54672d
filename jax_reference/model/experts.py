"""Routing, and the sum of the experts' outputs."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from samesum.core.numerics.constants import LOG2_E
from samesum.jax_reference.ieee import add, div, mul, sub, widen
from samesum.jax_reference.model.functions import exp2, pairwise_sum


@jax.jit
def with_bias(logits: Array, bias: Array) -> Array:
    return add(logits, widen(bias))


@partial(jax.jit, static_argnames=("chosen", "normalised"))
def route(logits: Array, chosen: int, normalised: bool, scale: float) -> tuple[Array, Array]:
    """fp32 [T E] -> whether each token takes each expert, and with what fp32 weight. Ties go to the lowest id."""
    taken = jnp.argsort(jnp.argsort(-logits, axis=1, stable=True), axis=1) < chosen
    terms = exp2(mul(sub(logits, logits.max(axis=1, keepdims=True)), LOG2_E))
    return taken, mul(div(terms, pairwise_sum(jnp.where(taken, terms, 0.0) if normalised else terms)), scale)


@jax.jit
def add_weighted(total: Array, outputs: Array, weights: Array) -> Array:
    """[T D], [T D], [T] -> [T D] in fp32. The product is rounded before it is added."""
    return add(total, mul(outputs, weights[:, None]))
