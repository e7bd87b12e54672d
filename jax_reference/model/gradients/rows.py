"""The gradients of the row-wise layers. Each computes in fp32, and rounds an activation's gradient once."""

import jax.numpy as jnp
from jax import Array, lax

from samesum.core.model.spec import CLAMPED, SILU, ActivationSpec, ExpertsSpec
from samesum.core.numerics.constants import GELU_SLOPE, GRADIENT_ROWS, LOG2_E, to_exponent
from samesum.jax_reference.ieee import add, div, mul, rounded, sub
from samesum.jax_reference.model.functions import exp2, pairwise_sum
from samesum.jax_reference.model.layers import gelu_exponent, inverse_rms, softmax_total


def fold(terms: Array) -> Array:
    """Add [terms ...] from left to right in fp32, starting from zero -> [...]."""
    total, _ = lax.scan(lambda total, term: (add(total, term), None), jnp.zeros(terms.shape[1:]), terms)
    return total


def sum_over_rows(x: Array) -> Array:
    """Sum [T ...] -> fp32 [...]. Each block of rows is summed pairwise, and the blocks are added from left to right."""
    padded = jnp.pad(x, [(0, -len(x) % GRADIENT_ROWS)] + [(0, 0)] * (x.ndim - 1))
    blocks = padded.reshape(len(padded) // GRADIENT_ROWS, GRADIENT_ROWS, *x.shape[1:])
    return fold(pairwise_sum(jnp.moveaxis(blocks, 1, -1))[..., 0])


def add_to_rows(totals: Array, rows: Array, terms: Array) -> Array:
    """Add each of the terms [N ...] to its row of `totals`, one after the other, in fp32."""

    def add_term(totals: Array, row_and_term: tuple[Array, Array]) -> tuple[Array, None]:
        row, term = row_and_term
        return totals.at[row].set(add(totals[row], term)), None

    totals, _ = lax.scan(add_term, totals, (rows, terms))
    return totals


def embedding(grad: Array, tokens: Array, vocabulary: int) -> Array:
    """Return the table's fp32 gradient [V D], from grad [T D]. A row adds its tokens in ascending position.

    A token past the table's end adds nothing.
    """
    return add_to_rows(jnp.zeros((vocabulary, grad.shape[1])), tokens, grad)


def norm_terms(grad: Array, x: Array, weight: Array, eps: float, dtype: str) -> tuple[Array, Array]:
    """Return RMSNorm's gradient for x [T ... n], and each row's fp32 term of the weight's."""
    scale = inverse_rms(x, eps)
    normed = mul(x, scale)
    grad_normed = mul(grad, weight)
    projection = div(pairwise_sum(mul(grad_normed, normed)), float(x.shape[-1]))
    grad_x = mul(sub(grad_normed, mul(normed, projection)), scale)
    return rounded(grad_x, dtype), mul(grad, normed)


def norm(grad: Array, x: Array, weight: Array, eps: float, dtype: str) -> tuple[Array, Array]:
    """Return RMSNorm's gradients for x [T ... n] and for the weight. The weight's is fp32, and summed over T only."""
    grad_x, terms = norm_terms(grad, x, weight, eps, dtype)
    return grad_x, sum_over_rows(terms)


def swiglu(grad: Array, gate: Array, up: Array, dtype: str) -> tuple[Array, Array]:
    """Return the gradients of silu(gate) * up for the gate and for up."""
    sigmoid = div(1.0, add(1.0, exp2(mul(gate, -LOG2_E))))
    slope = mul(sigmoid, add(1.0, mul(gate, sub(1.0, sigmoid))))
    grad_gate = rounded(mul(mul(grad, up), slope), dtype)
    grad_up = rounded(mul(grad, mul(gate, sigmoid)), dtype)
    return grad_gate, grad_up


def _clamped(grad: Array, gate: Array, up: Array, spec: ActivationSpec, dtype: str) -> tuple[Array, Array]:
    """Return the clamped activation's two gradients. As in PyTorch, a value at its limit still has a gradient."""
    clamped_gate = jnp.minimum(gate, spec.limit)
    shifted_up = add(jnp.clip(up, -spec.limit, spec.limit), 1.0)
    sigmoid = div(1.0, add(1.0, exp2(mul(clamped_gate, to_exponent(spec.alpha)))))
    slope = mul(sigmoid, add(1.0, mul(mul(clamped_gate, sub(1.0, sigmoid)), spec.alpha)))
    grad_gate = rounded(mul(mul(grad, shifted_up), slope), dtype)
    grad_up = rounded(mul(grad, mul(clamped_gate, sigmoid)), dtype)
    return jnp.where(gate > spec.limit, 0.0, grad_gate), jnp.where(jnp.abs(up) > spec.limit, 0.0, grad_up)


def glu(grad: Array, gate: Array, up: Array, spec: ActivationSpec, dtype: str) -> tuple[Array, Array]:
    """Return the gradients of activation(gate) * up for the gate and for up."""
    if spec.kind == SILU:
        return swiglu(grad, gate, up, dtype)
    if spec.kind == CLAMPED:
        return _clamped(grad, gate, up, spec, dtype)
    # GELU is the gate times a sigmoid, whose argument is a cubic in the gate.
    sigmoid = div(1.0, add(1.0, exp2(gelu_exponent(gate))))
    argument_slope = add(mul(mul(gate, gate), GELU_SLOPE[0]), GELU_SLOPE[1])
    slope = mul(sigmoid, add(1.0, mul(mul(gate, sub(1.0, sigmoid)), argument_slope)))
    grad_gate = rounded(mul(mul(grad, up), slope), dtype)
    grad_up = rounded(mul(grad, mul(gate, sigmoid)), dtype)
    return grad_gate, grad_up


def soft_cap(grad: Array, capped: Array, cap: float) -> Array:
    """Return the fp32 gradient of the logits before the cap, from the `capped` ones."""
    tanh = div(capped, cap)
    return mul(grad, sub(1.0, mul(tanh, tanh)))


def logprobs(grad: Array, logits: Array, targets: Array, scales: tuple[float, float], dtype: str) -> Array:
    """Return the gradient of the logits [T V], from that of the targets' logprobs [T]."""
    base_2_scale, inverse_temperature = scales
    shifted = sub(logits, logits.max(axis=1, keepdims=True))
    terms = exp2(mul(shifted, base_2_scale))
    one_hot = jnp.where(jnp.arange(logits.shape[1]) == targets[:, None], 1.0, 0.0)
    probabilities = mul(terms, div(1.0, softmax_total(logits, base_2_scale))[:, None])
    scaled_grad = mul(grad, inverse_temperature)[:, None]
    return rounded(mul(sub(one_hot, probabilities), scaled_grad), dtype)


def route(grad: Array, shares: Array, logits: Array, spec: ExpertsSpec, scale: float, dtype: str) -> Array:
    """Return the gradient of the router's logits [T E], from that of the experts' weights, `scale` times `shares`."""
    grad_shares = mul(grad, scale)
    if spec.normalised or not spec.router.sigmoid:  # the shares were divided by their sum
        grad_shares = sub(grad_shares, pairwise_sum(mul(shares, grad_shares)))
    slopes = shares
    if spec.router.sigmoid:  # 1 - sigmoid(x) is 1 / (1 + e^x)
        slopes = div(shares, add(1.0, exp2(mul(logits, LOG2_E))))
    return rounded(mul(slopes, grad_shares), dtype)
