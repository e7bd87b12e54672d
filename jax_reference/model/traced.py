"""A whole model inside a traced program, forward and backward, on a pack of sequences."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from samesum.core.adapters.names import LORA_A, LORA_B
from samesum.core.scheduling.sampling import logit_scales, scoring_draw
from samesum.core.settings.filters import NO_FILTERS, Filters
from samesum.core.settings.settings import Settings
from samesum.core.training.prefix_tree import PrefixTree
from samesum.core.training.recipe import fp8_without_backward
from samesum.jax_reference.ieee import add, mul, narrow, rounded, widen
from samesum.jax_reference.model import experts, layers, scores
from samesum.jax_reference.model.decoder import Decoder, embedded, logits_of
from samesum.jax_reference.model.gradients import rows
from samesum.jax_reference.model.gradients.blocks import Backward
from samesum.jax_reference.model.gradients.projections import Activations, Projection
from samesum.jax_reference.model.group import ONE_DEVICE, Group
from samesum.jax_reference.model.low_rank import NO_TERMS, Terms
from samesum.jax_reference.model.modules.block import Block, alike_blocks
from samesum.jax_reference.model.modules.feed_forward import Mixture
from samesum.jax_reference.model.modules.run import Pass
from samesum.jax_reference.model.parameters import Skeleton


class Forward(NamedTuple):
    """The logits of a forward pass, and what the backward pass needs from it."""

    logits: Array
    hidden: Array  # after the final norm
    residual: Array  # before it
    saved: list[Activations]  # stacked, for each run of alike blocks


def _forward(model: Decoder, tokens: Array, run: Pass) -> Forward:
    """Run the model, with one scan for each run of alike blocks."""

    def step(
        stream: tuple[Array, Array], block: Block, _: None, block_run: Pass
    ) -> tuple[tuple[Array, Array], Activations]:
        activations: dict[str, Array] = {}

        def keep(_layer: int, op: str, values: Array) -> None:
            activations[op] = values

        x, residual = stream
        return block(x, residual, replace(block_run, keep=keep)), activations

    stream = embedded(model, tokens, run.group)
    saved = []
    for blocks in alike_blocks(model.blocks):
        stream, stacked = run.scan(step, stream, blocks)
        saved.append(stacked)
    spec = model.spec
    hidden, residual = layers.add_norm(*stream, model.final_norm.get_value(), spec.norm_eps, spec.norm_offset)
    hidden = run.group.all_tokens(hidden)
    logits = run.group.all_columns(logits_of(model, hidden, run.settings.arithmetic), model.vocabulary_borders, 1)
    return Forward(logits, hidden, residual, saved)


def _expert_loads(model: Decoder, forward: Forward) -> list[Array]:
    """Count the rows that went to each expert, in each layer that has experts."""
    loads = []
    for blocks, saved in zip(alike_blocks(model.blocks), forward.saved, strict=True):
        for index, block in enumerate(blocks):
            if isinstance(mixture := block.mlp, Mixture):
                bias = None if mixture.selection_bias is None else mixture.selection_bias.get_value()
                taken, _ = experts.route(saved["router"][index], mixture.spec, mixture.scale, bias)
                loads.append(taken.sum(0))
    return loads


def nan_if_outside(x: Array, vocabulary: int, *token_arrays: Array | None) -> Array:
    """Return x, or all NaN if any token is outside the vocabulary. A traced token cannot raise an error."""
    tokens = jnp.concatenate([array for array in token_arrays if array is not None])
    is_outside = (tokens < 0) | (tokens >= vocabulary)
    return jnp.where(is_outside.any(), jnp.nan, x)


def by_target(by_row: Array, fork_rows: Array | None) -> Array:
    """Repeat the forks' rows of [T ...] behind it, for their further targets -> [T+F ...]."""
    return by_row if fork_rows is None else jnp.concatenate([by_row, by_row[fork_rows]])


def gradients(
    grad: Array,
    weights: Mapping[str, Array],
    tokens: Array,
    targets: Array | None,
    *,
    skeleton: Skeleton,
    tree: PrefixTree,
    settings: Settings,
    temperature: float,
    fork_rows: Array | None = None,
    filters: Filters = NO_FILTERS,
    grad_entropies: Array | None = None,
    tied_in: str = "float32",
    adapter: Terms = NO_TERMS,
    group: Group = ONE_DEVICE,
) -> tuple[dict[str, Array], Array, list[Array]]:
    """Run the model forward and backward. Return the weights' fp32 gradients by name, the logits and `_expert_loads`.

    `grad` is the gradient of the targets' logprobs [T], or without targets that of the logits [T V]. A tied table has
    one gradient as the head and one as the embedding: each is rounded to `tied_in`, and they are added. The
    gradients of an `adapter`'s matrices come with the others, with their rank padded to at least that of its terms.

    The logprobs are those under the `filters`. `grad_entropies` [T] is the gradient of the entropies, if they have one.

    `fork_rows` [F] are the rows of a `Pack`'s further targets. The targets, both gradients and the logits that are
    returned then have T + F rows.

    On a mesh, the weights and their gradients are those of this device's leaves in the `group`.
    """
    model: Decoder = skeleton.filled(weights)
    if part := fp8_without_backward(model.spec):
        raise NotImplementedError(f"samesum's Transformer has no backward pass {part}; use jax.lax.stop_gradient")
    spec = model.spec
    dtype = model.dtype
    run = replace(Pass.of_tree(tree, settings, adapter), group=group)
    forward = _forward(model, tokens, run)
    backward = Backward(run, dtype)

    logits = by_target(forward.logits, fork_rows)
    grad = nan_if_outside(widen(grad), spec.vocabulary, tokens, targets)
    if filters != NO_FILTERS or grad_entropies is not None:
        seen = by_target(scores.seen_tokens(tokens, tree, spec.vocabulary), fork_rows) if filters.penalises else None
        grad_entropies = None if grad_entropies is None else widen(grad_entropies)
        grad = scores.gradient(grad, grad_entropies, logits, targets, seen, scoring_draw(temperature, filters))
    elif targets is not None:
        grad = rows.logprobs(grad, logits, targets, logit_scales(temperature), "float32")
    if spec.logit_cap:
        grad = rows.soft_cap(grad, logits, spec.logit_cap)
    grad = mul(grad, spec.logit_scale)
    if fork_rows is not None:
        grad = rows.add_to_rows(grad[: len(tokens)], fork_rows, grad[len(tokens) :])
    grad_logits = group.own_columns(rounded(grad, dtype), model.vocabulary_borders, 1)

    backward.grads[model.head.tensor] = backward.product(grad_logits.T, forward.hidden)
    head = Projection(grad_logits, model.head.get_value(), model.vocabulary_borders)
    grad_hidden = backward.sum_of_leaves(backward.by_leaf(head))
    grad_x = backward.norm(model.final_norm, grad_hidden, forward.residual, spec)

    def step(grad_output: Array, block: Block, saved: Activations, block_backward: Backward) -> tuple[Array, None]:
        return block_backward.block(block, grad_output, saved), None

    runs_of_blocks = list(zip(alike_blocks(model.blocks), forward.saved, strict=True))
    for blocks, saved in reversed(runs_of_blocks):
        grad_x, _ = backward.scan(step, grad_x, blocks, saved, reverse=True)
    for name in adapter:
        backward.grads[name + LORA_A], backward.grads[name + LORA_B] = backward.term_grads[name]

    grad_embedded = layers.times(group.all_tokens(grad_x), spec.embedding_scale_in(dtype), dtype)
    table_rows = group.table_rows(tokens, model.vocabulary_borders)
    grad_table = rows.embedding(grad_embedded, table_rows, len(model.embedding.get_value()))
    if spec.tied_head:
        grad_head = backward.grads[model.head.tensor]
        grad_table = add(rounded(grad_head, tied_in), rounded(grad_table, tied_in))
    return backward.grads | {model.embedding.tensor: grad_table}, logits, _expert_loads(model, forward)


def outputs(
    model: Decoder,
    tokens: Array,
    targets: Array | None,
    lengths: tuple[int, ...],
    settings: Settings,
    temperature: float,
    group: Group,
) -> Array:
    """Return the float32 logprobs of the targets [T], or without targets the float32 logits [T V]."""
    logits = _forward(model, tokens, replace(Pass.of_sequences(lengths, settings), group=group)).logits
    if targets is None:
        return narrow(nan_if_outside(logits, model.spec.vocabulary, tokens), "float32")
    _, logprobs = layers.logprobs(logits, targets.astype(jnp.int64), logit_scales(temperature))
    return nan_if_outside(logprobs, model.spec.vocabulary, tokens, targets)
