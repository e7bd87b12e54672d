"""The gradients of causal attention, with no sum whose order could vary."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jax import Array, lax

from samesum.core.numerics.arithmetics import EXACT
from samesum.core.numerics.constants import KEY_BLOCK, LN_2, LOG2_E, fp32
from samesum.core.scheduling.steps import pages_for
from samesum.core.training.prefix_tree import PrefixTree
from samesum.jax_reference.dots import dot
from samesum.jax_reference.ieee import add, mul, positive_zero, rounded, sub
from samesum.jax_reference.model.attention import (
    Rules,
    Softmax,
    by_branch,
    finish,
    in_blocks,
    padded_paths,
    raw_weights,
    whole_softmax,
    with_sinks,
    with_zero_row,
)
from samesum.jax_reference.model.functions import log, pairwise_sum


def _log2_sum_exp(softmax: Softmax) -> Array:
    """Return the base-2 log of each row's softmax sum, [... rows 1]."""
    top, acc = map(jnp.asarray, softmax)
    # Without the barriers here and after 2^x, JAX 0.11 takes many minutes to compile the polynomial between them.
    return lax.optimization_barrier(add(top, mul(log(acc[..., -1:]), LOG2_E)))


def _weights_and_grad_scores(
    grad: Array, q: Array, k: Array, v: Array, softmax: Softmax, visible: Array, scale: float, rules: Rules
) -> tuple[Array, Array]:
    """Return the softmax weights and the scores' gradient [queries keys] of one KV head, both rounded to the dtype."""
    dtype, arithmetic, power, _ = rules
    weights = raw_weights(dot(q, k, dtype, arithmetic), scale, _log2_sum_exp(softmax), power)
    weights = lax.optimization_barrier(jnp.where(visible, weights, 0.0))

    grad_dot_output = pairwise_sum(mul(grad, finish(softmax.acc, dtype, power)))
    grad_weights = dot(grad, v, dtype, arithmetic)
    return rounded(weights, dtype), rounded(mul(weights, sub(grad_weights, grad_dot_output)), dtype)


def _sink_terms(grad: Array, softmax: Softmax, sinks: Array, rules: Rules) -> Array:
    """Return each token's fp32 term [T heads] of the sinks' gradient, from the gradient [T heads d] of its attention.

    That is the gradient of the score of a key whose value is zero. `softmax` has the sinks folded in.
    """
    by_head = Softmax(*(rearrange(jnp.asarray(x), "kv (t g) d -> t (kv g) d", t=len(grad)) for x in softmax))
    scores = jnp.broadcast_to(sinks[:, None], by_head.top.shape)
    weights = lax.optimization_barrier(raw_weights(scores, LOG2_E, _log2_sum_exp(by_head), rules.power))
    grad_dot_output = pairwise_sum(mul(grad, finish(by_head.acc, rules.dtype, rules.power)))
    return mul(weights, -grad_dot_output)[..., 0]


def attention_backward(
    grad: Array, q: Array, k: Array, v: Array, scale: float, rules: Rules, sinks: Array | None = None
) -> tuple[Array, ...]:
    """Return one sequence's dq, dk and dv, from the gradient [T heads d] of its attention.

    With `sinks` [heads], a fourth result has each token's term [T heads] of their gradient.

    The softmax weights are computed again from each row's largest score and sum. dq is one chain over the keys. dk and
    dv are one chain over a KV head's query heads, and within each over its queries, which start at a block's border.
    The scale multiplies a finished chain.
    """
    dtype, arithmetic, _, _ = rules
    length = len(q)
    grad, q, k, v = map(in_blocks, (grad, q, k, v))
    padded_length, heads, _ = q.shape
    kv_heads = k.shape[1]
    softmax = with_sinks(whole_softmax(q, k, v, scale, rules), sinks, rules.power)

    positions = jnp.arange(padded_length)
    visible = rules.visible(positions, positions[:, None]) & (positions[:, None] < length)
    visible = jnp.tile(visible, (heads // kv_heads, 1))
    product = partial(dot, dtype=dtype, arithmetic=arithmetic)  # a b^T
    natural_scale = fp32(scale * LN_2)  # `scale` gives an exponent of 2, and this one an exponent of e

    def one_kv_head(grad: Array, q: Array, k: Array, v: Array, top: Array, acc: Array) -> tuple[Array, ...]:
        weights, grad_scores = _weights_and_grad_scores(grad, q, k, v, Softmax(top, acc), visible, scale, rules)
        dv = product(weights.T, grad.T)
        dq = mul(product(grad_scores, k.T), natural_scale)
        dk = mul(product(grad_scores.T, q.T), natural_scale)
        return dq, dk, dv

    inputs = [rearrange(x, "t (kv g) d -> kv (g t) d", kv=kv_heads) for x in (grad, q, k, v)]
    state = [rearrange(jnp.asarray(x), "kv (t g) d -> kv (g t) d", t=padded_length) for x in softmax]
    by_kv_head = jax.vmap(one_kv_head)(*inputs, *state)
    grads = [rearrange(rounded(x, dtype), "kv (g t) d -> t (kv g) d", t=padded_length) for x in by_kv_head]
    if sinks is not None:
        grads.append(_sink_terms(grad, softmax, sinks, rules))
    return tuple(x[:length] for x in grads)


def _chain_on(acc: Array, a: Array, b: Array, rules: Rules) -> Array:
    """Continue the unfinished chains `acc` over a b^T, with a new group. Under `exact` they stay in float64."""
    if rules.arithmetic == EXACT:
        return acc + a @ b.T
    return dot(a, b, rules.dtype, rules.arithmetic, acc)


def tree_attention_backward(
    grad: Array, q: Array, k: Array, v: Array, tree: PrefixTree, scale: float, rules: Rules, sinks: Array | None = None
) -> tuple[Array, ...]:
    """Return what `attention_backward` does for a tree's rows, from the gradient [T heads d] of their attention.

    dq is one chain over the keys of a row's path. dk and dv are one chain over a KV head's query heads, within each
    over the branches whose paths hold the key, and within each of those over its own queries.
    """
    if not any(tree.starts):
        return by_branch(partial(attention_backward, scale=scale, rules=rules, sinks=sinks), tree, grad, q, k, v)
    dtype, arithmetic, _, _ = rules
    group = q.shape[1] // k.shape[1]  # query heads for each KV head
    natural_scale = fp32(scale * LN_2)
    positions = jnp.arange(pages_for(max(tree.stops)) * KEY_BLOCK)
    paths, is_in_branch = padded_paths(tree, len(positions))
    grad, q = (rearrange(with_zero_row(x), "t (kv g) d -> g t kv d", g=group) for x in (grad, q))
    k, v = map(with_zero_row, (k, v))

    def add_branch(chains: tuple[Array, Array], step: tuple[Any, ...]) -> tuple[tuple[Array, Array], Any]:
        """Continue the chains of a path's dk and dv over one head's queries in one branch.

        Also return those queries' dq, and their terms of any sinks' gradient.
        """
        head, path, is_query = step
        visible = rules.visible(positions, positions[:, None]) & is_query[:, None]

        def one_kv_head(softmax: Softmax, *arrays: Array) -> tuple[Array, ...]:
            grad, q, k, v, dk, dv = arrays
            weights, grad_scores = _weights_and_grad_scores(grad, q, k, v, softmax, visible, scale, rules)
            dq = dot(grad_scores, k.T, dtype, arithmetic)
            return dq, _chain_on(dk, grad_scores.T, q.T, rules), _chain_on(dv, weights.T, grad.T, rules)

        dk, dv = chains
        head_sinks = None if sinks is None else sinks.reshape(-1, group)[:, head]
        softmax = with_sinks(whole_softmax(q[head, path], k[path], v[path], scale, rules), head_sinks, rules.power)
        path_terms = None if head_sinks is None else _sink_terms(grad[head, path], softmax, head_sinks, rules)
        on_path = [x[path].swapaxes(0, 1) for x in (grad[head], q[head], k, v, dk, dv)]
        path_dq, path_dk, path_dv = jax.vmap(one_kv_head, out_axes=1)(softmax, *on_path)
        return (dk.at[path].set(path_dk), dv.at[path].set(path_dv)), (path_dq, path_terms)

    heads, branches = np.divmod(np.arange(group * len(paths)), len(paths))
    zeros = (jnp.zeros(k.shape), jnp.zeros(v.shape))
    chains, (dq, sink_terms) = lax.scan(add_branch, zeros, (heads, paths[branches], is_in_branch[branches]))
    dq = rearrange(dq, "(g branch) t kv d -> branch t (kv g) d", g=group)[is_in_branch]
    dk, dv = (positive_zero(rounded(chain[:-1])) for chain in chains)
    grads = (rounded(mul(dq, natural_scale), dtype), rounded(mul(dk, natural_scale), dtype), rounded(dv, dtype))
    if sink_terms is None:
        return grads
    return *grads, rearrange(sink_terms, "(g branch) t kv -> branch t (kv g)", g=group)[is_in_branch]
