"""A whole model as one operation of a user's program, on a pack of sequences."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from samesum.core.model.shards import cut_points
from samesum.core.model.spec import ModelSpec
from samesum.core.model.tensors import EMBEDDING
from samesum.core.numerics.constants import LEAVES, VOCABULARY_UNIT
from samesum.core.scheduling.sampling import logit_scales
from samesum.core.settings.settings import Settings
from samesum.jax_reference.ieee import add, mul, narrow, rounded, widen
from samesum.jax_reference.model import layers
from samesum.jax_reference.model.decoder import Decoder, embedded, logits_of
from samesum.jax_reference.model.gradients import rows
from samesum.jax_reference.model.gradients.blocks import Backward, Outputs, Seen
from samesum.jax_reference.model.modules.block import Block, alike_blocks
from samesum.jax_reference.model.modules.run import Pass
from samesum.jax_reference.model.parameters import Skeleton, scan_modules, unstacked
from samesum.jax_reference.tracing import traceable


class Forward(NamedTuple):
    logits: Array
    hidden: Array  # after the final norm
    residual: Array  # before it
    seen: list[Seen]  # stacked, for each run of alike blocks


def _forward(model: Decoder, tokens: Array, run: Pass) -> Forward:
    def step(stream: tuple[Array, Array], block: Block, _: None) -> tuple[tuple[Array, Array], Seen]:
        own: dict[str, Array] = {}
        return block(*stream, replace(run, keep=lambda _, op, values: own.update({op: values}))), own

    stream, seen = embedded(model, tokens), []
    for blocks in alike_blocks(model.blocks):
        stream, stacked = scan_modules(step, stream, blocks)
        seen.append(stacked)
    hidden, residual = layers.add_norm(
        *stream, model.final_norm.get_value(), model.spec.norm_eps, model.spec.norm_offset
    )
    return Forward(logits_of(model, hidden, run.settings.arithmetic), hidden, residual, seen)


def nan_if_outside(x: Array, vocabulary: int, *given: Array | None) -> Array:
    """A traced token cannot be refused."""
    tokens = jnp.concatenate([each for each in given if each is not None])
    return jnp.where(((tokens < 0) | (tokens >= vocabulary)).any(), jnp.nan, x)


def _without_backward(spec: ModelSpec) -> str | None:
    parts = {
        "in FP8": spec.quantization,
        "with sinks": any(block.attention.sinks for block in spec.block_counts),
        "with latent attention": any(block.attention.latent for block in spec.block_counts),
    }
    return next((name for name, is_used in parts.items() if is_used), None)


def gradients(
    grad: Array,
    weights: Mapping[str, Array],
    tokens: Array,
    targets: Array | None,
    *,
    skeleton: Skeleton,
    lengths: tuple[int, ...],
    settings: Settings,
    temperature: float,
    tied_in: str = "float32",
) -> tuple[dict[str, Array], Array]:
    """The fp32 gradients by name, and the logits. A tied table's two are rounded to `tied_in`, and added."""
    model: Decoder = skeleton.filled(weights)
    if part := _without_backward(model.spec):
        raise NotImplementedError(f"samesum's Transformer has no backward pass {part}; use jax.lax.stop_gradient")
    spec, dtype, run = model.spec, model.dtype, Pass.of_sequences(lengths, settings)
    forward, back = _forward(model, tokens, run), Backward(run, dtype)

    grad = nan_if_outside(widen(grad), spec.vocabulary, tokens, targets)
    if targets is not None:
        grad = rows.logprobs(grad, forward.logits, targets, logit_scales(temperature), "float32")
    if spec.logit_cap:
        grad = rows.soft_cap(grad, forward.logits, spec.logit_cap)
    grad = rounded(mul(grad, spec.logit_scale), dtype)
    back.found[model.head.tensor] = back.product(grad.T, forward.hidden)
    outputs = Outputs(grad, model.head.get_value(), cut_points(spec.vocabulary, VOCABULARY_UNIT, LEAVES))
    grad = back.norm(model.final_norm, back.sum_of_leaves(back.by_leaf(outputs)), forward.residual, spec)

    def step(grad: Array, block: Block, seen: Seen) -> tuple[Array, Seen]:
        own = back.apart()
        return own.block(block, grad, seen), own.found

    for blocks, seen in reversed(list(zip(alike_blocks(model.blocks), forward.seen, strict=True))):
        grad, stacked = scan_modules(step, grad, blocks, seen, reverse=True)
        back.found |= unstacked(stacked, blocks)
    table = rows.embedding(layers.times(grad, spec.embedding_scale_in(dtype), dtype), tokens, spec.vocabulary)
    if spec.tied_head:
        table = add(rounded(back.found[model.head.tensor], tied_in), rounded(table, tied_in))
    return back.found | {model.embedding.tensor: table}, forward.logits


def _backward(grad: Array, weights: Mapping[str, Array], **given: Any) -> dict[str, Any]:
    """As torch's autograd gives them, which rounds each term to its weight's dtype."""
    held_in = {name: x.dtype.name for name, x in weights.items()}
    found, _ = gradients(grad, weights, **given, tied_in=held_in[EMBEDDING])
    return {"weights": {name: narrow(rounded(x, held_in[name]), held_in[name]) for name, x in found.items()}}


@traceable(_backward)
def transformer(
    weights: Mapping[str, Array],
    tokens: Array,
    targets: Array | None,
    *,
    skeleton: Skeleton,
    lengths: tuple[int, ...],
    settings: Settings,
    temperature: float = 1.0,
) -> Array:
    """float32: the logprobs of the targets [T], or without those the logits [T V]."""
    model: Decoder = skeleton.filled(weights)
    logits = _forward(model, tokens, Pass.of_sequences(lengths, settings)).logits
    if targets is None:
        return narrow(nan_if_outside(logits, model.spec.vocabulary, tokens), "float32")
    found = layers.logprobs(logits, targets.astype(jnp.int64), logit_scales(temperature))[1]
    return nan_if_outside(found, model.spec.vocabulary, tokens, targets)
