"""The same model in plain float64, with no rounding and no fixed order. Errors are measured against it.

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

from samesum.core.adapters.adapter import Adapter
from samesum.core.errors import InputError
from samesum.core.model.spec import CLAMPED, GELU_TANH, ActivationSpec, AttentionSpec
from samesum.core.model.spec.token_mixers.gated_delta import CONVOLVED_PARTS
from samesum.core.numerics.fp8 import BLOCK, BLOCKWISE
from samesum.core.numerics.rope import frequencies
from samesum.jax_reference.arrays import xp
from samesum.jax_reference.ieee import float64_on_cpu
from samesum.jax_reference.model.experts import best
from samesum.jax_reference.model.float64_delta import plain_convolution, plain_rule, silu
from samesum.jax_reference.model.low_rank import NO_TERMS, Terms, terms_of
from samesum.jax_reference.model.modules.attention import Attention, LatentAttention
from samesum.jax_reference.model.modules.delta import GatedDelta
from samesum.jax_reference.model.modules.feed_forward import Mixture, Mlp
from samesum.jax_reference.model.modules.linear import Linear
from samesum.jax_reference.model.parameters import Skeleton, weights_of
from samesum.jax_reference.model.scaled import by_output_row
from samesum.jax_reference.model.traced import nan_if_outside
from samesum.jax_reference.model.transformer import Tokens, Transformer, checked_tokens
from samesum.jax_reference.tracing import is_traced, traceable

HEAD_ROWS = 8192  # rows of the head that are widened to float64 at a time


def _wide(parameter: nnx.Param, rows: Any = slice(None)) -> Any:
    """Return a parameter, or some of its rows, in float64."""
    return xp.asarray(parameter.get_value())[rows].astype(np.float64)


def _softmax(x: Any, mask: Any) -> Any:
    """Return the softmax over the last axis, among the elements where `mask` is true."""
    masked = xp.where(mask, x, -np.inf)
    terms = xp.exp(masked - masked.max(axis=-1, keepdims=True))
    return terms / terms.sum(axis=-1, keepdims=True)


def _sigmoid(x: Any) -> Any:
    """Return 1 / (1 + e^-x). It is written with tanh, which cannot overflow."""
    return (1 + xp.tanh(x / 2)) / 2


def _adapter_term(x: Any, name: str, adapter: Terms) -> Any:
    """Return what an adapter adds to the projection `name` of x."""
    if name not in adapter:
        return 0
    a, b, scale = map(xp.asarray, adapter[name])
    return scale * (x @ a.T) @ b.T


def _linear(x: Any, layer: Linear, adapter: Terms) -> Any:
    """Apply a linear layer. An FP8 weight is multiplied by its scales first."""
    weight = _wide(layer.weight)
    if layer.scheme and layer.scales is not None:
        scales = by_output_row(_wide(layer.scales), layer.scheme, len(weight))
        if layer.scheme == BLOCKWISE:
            scales = scales.repeat(BLOCK, axis=1)[:, : x.shape[1]]
        weight *= scales
    bias = 0 if layer.bias is None else _wide(layer.bias)
    return x @ weight.T + bias + _adapter_term(x, layer.name, adapter)


def _glu(gate: Any, up: Any, spec: ActivationSpec) -> Any:
    """Return activation(gate) * up. The sigmoid is written with tanh, which cannot overflow."""
    tanh_argument = gate / 2
    if spec.kind == CLAMPED:
        gate = xp.minimum(gate, spec.limit)
        up = xp.clip(up, -spec.limit, spec.limit) + 1
        tanh_argument = spec.alpha * gate / 2
    elif spec.kind == GELU_TANH:
        tanh_argument = np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3)
    return gate / 2 * (1 + xp.tanh(tanh_argument)) * up


def _routes(x: Any, mixture: Mixture, adapter: Terms) -> Any:
    """Return each token's weight for each expert [T E], which is 0 for an expert that it does not take."""
    spec = mixture.spec
    router = spec.router
    bias = 0 if mixture.router_bias is None else _wide(mixture.router_bias)
    logits = x @ _wide(mixture.router).T + bias + _adapter_term(x, mixture.router_name, adapter)
    scores = logits
    if mixture.selection_bias is not None:
        sigmoids = _sigmoid(logits)
        scores = sigmoids + _wide(mixture.selection_bias)
    if router.groups > 1:
        counted = 2 if router.sigmoid else 1  # a group's score is the sum of so many of its best
        ordered = xp.sort(scores.reshape(len(x), router.groups, -1), axis=2)
        chosen_groups = best(ordered[..., -counted:].sum(axis=2), router.chosen_groups, xp)
        scores = xp.where(chosen_groups.repeat(spec.count // router.groups, 1), scores, -np.inf)
    taken = best(scores, spec.chosen, xp)
    if not router.sigmoid:
        return taken * _softmax(logits, taken | (not spec.normalised))
    total = (taken * sigmoids).sum(axis=1, keepdims=True) if spec.normalised else 1
    return taken * sigmoids / total


def _mlp(x: Any, mlp: Mlp | Mixture, adapter: Terms) -> Any:
    """Apply an MLP or a mixture of experts: [T D] -> [T D]."""
    if isinstance(mlp, Mlp):
        hidden = _glu(_linear(x, mlp.gate, adapter), _linear(x, mlp.up, adapter), mlp.activation)
        return _linear(hidden * mlp.scale, mlp.down, adapter)
    weights = mlp.scale * _routes(x, mlp, adapter)
    shared = 0 if mlp.shared is None else _mlp(x, mlp.shared, adapter)
    if mlp.shared_gate is not None:
        shared = shared * _sigmoid(x @ _wide(mlp.shared_gate).T + _adapter_term(x, mlp.shared_gate_name, adapter))
    routed = sum(weights[:, index, None] * _mlp(x, expert, adapter) for index, expert in enumerate(mlp.experts))
    return routed + shared


def _norm(x: Any, weight: nnx.Param | None, eps: float | None, offset: float) -> Any:
    """Apply RMSNorm, or return x if the model has no such norm."""
    if weight is None or eps is None:
        return x
    return x / xp.sqrt(xp.mean(x * x, axis=-1, keepdims=True) + eps) * (_wide(weight) + offset)


def _rope(x: Any, spec: AttentionSpec, positions: np.ndarray) -> Any:
    """Apply RoPE to x [... T d], whose first dimensions are the rotary ones."""
    x, unrotated = xp.split(x, [spec.rope_size], axis=-1)
    angles = np.outer(positions, frequencies(spec.rope, spec.rope_size).astype(np.float64))
    cos = np.cos(angles) * spec.rope.magnitude
    sin = np.sin(angles) * spec.rope.magnitude
    if spec.latent and spec.latent.interleaved:
        low, high = x[..., 0::2], x[..., 1::2]
    else:
        low, high = xp.split(x, 2, axis=-1)
    return xp.concatenate([low * cos - high * sin, high * cos + low * sin, unrotated], axis=-1)


def _latent_dots(x: Any, layer: LatentAttention, positions: np.ndarray, adapter: Terms) -> tuple[Any, Any]:
    """Return what `_dots` does, for latent attention as it is defined: each head gets its own keys and values."""
    spec = layer.latent
    rank = spec.kv_rank
    plain_size = layer.spec.head_size - spec.rope_size  # of a head's dimensions, those that are not rotary
    split_heads = partial(rearrange, pattern="t (h d) -> h 1 t d", h=layer.spec.heads)

    kv = _linear(x, layer.kv_a, adapter)
    if layer.q_a is not None:
        x = _norm(_linear(x, layer.q_a, adapter), layer.q_norm, spec.norm_eps, 0)
    q = split_heads(_linear(x, layer.q, adapter))
    latents = _norm(kv[:, :rank], layer.kv_norm, spec.norm_eps, 0)
    k, v = xp.split(split_heads(latents @ _wide(layer.kv_b).T), [plain_size], axis=-1)

    rotary_q = _rope(q[..., plain_size:], layer.spec, positions)
    rotary_k = _rope(kv[:, rank:], layer.spec, positions)
    return q[..., :plain_size] @ k.mT + rotary_q @ rotary_k.T, v


def _dots(x: Any, layer: Attention, positions: np.ndarray, adapter: Terms) -> tuple[Any, Any]:
    """Return the dot products of the queries and keys [kv g T T], and the values [kv 1 T d]."""
    spec = layer.spec
    split_heads = partial(rearrange, pattern="t (kv g d) -> kv g t d", kv=spec.kv_heads, d=spec.head_size)
    q = split_heads(_linear(x, layer.q, adapter), d=spec.q_proj_size)[..., : spec.head_size]
    k = split_heads(_linear(x, layer.k, adapter))
    v = split_heads(_linear(x, layer.v, adapter))
    q = _rope(_norm(q, layer.q_norm, spec.qk_norm_eps, spec.qk_norm_offset), spec, positions)
    k = _rope(_norm(k, layer.k_norm, spec.qk_norm_eps, spec.qk_norm_offset), spec, positions)
    if spec.query_scale:
        q = q * spec.query_scale.at(positions).astype(np.float64)[:, None]
    return q @ k.mT, v


def _attention(x: Any, layer: Attention | LatentAttention, positions: np.ndarray, adapter: Terms) -> Any:
    """Apply attention to sequences that lie one after the other: [T D] -> [T D]."""
    spec = layer.spec
    rows = np.arange(len(positions))
    earlier_keys = np.minimum(positions, (spec.window or len(rows)) - 1)  # how many each query sees, beside its own
    visible = (rows <= rows[:, None]) & (rows >= (rows - earlier_keys)[:, None])
    if isinstance(layer, Attention):
        dots, v = _dots(x, layer, positions, adapter)
    else:
        dots, v = _latent_dots(x, layer, positions, adapter)
    scores = dots * (spec.scale or spec.head_size**-0.5)
    if isinstance(layer, Attention) and layer.sinks is not None:
        sinks = xp.broadcast_to(_wide(layer.sinks).reshape(spec.kv_heads, -1, 1, 1), (*scores.shape[:3], 1))
        scores = xp.concatenate([scores, sinks], -1)
        visible = np.pad(visible, ((0, 0), (0, 1)), constant_values=True)
    heads = _softmax(scores, visible)[..., : len(rows)] @ v
    if spec.gated:
        projected_q = rearrange(
            _linear(x, layer.q, adapter), "t (kv g d) -> kv g t d", kv=spec.kv_heads, d=spec.q_proj_size
        )
        heads = heads * _sigmoid(projected_q[..., spec.head_size :])
    return _linear(rearrange(heads, "kv g t d -> t (kv g d)") * layer.scale, layer.out, adapter)


def _gated_delta(x: Any, layer: GatedDelta, positions: np.ndarray, adapter: Terms) -> Any:
    """Apply the gated delta layer to sequences that lie one after the other: [T D] -> [T D]."""
    parts = layer.parts({name: _linear(x, projection, adapter) for name, projection in layer.projections.items()})
    channels = xp.concatenate([parts[name] for name in CONVOLVED_PARTS], axis=1)
    convolved = silu(plain_convolution(channels, _wide(layer.taps)[:, 0], positions))
    q, k, v = layer.convolved_heads(convolved, parts["k"].shape[1])
    log_decay = -xp.exp(_wide(layer.a_log)) * xp.logaddexp(parts["a"] + _wide(layer.dt_bias), 0)
    beta = (1 + xp.tanh(parts["b"] / 2)) / 2
    out = plain_rule(q, k, v, beta, xp.exp(log_decay), positions)
    heads = _norm(out, layer.norm, layer.spec.norm_eps, 0).reshape(len(x), -1) * silu(parts["z"])
    return _linear(heads * layer.scale, layer.out, adapter)


def _hidden(model: Transformer, sequences: Sequence[Any], adapter: Terms = NO_TERMS) -> Any:
    """Return the hidden states [T D] after the final norm, sequence after sequence."""
    tokens = xp.concatenate(sequences).astype(int)
    positions = np.concatenate([np.arange(len(sequence)) for sequence in sequences])
    x = _wide(model.embedding, tokens) * model.spec.embedding_scale_in(model.dtype)
    for block, stage in product(model.blocks, ("attention", "mlp")):
        norm = partial(_norm, eps=block.spec.norm_eps, offset=block.spec.norm_offset)
        normed = norm(x, block.norms[f"{stage}_norm"])
        if stage == "mlp":
            result = _mlp(normed, block.mlp, adapter)
        elif isinstance(block.attention, GatedDelta):
            result = _gated_delta(normed, block.attention, positions, adapter)
        else:
            result = _attention(normed, block.attention, positions, adapter)
        if block.spec.output_norms:
            result = norm(result, block.norms[f"{stage}_output_norm"])
        x += result
    return _norm(x, model.final_norm, model.spec.norm_eps, model.spec.norm_offset)


def _logits(model: Transformer, hidden: Any) -> Any:
    """Apply the head, the logit scale and any soft cap: [T D] -> [T V]."""
    starts = range(0, model.spec.vocabulary, HEAD_ROWS)
    head_parts = (_wide(model.head, slice(start, start + HEAD_ROWS)) for start in starts)
    logits = xp.concatenate([hidden @ part.T for part in head_parts], axis=1) * model.spec.logit_scale
    if cap := model.spec.logit_cap:
        return cap * xp.tanh(logits / cap)
    return logits


def _backward(grad: Array, weights: Mapping[str, Array], tokens: Array, *, skeleton: Skeleton) -> dict[str, Any]:
    """Differentiate in float64 with JAX's own rules, and cast each gradient to its weight's dtype."""

    def logits(wide_weights: Mapping[str, Array]) -> Array:
        model = skeleton.filled(wide_weights)
        return _logits(model, _hidden(model, [tokens]))

    _, pull_back = jax.vjp(logits, {name: weight.astype(np.float64) for name, weight in weights.items()})
    [grads] = pull_back(nan_if_outside(grad, grad.shape[1], tokens))
    return {"weights": {name: grads[name].astype(weight.dtype) for name, weight in weights.items()}}


@traceable(_backward)
def float64_transformer(weights: Mapping[str, Array], tokens: Array, *, skeleton: Skeleton) -> Array:
    """Compute `float64_logits` in a traced program, by a callback to NumPy."""
    vocabulary = skeleton.filled(weights).spec.vocabulary

    def on_host(host_weights: Mapping[str, Array], host_tokens: Array) -> np.ndarray:
        model = skeleton.filled(jax.tree.map(np.asarray, host_weights))
        inside = np.asarray(host_tokens).clip(0, vocabulary - 1)
        logits = _logits(model, _hidden(model, [inside]))
        # A callback can return only what a program without 64-bit mode can hold, so each logit leaves in two halves.
        return logits[..., None].view(np.uint32)

    halves_type = jax.ShapeDtypeStruct((len(tokens), vocabulary, 2), np.uint32)
    halves = jax.pure_callback(on_host, halves_type, weights, tokens, vmap_method="sequential")
    return nan_if_outside(lax.bitcast_convert_type(halves, np.float64), vocabulary, tokens)


def float64_logits(model: Transformer, token_ids: Tokens) -> Any:
    """Return one sequence's logits as float64 [T, V], computed without rounding from the weights that `model` holds.

    No activation is quantised. Raises `InputError` unless `token_ids` is one sequence that fits the model.
    """
    if model.has_masters:
        raise InputError("float64_logits needs a model without param_dtype; load this one's state_dict() into one")
    tokens = checked_tokens(model, token_ids)
    weights = weights_of(model)
    if is_traced(tokens, weights):
        return float64_transformer(weights, jax.numpy.asarray(tokens), skeleton=Skeleton.of(model))
    return _logits(model, _hidden(model, [tokens]))


def float64_scores(
    model: Transformer, prompts: Sequence[Sequence[int]], adapter: Adapter | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """For each token that has a next one, in order, return its final hidden state and the next one's logprob.

    An `adapter` is rounded to the model's dtype, as the weights are.
    """
    with float64_on_cpu():
        terms = terms_of(adapter or {}, model.dtype)
    hidden = _hidden(model, [prompt[:-1] for prompt in prompts], terms)
    logits = _logits(model, hidden)
    targets = np.concatenate([prompt[1:] for prompt in prompts]).astype(int)
    logits -= logits.max(axis=1, keepdims=True)
    return hidden, logits[np.arange(len(targets)), targets] - np.log(np.exp(logits).sum(axis=1))
