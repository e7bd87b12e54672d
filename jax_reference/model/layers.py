"""The row-wise layers. Each computes in fp32 and rounds to the model's dtype once, at its end."""

from functools import partial
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from samesum.core.model.spec import CLAMPED, SILU, ActivationSpec
from samesum.core.numerics.constants import (
    BEST_TOKEN,
    EXP_SUM_BITS,
    EXP_SUM_DROPPED_BITS,
    GELU,
    LOG2_E,
    fp32,
    to_exponent,
)
from samesum.jax_reference import ieee
from samesum.jax_reference.dots import dot_with_weight, with_wide_vectors
from samesum.jax_reference.ieee import add, div, mul, rounded, sub
from samesum.jax_reference.model.functions import exp2, log, pairwise_sum


@jax.jit
def embed(tokens: Array, table: Array) -> Array:
    """Look up the tokens [T] in the table [V D] -> [T D]."""
    return ieee.widen(lax.bitcast_convert_type(ieee.raw_bits(table)[tokens], table.dtype))


@partial(jax.jit, static_argnames="dtype")
def _times(x: Array, factor: float, dtype: str) -> Array:
    return rounded(mul(x, factor), dtype)


def times(x: Any, factor: float, dtype: str) -> Array:
    """Return x * factor, rounded to fp32 and then to the dtype. A factor of 1 returns x itself."""
    return x if factor == 1 else _times(x, factor, dtype)


@partial(jax.jit, static_argnames="dtype")
def times_by_row(x: Array, factors: Array, dtype: str) -> Array:
    """Return x [T heads d] times fp32 `factors` [T], rounded to fp32 and then to the dtype."""
    return rounded(mul(x, ieee.widen(factors)[:, None, None]), dtype)


@partial(jax.jit, static_argnames="dtype")
def plus(x: Array, y: Array, dtype: str) -> Array:
    """Return x + y, rounded to fp32 and then to the dtype."""
    return rounded(add(x, y), dtype)


@with_wide_vectors("borders", "dtype", "arithmetic")
def chains(x: Array, weight: Array, borders: tuple[int, ...], dtype: str, arithmetic: str) -> Array:
    """Multiply x [T K] by a weight [N K], with K cut at `borders` -> fp32 [parts T N]. Each part is one chain.

    The weight is an array of `dtype`, or holds such numbers in float64.
    """
    parts = list(pairwise(borders))
    longest = max(stop - start for start, stop in parts)

    def cut(whole: Array) -> Array:
        """Stack the parts, padded with zeros: [rows K] -> [parts rows longest]."""
        pieces = [whole[:, start:stop] for start, stop in parts]
        return jnp.stack([jnp.pad(piece, ((0, 0), (0, longest - piece.shape[1]))) for piece in pieces])

    def chain(part: tuple[Array, Array]) -> Array:
        x_part, weight_part = part
        return dot_with_weight(x_part, weight_part, dtype, arithmetic)

    held = weight if weight.dtype == jnp.float64 else ieee.raw_bits(weight)
    if borders == (0, x.shape[1]):  # this saves two copies of the weight
        return chain((x, held))[None]
    return lax.map(chain, (cut(x), cut(held)))


@with_wide_vectors("borders", "arithmetic")
def partials(x: Array, weight: Array, bias: Array | None, borders: tuple[int, ...], arithmetic: str) -> Array:
    """Multiply x [T K] by a weight [N K], with K cut at `borders` -> [parts T N]. Each part is one rounded chain."""
    dtype = weight.dtype.name
    return close_leaves(chains(x, weight, borders, dtype, arithmetic), bias, borders, dtype)


@partial(jax.jit, static_argnames=("borders", "dtype"))
def close_leaves(sums: Array, bias: Array | None, borders: tuple[int, ...], dtype: str) -> Array:
    """Add the bias to the first of the fp32 sums [parts T N], and then round each to the dtype.

    An empty part becomes -0.0, which changes no sum.
    """
    is_empty = jnp.array([start == stop for start, stop in pairwise(borders)])
    sums = jnp.where(is_empty[:, None, None], -0.0, sums)
    if bias is not None:
        sums = sums.at[0].set(add(sums[0], ieee.widen(bias)))
    return rounded(sums, dtype)


@with_wide_vectors("arithmetic")
def logits(x: Array, head: Array, arithmetic: str) -> Array:
    """Multiply x [T D] by the head [V D] -> [T V]. Each logit is one chain, and is left in fp32."""
    return dot_with_weight(x, ieee.raw_bits(head), head.dtype.name, arithmetic)


def inverse_rms(x: Array, eps: float) -> Array:
    """Return 1 / sqrt(mean(x^2) + eps) in fp32: [... n] -> [... 1]. The squares are summed pairwise."""
    mean_square = div(pairwise_sum(mul(x, x)), float(x.shape[-1]))
    return div(1.0, ieee.sqrt(add(mean_square, fp32(eps))))


def norm_weight(weight: Array, offset: float) -> Array:
    """Widen a norm's weight, and add its offset in fp32."""
    return add(ieee.widen(weight), offset) if offset else ieee.widen(weight)


@partial(jax.jit, static_argnames=("eps", "offset"))
def norm(x: Array, weight: Array, eps: float, offset: float = 0.0) -> Array:
    """Apply RMSNorm over the last axis, as (x * inverse_rms) * weight, and round to the weight's dtype."""
    normed = mul(x, inverse_rms(x, eps))
    return rounded(mul(normed, norm_weight(weight, offset)), weight.dtype.name)


@partial(jax.jit, static_argnames=("eps", "offset"))
def add_norm(x: Array, residual: Array, weight: Array, eps: float, offset: float = 0.0) -> tuple[Array, Array]:
    """Return the norm of x + residual, and that sum. The sum is rounded to the dtype before the norm reads it."""
    residual = plus(x, residual, weight.dtype.name)
    return norm(residual, weight, eps, offset), residual


@partial(jax.jit, static_argnames="dtype")
def rope(x: Array, cos: Array, sin: Array, dtype: str) -> Array:
    """Rotate the pairs (i, i + r/2) of the first r columns of x [T heads d]. The cosines and sines are [T r/2]."""
    half = cos.shape[1]
    low, high, unrotated = jnp.split(x, [half, 2 * half], axis=-1)
    cos, sin = ieee.widen(cos)[:, None], ieee.widen(sin)[:, None]
    rotated = [sub(mul(low, cos), mul(high, sin)), add(mul(high, cos), mul(low, sin))]
    return rounded(jnp.concatenate([*rotated, unrotated], axis=-1), dtype)


@partial(jax.jit, static_argnames="dtype")
def swiglu(gate: Array, up: Array, dtype: str) -> Array:
    """Return (gate / (1 + e^-gate)) * up."""
    silu = div(gate, add(1.0, exp2(mul(gate, -LOG2_E))))
    return rounded(mul(silu, up), dtype)


def gelu_exponent(gate: Array) -> Array:
    """Return the y for which the tanh form of GELU is gate / (1 + 2^y)."""
    return mul(gate, add(mul(mul(gate, gate), GELU[0]), GELU[1]))


@partial(jax.jit, static_argnames=("spec", "dtype"))
def glu(gate: Array, up: Array, spec: ActivationSpec, dtype: str) -> Array:
    """Return activation(gate) * up. Every kind of activation has the form gate / (1 + 2^exponent)."""
    if spec.kind == SILU:
        return swiglu(gate, up, dtype)
    if spec.kind == CLAMPED:
        gate = jnp.minimum(gate, spec.limit)
        up = add(jnp.clip(up, -spec.limit, spec.limit), 1.0)
        exponent = mul(gate, to_exponent(spec.alpha))
    else:
        exponent = gelu_exponent(gate)
    activated = div(gate, add(1.0, exp2(exponent)))
    return rounded(mul(activated, up), dtype)


@partial(jax.jit, static_argnames="cap")
def soft_cap(logits: Array, cap: float) -> Array:
    """Return cap * tanh(logits / cap) in fp32, with tanh y = 2 / (1 + e^-2y) - 1."""
    exponential = exp2(mul(logits, to_exponent(2 / cap)))
    tanh = sub(div(2.0, add(1.0, exponential)), 1.0)
    return mul(tanh, cap)


def softmax_weights(logits: Array, scale: Array | float) -> Array:
    """Return 2^((logit - best) * scale) for logits [T V], as fixed-point integers whose sum has no order."""
    shifted = sub(logits, jnp.max(logits, axis=1, keepdims=True))
    return jnp.round(exp2(mul(shifted, scale)) * 2.0**EXP_SUM_BITS).astype(jnp.int64)


def as_total(weights: Array) -> Array:
    """Sum fixed-point weights [T V] exactly, drop the lowest bits, and round to fp32 -> [T]."""
    total = weights.sum(axis=1) >> EXP_SUM_DROPPED_BITS
    return rounded(total.astype(jnp.float64)) * 2.0 ** (EXP_SUM_DROPPED_BITS - EXP_SUM_BITS)


def softmax_total(logits: Array, scale: float) -> Array:
    """Return the sum of 2^((logit - best) * scale) over each row: [T V] -> [T]."""
    return as_total(softmax_weights(logits, scale))


@jax.jit
def logprobs(logits: Array, targets: Array, scales: tuple[float, float] = (LOG2_E, 1.0)) -> tuple[Array, Array]:
    """From logits [T V] and targets [T], return the tokens and their float32 logprobs.

    A target of BEST_TOKEN stands for the likeliest token, and ties go to the lowest. `scales` are a temperature's
    `logit_scales`. The softmax's terms are summed as integers, so the sum has no order.
    """
    tokens = jnp.where(targets == BEST_TOKEN, jnp.argmax(logits, axis=1), targets)
    shifted = sub(logits, jnp.max(logits, axis=1, keepdims=True))
    total = softmax_total(logits, scales[0])
    chosen = jnp.take_along_axis(shifted, tokens[:, None], axis=1)[:, 0]
    return tokens, ieee.narrow(sub(mul(chosen, scales[1]), log(total)), "float32")
