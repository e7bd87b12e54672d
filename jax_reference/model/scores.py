"""The logprobs of given tokens under the sampler's filters, the entropy, and the gradient of both.

A token's gap is (best - logit) / temperature. The entropy is the mean gap plus the logarithm of the softmax's sum, with
no penalty or threshold.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from samesum.core.scheduling.sampling import Draw
from samesum.core.training.prefix_tree import PrefixTree
from samesum.jax_reference.ieee import add, div, mul, narrow, sub
from samesum.jax_reference.model import layers, sampling
from samesum.jax_reference.model.functions import exp2, log
from samesum.jax_reference.model.layers import as_total, softmax_weights


def seen_tokens(inputs: Any, tree: PrefixTree, vocabulary: int) -> Array:
    """Return bool [T V]: whether a token is among the `inputs` [T] of a row's path, up to that row."""
    rows = np.arange(len(inputs))
    branches = np.arange(len(tree.lengths))
    path_rows = np.concatenate([rows[:0], *tree.paths()]).astype(np.int32)
    branch_of_path_row = np.repeat(branches, tree.stops)
    first_seen = jnp.full((len(branches), vocabulary), len(rows), jnp.int32)
    first_seen = first_seen.at[branch_of_path_row, inputs[path_rows]].min(path_rows)
    return first_seen[np.repeat(branches, tree.lengths)] <= rows[:, None]


def _for_each_row(draw: Draw, logits: Array) -> np.ndarray:
    """Repeat a draw for each row of the logits, as a step holds its draws."""
    return np.tile(np.array(draw, np.float64), (len(logits), 1))


def logprobs(raw: Array, targets: Any, seen: Any, draw: Draw) -> Array:
    """Return the targets' float32 logprobs [T] from the logits [T V], as a step that scores with this draw does.

    `seen` [T V] marks the tokens that the draw's penalty applies to, and is None if it has none.
    """
    if seen is None and not (draw.lightest or draw.top_k or draw.top_p < 1):
        return layers.logprobs(raw, targets, (draw.scale, draw.inverse))[1]
    draws = _for_each_row(draw, raw)
    logits = raw if seen is None else sampling.penalised(raw, seen, draws)
    return sampling.next_tokens(raw, logits, targets, draws, 0)[1]


def _below_best(logits: Array) -> Array:
    return sub(logits, logits.max(axis=1, keepdims=True))


def _total_and_mean_gap(logits: Array, draw: Draw) -> tuple[Array, Array]:
    """Return each row's fp32 sum of the softmax and mean gap [T].

    Each integer weight times its gap is rounded to fp32 and then to an integer, so that sum has no order either.
    """
    weights = softmax_weights(logits, draw.scale)
    gaps = mul(_below_best(logits), -draw.inverse)
    weighted_gaps = jnp.round(jnp.where(weights > 0, mul(weights.astype(float), gaps), 0.0)).astype(jnp.int64)
    total = as_total(weights)
    return total, div(as_total(weighted_gaps), total)


@jax.jit
def entropies(logits: Array, draws: Array) -> Array:
    """Return the float32 entropies [T] of the logits [T V], at the temperatures of `draws` [T or 1, fields]."""
    total, mean_gap = _total_and_mean_gap(logits, Draw(*draws.T[..., None]))
    is_finite = jnp.isfinite(logits.max(axis=1))
    return narrow(jnp.where(is_finite, add(mean_gap, log(total)), jnp.nan), "float32")


def _entropy_gradient(grad: Array, logits: Array, draw: Draw) -> Array:
    """Return softmax * (gap - mean gap) * grad / temperature, the gradient that the entropies give the logits."""
    total, mean_gap = _total_and_mean_gap(logits, draw)
    shifted = _below_best(logits)
    probabilities = mul(exp2(mul(shifted, draw.scale)), div(1.0, total)[:, None])
    gaps = mul(shifted, -draw.inverse)
    return mul(mul(probabilities, sub(gaps, mean_gap[:, None])), mul(grad, draw.inverse)[:, None])


def gradient(
    grad_logprobs: Array, grad_entropies: Array | None, raw: Array, targets: Any, seen: Array | None, draw: Draw
) -> Array:
    """Return the fp32 gradient of the logits [T V], from those of `logprobs` and of `entropies` [T].

    The threshold has no gradient. The logprobs' part goes back through the penalty, and then the entropies' is added.
    """
    logits = raw if seen is None else sampling.times_penalty(raw, raw, seen, draw.penalty)
    weights = softmax_weights(logits, draw.scale)
    is_target = jnp.arange(raw.shape[1]) == targets[:, None]
    lightest = sampling.lightest_kept(weights, Draw(*jnp.asarray(_for_each_row(draw, raw)).T[..., None]))
    kept = (weights >= lightest) | is_target

    powers = jnp.where(kept, exp2(mul(_below_best(logits), draw.scale)), 0.0)
    probabilities = mul(powers, div(1.0, as_total(weights * kept))[:, None])
    grad = mul(sub(jnp.where(is_target, 1.0, 0.0), probabilities), mul(grad_logprobs, draw.inverse)[:, None])
    if seen is not None:
        grad = sampling.times_penalty(grad, raw, seen, draw.penalty)
    return grad if grad_entropies is None else add(grad, _entropy_gradient(grad_entropies, raw, draw))
