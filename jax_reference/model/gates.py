"""The sigmoid gates of attention's result and of a shared expert, with their gradients."""

from functools import partial

import jax
from jax import Array

from samesum.jax_reference.ieee import add, mul, rounded, sub
from samesum.jax_reference.model.functions import pairwise_sum, sigmoid


@partial(jax.jit, static_argnames="dtype")
def gate_heads(heads: Array, gates: Array, dtype: str) -> Array:
    """Multiply each element of the heads' results by the sigmoid of its gate, and round once."""
    return rounded(mul(heads, sigmoid(gates)), dtype)


def gate_heads_backward(grad: Array, heads: Array, gates: Array, dtype: str) -> tuple[Array, Array]:
    """Return the gradients of `gate_heads` for the heads and for the gates."""
    factors = sigmoid(gates)
    slopes = mul(factors, sub(1.0, factors))
    return rounded(mul(grad, factors), dtype), rounded(mul(mul(grad, heads), slopes), dtype)


@partial(jax.jit, static_argnames="dtype")
def gated_plus(x: Array, y: Array, logits: Array, dtype: str) -> Array:
    """Return x + y * sigmoid(logits), for x and y [T D] and fp32 logits [T 1]. The product is rounded to fp32."""
    return rounded(add(x, mul(y, sigmoid(logits))), dtype)


def gated_plus_backward(grad: Array, y: Array, logits: Array, dtype: str) -> tuple[Array, Array]:
    """Return the gradients of `gated_plus` for y and for the logits. A logit's sums its row's products pairwise."""
    factors = sigmoid(logits)
    slopes = mul(factors, sub(1.0, factors))
    grad_logits = mul(pairwise_sum(mul(grad, y)), slopes)
    return rounded(mul(grad, factors), dtype), rounded(grad_logits, dtype)
