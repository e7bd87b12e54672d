"""A step's draws, as `core.scheduling.sampling` describes them. It sorts, where the PyTorch path searches."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from samesum.core.numerics.constants import BEST_TOKEN, EXP_SUM_BITS, LOG2_E
from samesum.core.scheduling.sampling import Draw
from samesum.jax_reference.ieee import div, mul, narrow, sub
from samesum.jax_reference.model.functions import log
from samesum.jax_reference.model.layers import as_total, softmax_weights


@jax.jit
def penalised(logits: Array, seen: Array, draws: Array) -> Array:
    """[T V], bool [T V], [T fields] -> [T V]"""
    penalty = Draw(*draws.T[..., None]).penalty
    return jnp.where(seen, jnp.where(logits > 0, div(logits, penalty), mul(logits, penalty)), logits)


def _lightest_kept(weights: Array, draw: Draw) -> Array:
    """[T V] -> [T 1]"""
    ordered = -jnp.sort(-weights, axis=1)
    last = jnp.clip(draw.top_k, max=weights.shape[1]).astype(int) - 1
    lightest = jnp.maximum(draw.lightest.astype(int), jnp.where(last >= 0, jnp.take_along_axis(ordered, last, 1), 0))
    ordered = jnp.where(ordered >= lightest, ordered, 0)
    needed = jnp.ceil(draw.top_p * ordered.sum(axis=1, keepdims=True).astype(float)).astype(int)
    enters = jnp.cumsum(ordered, axis=1) - ordered < needed
    in_nucleus = jnp.where(enters, ordered, 1 << EXP_SUM_BITS).min(axis=1, keepdims=True)
    return jnp.where(draw.top_p < 1, in_nucleus, lightest)


@partial(jax.jit, static_argnames="top")
def next_tokens(raw: Array, logits: Array, targets: Array, draws: Array, top: int) -> tuple[Array, ...]:
    """The logits [T V] before and after the penalty -> tokens and logprobs [T], and the `top` of both [T top]"""
    draw = Draw(*draws.T[..., None])
    weights = softmax_weights(logits, draw.scale)
    kept = weights >= _lightest_kept(weights, draw)
    running = jnp.cumsum(weights * kept, axis=1)
    point = jnp.minimum((draw.uniform * running[:, -1:].astype(float)).astype(int), running[:, -1:] - 1)
    chosen = jnp.where(draw.uniform[:, 0] >= 0, jnp.argmax(running > point, axis=1), jnp.argmax(logits, axis=1))
    tokens = jnp.where(targets == BEST_TOKEN, chosen, targets)

    processed = draw.processed > 0
    logits, weights = (
        jnp.where(processed, logits, raw),
        jnp.where(processed, weights * kept, softmax_weights(raw, LOG2_E)),
    )
    likeliest = jnp.argsort(-logits, axis=1, stable=True)[:, :top] if top else tokens[:, None][:, :0]
    wanted = jnp.concatenate([tokens[:, None], likeliest], axis=1)
    shifted = sub(jnp.take_along_axis(logits, wanted, 1), logits.max(axis=1, keepdims=True))
    found = sub(mul(shifted, jnp.where(processed, draw.inverse, 1.0)), log(as_total(weights))[:, None])
    of_top = jnp.where(jnp.take_along_axis(kept, likeliest, 1) | ~processed, found[:, 1:], -jnp.inf)
    return tokens, narrow(found[:, 0], "float32"), likeliest, narrow(of_top, "float32")
