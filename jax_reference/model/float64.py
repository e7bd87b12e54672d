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
from samesum.jax_reference.gradients import without_backward
from samesum.jax_reference.ieee import float64_on_cpu
from samesum.jax_reference.model.scaled import by_output_row
from samesum.jax_reference.model.transformer import Linear, Mixture, Mlp, Transformer

HEAD_ROWS = 8192  # that are widened at a time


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


def _hidden(model: Transformer, sequences: Sequence[Sequence[int]]) -> np.ndarray:
    """[T D] after the final norm, sequence after sequence."""
    config, tokens = model.config, np.concatenate(sequences).astype(int)
    positions, rows = np.concatenate([np.arange(len(each)) for each in sequences]), np.arange(len(tokens))
    visible = (rows <= rows[:, None]) & (rows >= (rows - positions)[:, None])
    angles = np.outer(positions, frequencies(config).astype(np.float64))[:, None]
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
            weights = jax.nn.softmax(scores * (config.attention_scale or config.head_size**-0.5), where=visible)
            heads = einsum(weights, v, "kv g t s, s kv d -> t kv g d").reshape(len(tokens), -1)
            x += _linear(heads * config.residual_scale, attention.out)
            x += _mlp(norm(x, block.mlp_norm), block.mlp)
        return np.asarray(norm(x, model.final_norm))


def _logits(model: Transformer, hidden: np.ndarray) -> np.ndarray:
    parts = np.split(head := np.asarray(model.head.get_value()), range(HEAD_ROWS, len(head), HEAD_ROWS))
    return np.concatenate([hidden @ part.astype(np.float64).T for part in parts], axis=1) * model.config.logit_scale


@without_backward
def float64_logits(model: Transformer, token_ids: Sequence[int]) -> np.ndarray:
    """One sequence's logits, float64 [T, V], from the weights that `model` holds. No activation is quantised."""
    return _logits(model, _hidden(model, [model._checked(token_ids)]))


def float64_scores(model: Transformer, prompts: Sequence[Sequence[int]]) -> tuple[np.ndarray, np.ndarray]:
    """For each token that has a next one, prompt after prompt: its final hidden state, and the next one's logprob."""
    hidden = _hidden(model, [prompt[:-1] for prompt in prompts])
    logits, targets = _logits(model, hidden), np.concatenate([prompt[1:] for prompt in prompts]).astype(int)
    logits -= logits.max(axis=1, keepdims=True)
    return hidden, logits[np.arange(len(targets)), targets] - np.log(np.exp(logits).sum(axis=1))
