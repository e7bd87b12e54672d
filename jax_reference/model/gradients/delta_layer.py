"""The backward pass of a whole gated delta layer. Each leaf has its own copy of the key heads that it reads."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import reduce

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from samesum.core.model.spec.token_mixers.gated_delta import CONVOLVED_PARTS, INPUT_PARTS
from samesum.core.numerics.constants import delta_query_scale
from samesum.jax_reference.ieee import add, mul, raw_bits, rounded, widen
from samesum.jax_reference.model.delta import tree_rule
from samesum.jax_reference.model.gradients import delta
from samesum.jax_reference.model.gradients.adapters import TermGradients
from samesum.jax_reference.model.gradients.projections import (
    Activations,
    Projection,
    ProjectionBackward,
)
from samesum.jax_reference.model.group import HeldHeads
from samesum.jax_reference.model.leaves import KvCopies, LeafColumns
from samesum.jax_reference.model.modules.delta import GatedDelta


def _by_copy(by_value_head: Array, heads: HeldHeads) -> Array:
    """Add the value heads that read each copy of a key head, in ascending order: [T heads K] -> [T copies K]."""
    padded = jnp.pad(by_value_head, ((0, 0), (0, 1), (0, 0)), constant_values=-0.0)  # the reader -1 changes no sum
    return reduce(add, (padded[:, readers] for readers in heads.readers.T))


def _through_heads(
    backward: ProjectionBackward, layer: GatedDelta, grad: Array, saved: Activations, copies: KvCopies
) -> dict[str, Array]:
    """Go back through the gated norm, the recurrence and its gates, from the gradient [T heads V] of the heads.

    Return the rounded gradients [T n] of the convolved q, k and v, and of z, b and a, as the leaves hold them.
    """
    dtype = backward.dtype
    tree = backward.run.tree
    group = backward.run.group
    heads = group.held_heads(copies)
    z = saved["delta_z"].reshape(grad.shape)
    norm_weight = widen(layer.norm.get_value())
    grad_out, dz, by_head = delta.gated_norm(grad, saved["delta_rule"], z, norm_weight, layer.spec.norm_eps, dtype)
    backward.grads[layer.norm.tensor] = backward.sum_of_heads(by_head, copies.reader_leaves)

    q, k, v = (saved[f"convolved_{name}"] for name in CONVOLVED_PARTS)
    tokens = layer.rule_inputs(q, k, v, saved["delta_b"], saved["delta_a"], group)
    rule = delta.rule(grad_out, tokens, tree_rule(tokens, tree).delta, tree)

    a_log = widen(layer.a_log.get_value())
    dt_bias = widen(layer.dt_bias.get_value())
    decay = delta.log_decay(rule.log_decay, saved["delta_a"], a_log, dt_bias, dtype)
    backward.grads[layer.a_log.tensor] = decay.a_log
    backward.grads[layer.dt_bias.tensor] = decay.dt_bias

    grad_unit_q = mul(_by_copy(rule.q, heads), delta_query_scale(layer.spec.key_size))
    grads = {
        "q": delta.unit_length(grad_unit_q, q[:, heads.kv_heads], dtype),
        "k": delta.unit_length(_by_copy(rule.k, heads), k[:, heads.kv_heads], dtype),
        "v": rounded(rule.v, dtype),
        "z": dz,
        "b": rounded(rule.b, dtype),
        "a": decay.a,
    }
    return {name: part.reshape(len(grad), -1) for name, part in grads.items()}


def _through_convolution(
    backward: ProjectionBackward,
    layer: GatedDelta,
    grads: Mapping[str, Array],
    saved: Activations,
    held: Mapping[str, LeafColumns],
) -> dict[str, Array]:
    """Store the taps' gradient, and return those of q, k and v before the convolution, as the leaves hold them."""
    group = backward.run.group
    columns = {name: group.held_columns(held[name]) for name in CONVOLVED_PARTS}
    part_starts = np.cumsum([0, *(saved[f"delta_{name}"].shape[1] for name in CONVOLVED_PARTS)])
    channels = LeafColumns(
        columns=np.concatenate([part_starts[index] + columns[name] for index, name in enumerate(CONVOLVED_PARTS)]),
        leaves=np.concatenate([held[name].leaves for name in CONVOLVED_PARTS]),
    )
    grad = jnp.concatenate([grads[name] for name in CONVOLVED_PARTS], axis=1)
    x = jnp.concatenate([saved[f"delta_{name}"] for name in CONVOLVED_PARTS], axis=1)[:, channels.columns]
    taps = layer.wide_taps()[channels.columns]
    grad_x, grad_taps = delta.convolution(grad, x, taps, backward.run.tree, backward.dtype)
    backward.grads[layer.taps.tensor] = group.add_copies(grad_taps, channels)[:, None]

    held_stops = np.cumsum([len(columns[name]) for name in CONVOLVED_PARTS])
    return dict(zip(CONVOLVED_PARTS, jnp.split(grad_x, held_stops[:-1], axis=1), strict=True))


def _in_row_order(parts: Sequence[Array], rows: Sequence[np.ndarray]) -> Array:
    """Join the parts of a matrix's gradient, each of which belongs to its `rows` of the matrix."""
    return jnp.concatenate(parts)[np.argsort(np.concatenate(rows))]


def _through_projections(
    backward: ProjectionBackward,
    layer: GatedDelta,
    grads: Mapping[str, Array],
    x: Array,
    held: Mapping[str, LeafColumns],
) -> Array:
    """Store the gradients of the input projections and of their adapter terms, and return that of their input x.

    Each part acts as a projection of its own. The parts of one matrix share its A, and add their gradients in order.
    """
    group = backward.run.group
    parts = layer.input_parts(group)
    by_part = {}
    rows = defaultdict(list)  # these three have an entry for each part of a projection
    weight_grads = defaultdict(list)
    term_grads = defaultdict(list)
    for name, part in parts.items():
        linear = layer.projections[part.projection]
        held_rows = part.rows[group.held_columns(held[name])]
        borders = held[name].borders
        rows[part.projection].append(part.rows)
        weight_grads[part.projection].append(group.add_copies(backward.product(grads[name].T, x), held[name]))

        part_backward = backward.fresh()
        term = part_backward.adapter(linear.name, grads[name], x, output_borders=borders, output_rows=held_rows)
        for grad_a, grad_b in part_backward.term_grads.values():
            term_grads[part.projection].append(TermGradients(grad_a, group.add_copies(grad_b, held[name])))

        weight = lax.bitcast_convert_type(raw_bits(linear.weight.get_value())[held_rows], backward.dtype)
        by_part[name] = Projection(grads[name], weight, borders, term)

    for projection, linear in layer.projections.items():
        backward.grads[linear.weight.tensor] = _in_row_order(weight_grads[projection], rows[projection])
        if terms := term_grads[projection]:
            backward.term_grads[linear.name] = TermGradients(
                a=reduce(add, (term.a for term in terms)),
                b=_in_row_order([term.b for term in terms], rows[projection]),
            )
    return backward.sum_of_leaves(backward.by_leaf(*(by_part[name] for name in INPUT_PARTS)))


def gated_delta_backward(
    backward: ProjectionBackward, layer: GatedDelta, grad: Array, x: Array, saved: Activations
) -> Array:
    """Go back through a gated delta layer. Store its gradients in `backward`, and return that of its input x."""
    copies = KvCopies.of(layer.spec)
    held = layer.leaf_columns()
    heads = saved["attention"]
    grad_heads = backward.row_parallel(layer.out, grad, heads.reshape(len(x), -1), layer.scale, held["v"].borders)
    grads = _through_heads(backward, layer, grad_heads.reshape(heads.shape), saved, copies)
    grads |= _through_convolution(backward, layer, grads, saved, held)
    return _through_projections(backward, layer, grads, x, held)
