"""The gradients of causal attention, with no sum whose order could vary."""

from functools import partial

import jax
import jax.numpy as jnp
from einops import rearrange
from jax import Array, lax

from samesum.core.numerics.constants import LN_2, LOG2_E, fp32
from samesum.jax_reference.dots import dot
from samesum.jax_reference.ieee import add, mul, rounded, sub
from samesum.jax_reference.model.attention import Rules, finish, in_blocks, raw_weights, whole_softmax
from samesum.jax_reference.model.functions import log, pairwise_sum


def attention_backward(grad: Array, q: Array, k: Array, v: Array, scale: float, rules: Rules) -> tuple[Array, ...]:
    """Return one sequence's dq, dk and dv, from the gradient [T heads d] of its attention.

    The softmax weights are computed again from each row's largest score and sum. dq is one chain over the keys. dk and
    dv are one chain over a KV head's query heads, and within each over its queries, which start at a block's border.
    The scale multiplies a finished chain.
    """
    dtype, arithmetic, power, _ = rules
    length = len(q)
    grad, q, k, v = map(in_blocks, (grad, q, k, v))
    padded_length, heads, _ = q.shape
    kv_heads = k.shape[1]
    softmax = whole_softmax(q, k, v, scale, rules)

    positions = jnp.arange(padded_length)
    visible = rules.visible(positions, positions[:, None]) & (positions[:, None] < length)
    visible = jnp.tile(visible, (heads // kv_heads, 1))
    product = partial(dot, dtype=dtype, arithmetic=arithmetic)  # a b^T
    natural_scale = fp32(scale * LN_2)  # `scale` gives an exponent of 2, and this one an exponent of e

    def one_kv_head(grad: Array, q: Array, k: Array, v: Array, top: Array, acc: Array) -> tuple[Array, ...]:
        log2_sum_exp = add(top, mul(log(acc[:, -1:]), LOG2_E))
        # Without the barriers, JAX 0.11 takes many minutes to compile the polynomial between these roundings.
        weights = raw_weights(product(q, k), scale, lax.optimization_barrier(log2_sum_exp), power)
        weights = lax.optimization_barrier(jnp.where(visible, weights, 0.0))

        grad_dot_output = pairwise_sum(mul(grad, finish(acc, dtype, power)))
        grad_weights = product(grad, v)
        grad_scores = rounded(mul(weights, sub(grad_weights, grad_dot_output)), dtype)
        dv = product(rounded(weights, dtype).T, grad.T)
        dq = mul(product(grad_scores, k.T), natural_scale)
        dk = mul(product(grad_scores.T, q.T), natural_scale)
        return dq, dk, dv

    inputs = [rearrange(x, "t (kv g) d -> kv (g t) d", kv=kv_heads) for x in (grad, q, k, v)]
    state = [rearrange(jnp.asarray(x), "kv (t g) d -> kv (g t) d", t=padded_length) for x in softmax]
    grads = jax.vmap(one_kv_head)(*inputs, *state)
    return tuple(rearrange(rounded(x, dtype), "kv (g t) d -> t (kv g) d", t=padded_length)[:length] for x in grads)
