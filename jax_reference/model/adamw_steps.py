"""The steps of AdamW and of the gradient's exact norm, which the learner and `adamw` share."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from samesum.core.training.recipe import Update
from samesum.jax_reference.ieee import Value, add, div, mul, raw_bits, sqrt, sub


class Advanced(NamedTuple):
    """A tensor's new moments, and the step that its master weights take. All are fp32, held in float64."""

    first_moment: Array
    second_moment: Array
    step: Array


def advance(update: Update, grad: Array, m: Array, v: Array) -> Advanced:
    """Clip a gradient and add it to the moments, as `Update` states it."""
    grad = mul(grad, update.clip)
    m = add(mul(m, update.beta1), mul(grad, update.share1))
    v = add(mul(v, update.beta2), mul(mul(grad, grad), update.share2))
    denominator = add(mul(sqrt(v), update.correction), update.eps)
    return Advanced(m, v, mul(update.rate, div(m, denominator)))


def stepped(master: Array, decay: Value, step: Array) -> Array:
    """Decay the master weights, and take the step."""
    return sub(mul(master, decay), step)


@jax.jit
def mantissas_by_exponent(squares: Array) -> Array:
    """For each of float32's 256 exponent fields, sum the integer mantissas of the squares that have it."""
    bits = raw_bits(squares).astype(jnp.int64)
    exponent_field = (bits >> 23) & 0xFF
    leading_bit = jnp.where(exponent_field > 0, 1 << 23, 0)
    return jnp.zeros(256, jnp.int64).at[exponent_field].add((bits & 0x7FFFFF) | leading_bit)
