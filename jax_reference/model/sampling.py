"""A step's draws, as `core.scheduling.sampling` describes them. It sorts, where the PyTorch path searches."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from samesum.core.numerics.constants import BEST_TOKEN, EXP_SUM_BITS, LOG2_E
from samesum.core.scheduling.adjustments import NO_TOKEN, Adjustments
from samesum.core.scheduling.sampling import Draw
from samesum.jax_reference.ieee import add, div, mul, narrow, sub
from samesum.jax_reference.model.functions import log
from samesum.jax_reference.model.layers import as_total, softmax_weights


def times_penalty(values: Array, logits: Array, seen: Array, penalty: Array) -> Array:
    """Where `seen`, divide `values` by the penalty if the logit is positive, and otherwise multiply them by it."""
    return jnp.where(seen, jnp.where(logits > 0, div(values, penalty), mul(values, penalty)), values)


@jax.jit
def penalised(logits: Array, seen: Array, draws: Array) -> Array:
    """Apply the repetition penalty to the logits [T V] of the tokens that are `seen` [T V]. `draws` is [T fields]."""
    return times_penalty(logits, logits, seen, Draw(*draws.T[..., None]).penalty)


@jax.jit
def _add_biases(logits: Array, biases: Array, is_biased: Array, is_allowed: Array) -> Array:
    logits = jnp.where(is_allowed, logits, -jnp.inf)
    return jnp.where(is_biased, add(logits, biases), logits)


def masked_and_biased(logits: Array, adjustments: Adjustments) -> Array:
    """Give -inf to the logits [T V] that the rows' masks rule out, and add the biases."""
    is_allowed = np.ones(logits.shape, bool)
    if adjustments.masks.size:
        is_allowed = np.unpackbits(adjustments.masks, axis=1, count=logits.shape[1], bitorder="little").astype(bool)
    rows, places = np.nonzero(adjustments.bias_tokens != NO_TOKEN)
    tokens = adjustments.bias_tokens[rows, places]
    is_biased = np.zeros(logits.shape, bool)
    is_biased[rows, tokens] = True
    biases = np.zeros(logits.shape)
    biases[rows, tokens] = adjustments.biases[rows, places]
    return _add_biases(logits, biases, is_biased, is_allowed)


@jax.jit
def _subtract_penalties(logits: Array, counts: Array, frequency_penalties: Array, presence_penalties: Array) -> Array:
    less_frequency = sub(logits, mul(frequency_penalties[:, None], counts))
    return jnp.where(counts > 0, sub(less_frequency, presence_penalties[:, None]), logits)


def with_count_penalties(logits: Array, adjustments: Adjustments) -> Array:
    """Take from the logits [T V] of generated tokens the frequency penalty times their count, then the presence one."""
    counts = np.zeros(logits.shape)
    for row, length in enumerate(adjustments.generated_counts):
        counts[row] = np.bincount(adjustments.generated[row, :length], minlength=logits.shape[1])
    frequency_penalties = adjustments.frequency_penalties.astype(np.float64)
    return _subtract_penalties(logits, counts, frequency_penalties, adjustments.presence_penalties.astype(np.float64))


def lightest_kept(weights: Array, draw: Draw) -> Array:
    """Return the least weight [T 1] that min-p, top-k and then top-p keep, among the integer weights [T V]."""
    descending = -jnp.sort(-weights, axis=1)
    last_of_top_k = jnp.clip(draw.top_k, max=weights.shape[1]).astype(int) - 1  # -1 without top-k
    top_k_weight = jnp.where(last_of_top_k >= 0, jnp.take_along_axis(descending, last_of_top_k, 1), 0)
    lightest = jnp.maximum(draw.lightest.astype(int), top_k_weight)

    # A token is in the nucleus if those before it weigh less than top_p of what is left.
    descending = jnp.where(descending >= lightest, descending, 0)
    needed = jnp.ceil(draw.top_p * descending.sum(axis=1, keepdims=True).astype(float)).astype(int)
    in_nucleus = jnp.cumsum(descending, axis=1) - descending < needed
    top_p_weight = jnp.where(in_nucleus, descending, 1 << EXP_SUM_BITS).min(axis=1, keepdims=True)
    return jnp.where(draw.top_p < 1, top_p_weight, lightest)


@partial(jax.jit, static_argnames="top")
def next_tokens(raw: Array, logits: Array, targets: Array, draws: Array, top: int) -> tuple[Array, ...]:
    """Choose each row's token, from the logits [T V] before the masks, biases and penalties (`raw`) and after them.

    Return the tokens and their logprobs [T], and the `top` likeliest tokens and their logprobs [T top]. A row keeps its
    target, unless that is BEST_TOKEN, and no threshold drops it.
    """
    draw = Draw(*draws.T[..., None])
    weights = softmax_weights(logits, draw.scale)
    kept = weights >= lightest_kept(weights, draw)

    # The sample is the first token, by id, at which the running sum of weights passes a uniform share of the total.
    running = jnp.cumsum(weights * kept, axis=1)
    total = running[:, -1:]
    point = jnp.minimum((draw.uniform * total.astype(float)).astype(int), total - 1)
    is_sampled = draw.uniform[:, 0] >= 0
    chosen = jnp.where(is_sampled, jnp.argmax(running > point, axis=1), jnp.argmax(logits, axis=1))
    tokens = jnp.where(targets == BEST_TOKEN, chosen, targets)
    kept |= jnp.arange(logits.shape[1]) == tokens[:, None]

    # A row's logprobs are those that the sample is drawn with if it is `processed`, and otherwise the model's own.
    processed = draw.processed > 0
    logits = jnp.where(processed, logits, raw)
    weights = jnp.where(processed, weights * kept, softmax_weights(raw, LOG2_E))
    inverse_temperature = jnp.where(processed, draw.inverse, 1.0)

    likeliest = jnp.argsort(-logits, axis=1, stable=True)[:, :top] if top else tokens[:, None][:, :0]
    wanted = jnp.concatenate([tokens[:, None], likeliest], axis=1)
    shifted = sub(jnp.take_along_axis(logits, wanted, 1), logits.max(axis=1, keepdims=True))
    logprobs = sub(mul(shifted, inverse_temperature), log(as_total(weights))[:, None])
    is_possible = jnp.take_along_axis(kept, likeliest, 1) | ~processed
    top_logprobs = jnp.where(is_possible, logprobs[:, 1:], -jnp.inf)
    return tokens, narrow(logprobs[:, 0], "float32"), likeliest, narrow(top_logprobs, "float32")
