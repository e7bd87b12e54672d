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
from samesum.jax_reference.model.transformer import Attention, Linear, Mixture, Mlp, Transformer, checked_tokens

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
        return _linear(jax.nn.silu(_linear(x, mlp.gate)) * _linear(x, mlp.up) * mlp.scale, mlp.down)
    logits = x @ _wide(mlp.router).T
    taken = jnp.argsort(jnp.argsort(-logits, axis=1), axis=1) < mlp.spec.chosen
    weights = mlp.scale * taken * jax.nn.softmax(logits, where=taken | (not mlp.spec.normalised))
    return jnp.einsum("te,etd->td", weights, jnp.stack([_mlp(x, expert) for expert in mlp.experts]))


def _norm(x: Array, weight: nnx.Param | None, eps: float | None) -> Array:
    if weight is None or eps is None:
        return x
    return x / jnp.sqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps) * _wide(weight)


def _attention(x: Array, layer: Attention, positions: np.ndarray) -> Array:
    spec, rows = layer.spec, np.arange(len(positions))
    visible = (rows <= rows[:, None]) & (rows >= (rows - positions)[:, None])
    angles = np.outer(positions, frequencies(spec.rope, spec.head_size).astype(np.float64))[:, None]
    cos, sin = np.cos(angles), np.sin(angles)

    def turned(y: Array, norm: nnx.Param | None) -> Array:
        low, high = jnp.split(_norm(y, norm, spec.qk_norm_eps), 2, axis=-1)
        return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], axis=-1)

    q, k, v = (
        rearrange(_linear(x, y), "t (heads d) -> t heads d", d=spec.head_size) for y in (layer.q, layer.k, layer.v)
    )
    q = rearrange(turned(q, layer.q_norm), "t (kv g) d -> t kv g d", kv=spec.kv_heads)
    scores = einsum(q, turned(k, layer.k_norm), "t kv g d, s kv d -> kv g t s")
    weights = jax.nn.softmax(scores * (spec.scale or spec.head_size**-0.5), where=visible)
    return _linear(einsum(weights, v, "kv g t s, s kv d -> t kv g d").reshape(len(x), -1) * layer.scale, layer.out)


def _hidden(model: Transformer, sequences: Sequence[Sequence[int]]) -> np.ndarray:
    """[T D] after the final norm, sequence after sequence."""
    tokens, positions = np.concatenate(sequences).astype(int), np.concatenate([np.arange(len(x)) for x in sequences])
    with float64_on_cpu():
        x = model.embedding[tokens].astype(jnp.float64) * model.spec.embedding_scale
        for block in model.blocks:
            x += _attention(_norm(x, block.attention_norm, block.spec.norm_eps), block.attention, positions)
            x += _mlp(_norm(x, block.mlp_norm, block.spec.norm_eps), block.mlp)
        return np.asarray(_norm(x, model.final_norm, model.spec.norm_eps))


def _logits(model: Transformer, hidden: np.ndarray) -> np.ndarray:
    parts = np.split(head := np.asarray(model.head.get_value()), range(HEAD_ROWS, len(head), HEAD_ROWS))
    return np.concatenate([hidden @ part.astype(np.float64).T for part in parts], axis=1) * model.spec.logit_scale


@without_backward
def float64_logits(model: Transformer, token_ids: Sequence[int]) -> np.ndarray:
    """One sequence's logits, float64 [T, V], from the weights that `model` holds. No activation is quantised."""
    return _logits(model, _hidden(model, [checked_tokens(model, token_ids)]))


def float64_scores(model: Transformer, prompts: Sequence[Sequence[int]]) -> tuple[np.ndarray, np.ndarray]:
    """For each token that has a next one, prompt after prompt: its final hidden state, and the next one's logprob."""
    hidden = _hidden(model, [prompt[:-1] for prompt in prompts])
    logits, targets = _logits(model, hidden), np.concatenate([prompt[1:] for prompt in prompts]).astype(int)
    logits -= logits.max(axis=1, keepdims=True)
    return hidden, logits[np.arange(len(targets)), targets] - np.log(np.exp(logits).sum(axis=1))
