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
    """[T] -> [T D]"""
    return ieee.widen(lax.bitcast_convert_type(ieee.raw_bits(table)[tokens], table.dtype))


@partial(jax.jit, static_argnames="dtype")
def _times(x: Array, factor: float, dtype: str) -> Array:
    return rounded(mul(x, factor), dtype)


def times(x: Any, factor: float, dtype: str) -> Array:
    return x if factor == 1 else _times(x, factor, dtype)


@partial(jax.jit, static_argnames="dtype")
def plus(x: Array, y: Array, dtype: str) -> Array:
    return rounded(add(x, y), dtype)


@with_wide_vectors("borders", "arithmetic")
def partials(x: Array, weight: Array, bias: Array | None, borders: tuple[int, ...], arithmetic: str) -> Array:
    """[T K], [N K] -> [parts T N]: one rounded chain between each two borders of K."""
    dtype, parts = weight.dtype.name, list(pairwise(borders))
    longest = max(stop - start for start, stop in parts)

    def cut(whole: Array) -> Array:
        return jnp.stack([jnp.pad(whole[:, a:b], ((0, 0), (0, longest - (b - a)))) for a, b in parts])

    chains = lax.map(
        lambda pair: dot_with_weight(pair[0], pair[1], dtype, arithmetic), (cut(x), cut(ieee.raw_bits(weight)))
    )
    return close_leaves(chains, bias, borders, dtype)


def close_leaves(chains: Array, bias: Array | None, borders: tuple[int, ...], dtype: str) -> Array:
    """The bias joins the first chain before it is rounded. An empty part is -0.0, which changes no sum."""
    chains = jnp.where(jnp.array([start == stop for start, stop in pairwise(borders)])[:, None, None], -0.0, chains)
    if bias is not None:
        chains = chains.at[0].set(add(chains[0], ieee.widen(bias)))
    return rounded(chains, dtype)


@with_wide_vectors("arithmetic")
def logits(x: Array, head: Array, arithmetic: str) -> Array:
    """[T D], [V D] -> [T V], left in fp32."""
    return dot_with_weight(x, ieee.raw_bits(head), head.dtype.name, arithmetic)


def inverse_rms(x: Array, eps: float) -> Array:
    return div(1.0, ieee.sqrt(add(div(pairwise_sum(mul(x, x)), float(x.shape[-1])), fp32(eps))))


def norm_weight(weight: Array, offset: float) -> Array:
    return add(ieee.widen(weight), offset) if offset else ieee.widen(weight)


@partial(jax.jit, static_argnames=("eps", "offset"))
def norm(x: Array, weight: Array, eps: float, offset: float = 0.0) -> Array:
    """RMSNorm over the last axis."""
    return rounded(mul(mul(x, inverse_rms(x, eps)), norm_weight(weight, offset)), weight.dtype.name)


@partial(jax.jit, static_argnames=("eps", "offset"))
def add_norm(x: Array, residual: Array, weight: Array, eps: float, offset: float = 0.0) -> tuple[Array, Array]:
    """The norm of x + residual, and that sum. The sum is rounded before the norm reads it."""
    residual = plus(x, residual, weight.dtype.name)
    return norm(residual, weight, eps, offset), residual


@partial(jax.jit, static_argnames="dtype")
def rope(x: Array, cos: Array, sin: Array, dtype: str) -> Array:
    """Turns the pairs (i, i + d/2) of x [T heads d] by the angles [T d/2]."""
    low, high = jnp.split(x, 2, axis=-1)
    cos, sin = ieee.widen(cos)[:, None], ieee.widen(sin)[:, None]
    turned = [sub(mul(low, cos), mul(high, sin)), add(mul(high, cos), mul(low, sin))]
    return rounded(jnp.concatenate(turned, axis=-1), dtype)


@partial(jax.jit, static_argnames="dtype")
def swiglu(gate: Array, up: Array, dtype: str) -> Array:
    return rounded(mul(div(gate, add(1.0, exp2(mul(gate, -LOG2_E)))), up), dtype)


def gelu_exponent(gate: Array) -> Array:
    return mul(gate, add(mul(mul(gate, gate), GELU[0]), GELU[1]))


@partial(jax.jit, static_argnames=("spec", "dtype"))
def glu(gate: Array, up: Array, spec: ActivationSpec, dtype: str) -> Array:
    if spec.kind == SILU:
        return swiglu(gate, up, dtype)
    if spec.kind == CLAMPED:
        gate, up = jnp.minimum(gate, spec.limit), add(jnp.clip(up, -spec.limit, spec.limit), 1.0)
    exponent = mul(gate, to_exponent(spec.alpha)) if spec.kind == CLAMPED else gelu_exponent(gate)
    return rounded(mul(div(gate, add(1.0, exp2(exponent))), up), dtype)


@partial(jax.jit, static_argnames="cap")
def soft_cap(logits: Array, cap: float) -> Array:
    """cap tanh(x / cap) in fp32, with tanh y = 2 / (1 + e^-2y) - 1"""
    return mul(sub(div(2.0, add(1.0, exp2(mul(logits, to_exponent(2 / cap))))), 1.0), cap)


def softmax_weights(logits: Array, scale: Array | float) -> Array:
    shifted = sub(logits, jnp.max(logits, axis=1, keepdims=True))
    return jnp.round(exp2(mul(shifted, scale)) * 2.0**EXP_SUM_BITS).astype(jnp.int64)


def as_total(weights: Array) -> Array:
    """[T V] -> their sum [T], as an fp32 number"""
    total = weights.sum(axis=1) >> EXP_SUM_DROPPED_BITS
    return rounded(total.astype(jnp.float64)) * 2.0 ** (EXP_SUM_DROPPED_BITS - EXP_SUM_BITS)


def softmax_total(logits: Array, scale: float) -> Array:
    """[T V] -> [T]: the sum of 2^((logit - best) * scale)"""
    return as_total(softmax_weights(logits, scale))


@jax.jit
def logprobs(logits: Array, targets: Array, scales: tuple[float, float] = (LOG2_E, 1.0)) -> tuple[Array, Array]:
    """[T V], [T] -> the targets with BEST_TOKEN resolved, and their fp32 logprobs. `scales` are a temperature's.

    The softmax's terms are summed as integers, so the sum has no order. Ties go to the lowest token.
    """
    tokens = jnp.where(targets == BEST_TOKEN, jnp.argmax(logits, axis=1), targets)
    shifted = sub(logits, jnp.max(logits, axis=1, keepdims=True))
    total = softmax_total(logits, scales[0])
    chosen = jnp.take_along_axis(shifted, tokens[:, None], axis=1)[:, 0]
    return tokens, ieee.narrow(sub(mul(chosen, scales[1]), log(total)), "float32")
