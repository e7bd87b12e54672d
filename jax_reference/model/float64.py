"""The same model in plain float64, with no rounding and no fixed order: the yardstick for error.

NumPy computes it, in a traced program too. JAX follows the same code only to differentiate it.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any

import jax
import numpy as np
from einops import rearrange
from flax import nnx
from jax import Array, lax

from samesum.core.model.spec import CLAMPED, GELU_TANH, ActivationSpec, AttentionSpec
from samesum.core.numerics.fp8 import BLOCK, BLOCKWISE
from samesum.core.numerics.rope import frequencies
from samesum.jax_reference.arrays import xp
from samesum.jax_reference.model.experts import best
from samesum.jax_reference.model.modules.attention import Attention, LatentAttention
from samesum.jax_reference.model.modules.linear import Linear
from samesum.jax_reference.model.modules.mixers import Mixture, Mlp
from samesum.jax_reference.model.parameters import Skeleton, weights_of
from samesum.jax_reference.model.scaled import by_output_row
from samesum.jax_reference.model.traced import nan_if_outside
from samesum.jax_reference.model.transformer import Tokens, Transformer, checked_tokens
from samesum.jax_reference.tracing import is_traced, traceable

HEAD_ROWS = 8192  # that are widened at a time


def _wide(parameter: nnx.Param, rows: Any = slice(None)) -> Any:
    return xp.asarray(parameter.get_value())[rows].astype(np.float64)


def _softmax(x: Any, where: Any) -> Any:
    terms = xp.exp((x := xp.where(where, x, -np.inf)) - x.max(axis=-1, keepdims=True))
    return terms / terms.sum(axis=-1, keepdims=True)


def _linear(x: Any, layer: Linear) -> Any:
    weight = _wide(layer.weight)
    if layer.scheme and layer.scales is not None:
        scales = by_output_row(_wide(layer.scales), layer.scheme, len(weight))
        weight *= scales.repeat(BLOCK, axis=1)[:, : x.shape[1]] if layer.scheme == BLOCKWISE else scales
    return x @ weight.T + (0 if layer.bias is None else _wide(layer.bias))


def _glu(gate: Any, up: Any, spec: ActivationSpec) -> Any:
    """Written with tanh, a sigmoid cannot overflow."""
    inner = gate / 2
    if spec.kind == CLAMPED:
        gate, up = xp.minimum(gate, spec.limit), xp.clip(up, -spec.limit, spec.limit) + 1
        inner = spec.alpha * gate / 2
    elif spec.kind == GELU_TANH:
        inner = np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3)
    return gate / 2 * (1 + xp.tanh(inner)) * up


def _routes(x: Any, mixture: Mixture) -> Any:
    """[T E]: each expert's weight, or 0."""
    spec, router = mixture.spec, mixture.spec.router
    scores = logits = x @ _wide(mixture.router).T + (0 if mixture.router_bias is None else _wide(mixture.router_bias))
    if mixture.selection_bias is not None:
        scores = (sigmoids := (1 + xp.tanh(logits / 2)) / 2) + _wide(mixture.selection_bias)
    if router.groups > 1:
        tops = xp.sort(scores.reshape(len(x), router.groups, -1), axis=2)[..., -1 - router.sigmoid :].sum(axis=2)
        scores = xp.where(best(tops, router.chosen_groups, xp).repeat(spec.count // router.groups, 1), scores, -np.inf)
    taken = best(scores, spec.chosen, xp)
    if not router.sigmoid:
        return taken * _softmax(logits, taken | (not spec.normalised))
    return taken * sigmoids / ((taken * sigmoids).sum(axis=1, keepdims=True) if spec.normalised else 1)


def _mlp(x: Any, mlp: Mlp | Mixture) -> Any:
    if isinstance(mlp, Mlp):
        return _linear(_glu(_linear(x, mlp.gate), _linear(x, mlp.up), mlp.activation) * mlp.scale, mlp.down)
    weights, shared = mlp.scale * _routes(x, mlp), 0 if mlp.shared is None else _mlp(x, mlp.shared)
    return sum(weights[:, index, None] * _mlp(x, expert) for index, expert in enumerate(mlp.experts)) + shared


def _norm(x: Any, weight: nnx.Param | None, eps: float | None, offset: float) -> Any:
    if weight is None or eps is None:
        return x
    return x / xp.sqrt(xp.mean(x * x, axis=-1, keepdims=True) + eps) * (_wide(weight) + offset)


def _turned(x: Any, spec: AttentionSpec, positions: np.ndarray) -> Any:
    angles = np.outer(positions, frequencies(spec.rope, spec.rope_size).astype(np.float64))
    cos, sin = np.cos(angles) * spec.rope.magnitude, np.sin(angles) * spec.rope.magnitude
    low, high = (x[..., 0::2], x[..., 1::2]) if spec.latent and spec.latent.interleaved else xp.split(x, 2, axis=-1)
    return xp.concatenate([low * cos - high * sin, high * cos + low * sin], axis=-1)


def _expanded(x: Any, layer: LatentAttention, positions: np.ndarray) -> tuple[Any, Any]:
    """As `_projected`, with each head's own keys and values, as the model is defined."""
    spec, rank, size = layer.latent, layer.latent.kv_rank, layer.spec.head_size - layer.latent.rope_size
    kv, split = _linear(x, layer.kv_a), partial(rearrange, pattern="t (h d) -> h 1 t d", h=layer.spec.heads)
    q = split(
        _linear(x if layer.q_a is None else _norm(_linear(x, layer.q_a), layer.q_norm, spec.norm_eps, 0), layer.q)
    )
    k, v = xp.split(split(_norm(kv[:, :rank], layer.kv_norm, spec.norm_eps, 0) @ _wide(layer.kv_b).T), [size], axis=-1)
    ends = [_turned(end, layer.spec, positions) for end in (q[..., size:], kv[:, rank:])]
    return q[..., :size] @ k.mT + ends[0] @ ends[1].T, v


def _projected(x: Any, layer: Attention, positions: np.ndarray) -> tuple[Any, Any]:
    """q.k [kv g T T], and the values [kv 1 T d]"""
    spec = layer.spec
    q, k, v = (
        rearrange(_linear(x, y), "t (kv g d) -> kv g t d", kv=spec.kv_heads, d=spec.head_size)
        for y in (layer.q, layer.k, layer.v)
    )
    q, k = (
        _turned(_norm(y, norm, spec.qk_norm_eps, spec.qk_norm_offset), spec, positions)
        for y, norm in ((q, layer.q_norm), (k, layer.k_norm))
    )
    return q @ k.mT, v


def _attention(x: Any, layer: Attention | LatentAttention, positions: np.ndarray) -> Any:
    spec, rows = layer.spec, np.arange(len(positions))
    earlier = np.minimum(positions, (spec.window or len(rows)) - 1)
    visible = (rows <= rows[:, None]) & (rows >= (rows - earlier)[:, None])
    dots, v = _projected(x, layer, positions) if isinstance(layer, Attention) else _expanded(x, layer, positions)
    scores = dots * (spec.scale or spec.head_size**-0.5)
    if isinstance(layer, Attention) and layer.sinks is not None:
        sinks = xp.broadcast_to(_wide(layer.sinks).reshape(spec.kv_heads, -1, 1, 1), (*scores.shape[:3], 1))
        scores, visible = xp.concatenate([scores, sinks], -1), np.pad(visible, ((0, 0), (0, 1)), constant_values=True)
    heads = _softmax(scores, visible)[..., : len(rows)] @ v
    return _linear(rearrange(heads, "kv g t d -> t (kv g d)") * layer.scale, layer.out)


def _hidden(model: Transformer, sequences: Sequence[Any]) -> Any:
    """[T D] after the final norm, sequence after sequence."""
    tokens = xp.concatenate(sequences).astype(int)
    positions = np.concatenate([np.arange(len(x)) for x in sequences])
    x = _wide(model.embedding, tokens) * model.spec.embedding_scale_in(model.dtype)
    for block, stage in product(model.blocks, ("attention", "mlp")):
        how = block.spec.norm_eps, block.spec.norm_offset
        normed = _norm(x, block.norms[f"{stage}_norm"], *how)
        result = _mlp(normed, block.mlp) if stage == "mlp" else _attention(normed, block.attention, positions)
        x += _norm(result, block.norms[f"{stage}_output_norm"], *how) if block.spec.output_norms else result
    return _norm(x, model.final_norm, model.spec.norm_eps, model.spec.norm_offset)


def _logits(model: Transformer, hidden: Any) -> Any:
    parts = (_wide(model.head, slice(first, first + HEAD_ROWS)) for first in range(0, model.spec.vocabulary, HEAD_ROWS))
    logits = xp.concatenate([hidden @ part.T for part in parts], axis=1) * model.spec.logit_scale
    return cap * xp.tanh(logits / cap) if (cap := model.spec.logit_cap) else logits


def _backward(grad: Array, weights: Mapping[str, Array], tokens: Array, *, skeleton: Skeleton) -> dict[str, Any]:
    def logits(wide: Mapping[str, Array]) -> Array:
        return _logits(model := skeleton.filled(wide), _hidden(model, [tokens]))

    wide = {name: x.astype(np.float64) for name, x in weights.items()}
    [found] = jax.vjp(logits, wide)[1](nan_if_outside(grad, grad.shape[1], tokens))
    return {"weights": {name: found[name].astype(x.dtype) for name, x in weights.items()}}


@traceable(_backward)
def float64_transformer(weights: Mapping[str, Array], tokens: Array, *, skeleton: Skeleton) -> Array:
    vocabulary = skeleton.filled(weights).spec.vocabulary

    def on_host(own: Mapping[str, Array], given: Array) -> np.ndarray:
        """A callback can return only what a program without 64-bit mode can hold."""
        model = skeleton.filled(jax.tree.map(np.asarray, own))
        return _logits(model, _hidden(model, [np.asarray(given).clip(0, vocabulary - 1)]))[..., None].view(np.uint32)

    halves = jax.ShapeDtypeStruct((len(tokens), vocabulary, 2), np.uint32)
    found = jax.pure_callback(on_host, halves, weights, tokens, vmap_method="sequential")
    return nan_if_outside(lax.bitcast_convert_type(found, np.float64), vocabulary, tokens)


def float64_logits(model: Transformer, token_ids: Tokens) -> Any:
    """One sequence's logits, float64 [T, V], from the weights that `model` holds. No activation is quantised."""
    tokens, weights = checked_tokens(model, token_ids), weights_of(model)
    if is_traced(tokens, weights):
        return float64_transformer(weights, jax.numpy.asarray(tokens), skeleton=Skeleton.of(model))
    return _logits(model, _hidden(model, [tokens]))


def float64_scores(model: Transformer, prompts: Sequence[Sequence[int]]) -> tuple[np.ndarray, np.ndarray]:
    """For each token that has a next one, prompt after prompt: its final hidden state, and the next one's logprob."""
    hidden = _hidden(model, [prompt[:-1] for prompt in prompts])
    logits, targets = _logits(model, hidden), np.concatenate([prompt[1:] for prompt in prompts]).astype(int)
    logits -= logits.max(axis=1, keepdims=True)
    return hidden, logits[np.arange(len(targets)), targets] - np.log(np.exp(logits).sum(axis=1))
