"""The gradients of the row-wise layers. Each computes in fp32, and rounds an activation's gradient once."""

import jax.numpy as jnp
from jax import Array, lax

from samesum.core.model.spec import CLAMPED, SILU, ActivationSpec, ExpertsSpec
from samesum.core.numerics.constants import GELU_SLOPE, GRADIENT_ROWS, LOG2_E, to_exponent
from samesum.jax_reference.ieee import add, div, mul, rounded, sub
from samesum.jax_reference.model.functions import exp2, pairwise_sum
from samesum.jax_reference.model.layers import gelu_exponent, inverse_rms, softmax_total


def fold(terms: Array) -> Array:
    """[terms ...] -> fp32 [...], added left to right"""
    return lax.scan(lambda total, own: (add(total, own), None), jnp.zeros(terms.shape[1:]), terms)[0]


def sum_over_rows(x: Array) -> Array:
    """[T ...] -> fp32 [...]. Each block of rows is summed pairwise, and the blocks are folded."""
    padded = jnp.pad(x, [(0, -len(x) % GRADIENT_ROWS)] + [(0, 0)] * (x.ndim - 1))
    blocks = padded.reshape(len(padded) // GRADIENT_ROWS, GRADIENT_ROWS, *x.shape[1:])
    return fold(pairwise_sum(jnp.moveaxis(blocks, 1, -1))[..., 0])


def embedding(grad: Array, tokens: Array, vocabulary: int) -> Array:
    """[T D], [T] -> fp32 [V D]. A row adds its tokens in ascending position."""

    def step(table: Array, own: tuple[Array, Array]) -> tuple[Array, None]:
        return table.at[own[0]].set(add(table[own[0]], own[1])), None

    return lax.scan(step, jnp.zeros((vocabulary, grad.shape[1])), (tokens, grad))[0]


def norm(grad: Array, x: Array, weight: Array, eps: float, dtype: str) -> tuple[Array, Array]:
    """[T ... n] twice -> the gradient of x, and in fp32 that of the weight, summed over T only"""
    normed, weighted = mul(x, scale := inverse_rms(x, eps)), mul(grad, weight)
    along = div(pairwise_sum(mul(weighted, normed)), float(x.shape[-1]))
    return rounded(mul(sub(weighted, mul(normed, along)), scale), dtype), sum_over_rows(mul(grad, normed))


def swiglu(grad: Array, gate: Array, up: Array, dtype: str) -> tuple[Array, Array]:
    sigmoid = div(1.0, add(1.0, exp2(mul(gate, -LOG2_E))))
    slope = mul(sigmoid, add(1.0, mul(gate, sub(1.0, sigmoid))))
    return rounded(mul(mul(grad, up), slope), dtype), rounded(mul(grad, mul(gate, sigmoid)), dtype)


def _clamped(grad: Array, gate: Array, up: Array, spec: ActivationSpec, dtype: str) -> tuple[Array, Array]:
    """As in PyTorch, a value at its limit still has a gradient."""
    low, factor = jnp.minimum(gate, spec.limit), add(jnp.clip(up, -spec.limit, spec.limit), 1.0)
    sigmoid = div(1.0, add(1.0, exp2(mul(low, to_exponent(spec.alpha)))))
    slope = mul(sigmoid, add(1.0, mul(mul(low, sub(1.0, sigmoid)), spec.alpha)))
    of_gate, of_up = rounded(mul(mul(grad, factor), slope), dtype), rounded(mul(grad, mul(low, sigmoid)), dtype)
    return jnp.where(gate > spec.limit, 0.0, of_gate), jnp.where(jnp.abs(up) > spec.limit, 0.0, of_up)


def glu(grad: Array, gate: Array, up: Array, spec: ActivationSpec, dtype: str) -> tuple[Array, Array]:
    """GELU is the gate times a sigmoid, whose argument has the slope `inner`."""
    if spec.kind == SILU:
        return swiglu(grad, gate, up, dtype)
    if spec.kind == CLAMPED:
        return _clamped(grad, gate, up, spec, dtype)
    sigmoid = div(1.0, add(1.0, exp2(gelu_exponent(gate))))
    inner = add(mul(mul(gate, gate), GELU_SLOPE[0]), GELU_SLOPE[1])
    slope = mul(sigmoid, add(1.0, mul(mul(gate, sub(1.0, sigmoid)), inner)))
    return rounded(mul(mul(grad, up), slope), dtype), rounded(mul(grad, mul(gate, sigmoid)), dtype)


def soft_cap(grad: Array, capped: Array, cap: float) -> Array:
    tanh = div(capped, cap)
    return mul(grad, sub(1.0, mul(tanh, tanh)))


def logprobs(grad: Array, logits: Array, targets: Array, scales: tuple[float, float], dtype: str) -> Array:
    """[T], [T V], [T] -> the gradient of the logits"""
    terms = exp2(mul(sub(logits, logits.max(axis=1, keepdims=True)), scales[0]))
    chosen = jnp.where(jnp.arange(logits.shape[1]) == targets[:, None], 1.0, 0.0)
    probabilities = mul(terms, div(1.0, softmax_total(logits, scales[0]))[:, None])
    return rounded(mul(sub(chosen, probabilities), mul(grad, scales[1])[:, None]), dtype)


def route(grad: Array, shares: Array, logits: Array, spec: ExpertsSpec, scale: float, dtype: str) -> Array:
    """The gradient of the experts' weights [T E], which are `scale` times their `shares` -> that of the logits"""
    scaled, sigmoid = mul(grad, scale), spec.router.sigmoid
    if spec.normalised or not sigmoid:
        scaled = sub(scaled, pairwise_sum(mul(shares, scaled)))
    slopes = div(shares, add(1.0, exp2(mul(logits, LOG2_E)))) if sigmoid else shares
    return rounded(mul(slopes, scaled), dtype)
