"""The gradients of latent attention. They are those of its expanded form, where each head has its own key and value."""

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from samesum.core.model.shards import cut_points
from samesum.core.model.spec import LatentSpec
from samesum.core.numerics.constants import LEAVES
from samesum.core.numerics.rope import rope_at
from samesum.jax_reference.arrays import to_float64
from samesum.jax_reference.ieee import raw_bits
from samesum.jax_reference.model import layers
from samesum.jax_reference.model.gradients import rows
from samesum.jax_reference.model.gradients.attention import tree_attention_backward
from samesum.jax_reference.model.gradients.projections import Activations, Projection, ProjectionBackward
from samesum.jax_reference.model.modules.attention import LatentAttention


def _rotary_first(spec: LatentSpec, head_size: int) -> np.ndarray:
    """Return a head's columns in the order of a score's chain.

    That is the first of every rotary pair, then the second of every pair, and then the other columns.
    """
    plain, rotary = np.split(np.arange(head_size), [head_size - spec.rope_size])
    if spec.interleaved:
        rotary = np.concatenate([rotary[0::2], rotary[1::2]])
    return np.concatenate([rotary, plain])


def _norm(backward: ProjectionBackward, weight: nnx.Param, grad: Array, x: Array, eps: float) -> Array:
    """Go back through the norm of a latent."""
    factors = layers.norm_weight(weight.get_value(), 0.0)
    grad_x, backward.grads[weight.tensor] = rows.norm(grad, x, factors, eps, backward.dtype)
    return grad_x


def _head_borders(layer: LatentAttention, columns_per_head: int) -> list[int]:
    """Return the borders of the output projection's leaves, among the heads' columns of another tensor."""
    value_size = layer.latent.value_size
    borders = cut_points(layer.spec.heads * value_size, layer.unit, LEAVES)
    return [border // value_size * columns_per_head for border in borders]


def _through_heads(
    backward: ProjectionBackward, layer: LatentAttention, grad: Array, saved: Activations
) -> tuple[Array, Array]:
    """Return the gradients of the queries [T heads*d] and of the latent's projection [T rank+r].

    `grad` [T heads v] is that of the heads' results. The expanded heads run forward again, as ordinary attention.
    """
    spec = layer.spec
    latent = layer.latent
    dtype = backward.dtype
    run = backward.run
    tokens, heads, _ = grad.shape
    plain_size = spec.head_size - latent.rope_size
    raw_latents, rotary_key = jnp.split(saved["latent"][:, 0], [latent.kv_rank], axis=1)
    latents = saved["cached_latent"][:, 0, : latent.kv_rank]
    weight = layer.kv_b.get_value()

    [projected] = layers.partials(latents, weight, None, (0, latent.kv_rank), run.settings.arithmetic)
    plain_keys, v = jnp.split(to_float64(projected).reshape(tokens, heads, -1), [plain_size], axis=2)
    keys = jnp.concatenate([plain_keys, rotary_key[:, None].repeat(heads, axis=1)], axis=2)
    columns = _rotary_first(latent, spec.head_size)
    cos, sin = rope_at(spec.rope, latent.rope_size, run.positions)
    q, k = (layers.rope(x[..., columns], cos, sin, dtype) for x in (saved["q"], keys))
    dq, dk, dv = tree_attention_backward(grad, q, k, v, run.tree, spec.score_scale, run.attention_rules(spec, dtype))
    dq, dk = (layers.rope(x, cos, -sin, dtype)[..., np.argsort(columns)] for x in (dq, dk))

    def sum_of_heads(by_head: Array, matrix: Array) -> Array:
        borders = _head_borders(layer, by_head.shape[2])
        partials = backward.by_leaf(Projection(by_head.reshape(tokens, -1), matrix, borders))
        return run.group.all_tokens(backward.sum_of_leaves(partials))

    grad_projected = jnp.concatenate([dk[..., :plain_size], dv], axis=2)
    backward.grads[layer.kv_b.tensor] = backward.product(grad_projected.reshape(tokens, -1).T, latents)
    grad_raw = _norm(backward, layer.kv_norm, sum_of_heads(grad_projected, weight), raw_latents, latent.norm_eps)
    # Each head has a copy of the rotary key, which is a projection by an identity matrix.
    identities = jnp.tile(jnp.eye(latent.rope_size, dtype=dtype), (heads, 1))
    grad_rotary_key = sum_of_heads(dk[..., plain_size:], identities)
    return dq.reshape(tokens, -1), jnp.concatenate([grad_raw, grad_rotary_key], axis=1)


def latent_attention_backward(
    backward: ProjectionBackward, layer: LatentAttention, grad: Array, x: Array, saved: Activations
) -> Array:
    """Go back through latent attention and its projections.

    If the queries have a latent too, the input's gradient is one chain over both latents. Otherwise it has the leaves
    of the query heads, and the last of them goes on over the latent.
    """
    spec = layer.spec
    latent = layer.latent
    group = backward.run.group
    heads = saved["attention"]
    borders = _head_borders(layer, latent.value_size)
    grad_heads = backward.row_parallel(layer.out, grad, heads.reshape(len(x), -1), layer.scale, borders)
    grad_q, grad_kv = _through_heads(backward, layer, grad_heads.reshape(heads.shape), saved)

    query_borders = _head_borders(layer, spec.head_size)
    if layer.q_a is None or layer.q_norm is None:
        queries = backward.column_parallel(layer.q, grad_q, x, query_borders)
        latents = backward.column_parallel(layer.kv_a, grad_kv, x, [0] * LEAVES + [latent.width])
        weight_bits = group.own_columns(raw_bits(latents.weight), latents.borders, 0)
        in_last_leaf = latents._replace(
            grad=group.own_columns(grad_kv, latents.borders, 1),
            weight=lax.bitcast_convert_type(weight_bits, backward.dtype),
        )
        return backward.sum_of_leaves(backward.by_leaf(queries, in_last_leaf))

    queries = backward.column_parallel(layer.q, grad_q, saved["q_latent_norm"], query_borders)
    grad_normed = group.all_tokens(backward.sum_of_leaves(backward.by_leaf(queries)))
    grad_q_latent = _norm(backward, layer.q_norm, grad_normed, saved["q_latent"], latent.norm_eps)
    [only_leaf] = backward.within_device().by_leaf(
        backward.column_parallel(layer.q_a, grad_q_latent, x, [0, grad_q_latent.shape[1]]),
        backward.column_parallel(layer.kv_a, grad_kv, x, [0, latent.width]),
    )
    return group.own_tokens(only_leaf)
