"""The same model in plain float64, with no rounding and no fixed order: the yardstick for error."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from einops import einsum, rearrange
from flax import nnx
from jax import Array

from samesum.core.numerics.fp8 import BLOCK, BLOCKWISE
from samesum.core.numerics.rope import frequencies
from samesum.jax_reference.ieee import float64_on_cpu
from samesum.jax_reference.model.scaled import by_output_row
from samesum.jax_reference.model.transformer import Linear, Mixture, Mlp, Transformer


def _wide(parameter: nnx.Param) -> Array:
    return parameter.get_value().astype(jnp.float64)


def _linear(x: Array, layer: Linear) -> Array:
    weight = _wide(layer.weight)
    if layer.scheme and layer.scales is not None:
        scales = by_output_row(_wide(layer.scales), layer.scheme, len(weight))
        weight *= jnp.repeat(scales, BLOCK, axis=1)[:, : x.shape[1]] if layer.scheme == BLOCKWISE else scales
    return x @ weight.T + (0 if layer.bias is None else _wide(layer.bias))


def _mlp(x: Array, mlp: Mlp | Mixture) -> Array:
    if isinstance(mlp, Mlp):
        return _linear(jax.nn.silu(_linear(x, mlp.gate)) * _linear(x, mlp.up), mlp.down)
    logits = x @ _wide(mlp.router).T
    taken = jnp.argsort(jnp.argsort(-logits, axis=1), axis=1) < mlp.shape.chosen
    weights = mlp.scale * taken * jax.nn.softmax(logits, where=taken | (not mlp.shape.normalised))
    return jnp.einsum("te,etd->td", weights, jnp.stack([_mlp(x, expert) for expert in mlp.experts]))


def float64_logits(model: Transformer, token_ids: Sequence[int]) -> np.ndarray:
    """One sequence's logits, float64 [T, V], from the weights that `model` holds. No activation is quantised."""
    config, tokens = model.config, np.array(model._checked(token_ids))
    angles = np.outer(np.arange(len(tokens)), frequencies(config).astype(np.float64))[:, None]
    cos, sin = np.cos(angles), np.sin(angles)

    def norm(x: Array, weight: nnx.Param | None) -> Array:
        if weight is None:
            return x
        return x / jnp.sqrt(jnp.mean(x * x, axis=-1, keepdims=True) + config.norm_eps) * _wide(weight)

    def rope(x: Array) -> Array:
        low, high = jnp.split(x, 2, axis=-1)
        return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], axis=-1)

    with float64_on_cpu():
        x = model.embedding[tokens].astype(jnp.float64) * config.embedding_scale
        for block in model.blocks:
            y, attention = norm(x, block.attention_norm), block.attention
            q, k, v = (
                rearrange(_linear(y, layer), "t (heads d) -> t heads d", d=config.head_size)
                for layer in (attention.q, attention.k, attention.v)
            )
            q = rearrange(rope(norm(q, attention.q_norm)), "t (kv g) d -> t kv g d", kv=config.kv_heads)
            scores = einsum(q, rope(norm(k, attention.k_norm)), "t kv g d, s kv d -> kv g t s")
            weights = jax.nn.softmax(
                scores * (config.attention_scale or config.head_size**-0.5), where=np.tri(len(tokens), dtype=bool)
            )
            heads = einsum(weights, v, "kv g t s, s kv d -> t kv g d").reshape(len(tokens), -1)
            x += _linear(heads * config.residual_scale, attention.out)
            x += _mlp(norm(x, block.mlp_norm), block.mlp)
        return np.asarray(norm(x, model.final_norm) @ _wide(model.head).T * config.logit_scale)
