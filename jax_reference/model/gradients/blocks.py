"""The gradients of a block. No sum's order depends on the TP size, because each follows the 8 leaves."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from samesum.core.model.shards import Shard, cut_points
from samesum.core.model.spec import AttentionSpec, BlockSpec, ModelSpec
from samesum.core.numerics.constants import GRADIENT_COLUMNS, LEAVES
from samesum.core.numerics.orders import Order
from samesum.core.numerics.rope import rope_at
from samesum.jax_reference.dots import dot_with_weight
from samesum.jax_reference.ieee import add, mul, raw_bits, rounded, widen
from samesum.jax_reference.model import experts, gates, layers
from samesum.jax_reference.model.functions import pairwise_sum
from samesum.jax_reference.model.gradients import rows
from samesum.jax_reference.model.gradients.adapters import (
    InputTerm,
    TermGradients,
    term_backward,
    unstacked_terms,
    with_input_terms,
)
from samesum.jax_reference.model.gradients.attention import tree_attention_backward
from samesum.jax_reference.model.modules.attention import Attention
from samesum.jax_reference.model.modules.block import Block
from samesum.jax_reference.model.modules.feed_forward import Mixture, Mlp
from samesum.jax_reference.model.modules.linear import Linear
from samesum.jax_reference.model.modules.run import Pass
from samesum.jax_reference.model.parameters import unstacked

Carry = TypeVar("Carry")
Activations = Mapping[str, Array]  # the results of a forward pass, by op


class Projection(NamedTuple):
    """A column-parallel matmul, as the gradient of its input needs it."""

    grad: Array  # [T N], of its output
    weight: Array  # [N D]
    borders: Sequence[int]  # of N's leaves
    term: InputTerm | None = None  # of its adapter


class KvCopies(NamedTuple):
    """Each leaf has its own copy of every KV head that it reads, with a gradient from its own query heads only."""

    leaves: np.ndarray  # [copies]: the leaf that holds each copy
    kv_heads: np.ndarray  # [copies]: the KV head that it copies
    readers: np.ndarray  # [copies most]: the query heads that read it, padded with -1

    @classmethod
    def of(cls, spec: AttentionSpec) -> "KvCopies":
        """List the distinct pairs of a leaf and a KV head, ordered by leaf."""
        leaf_of_head = [leaf for leaf in range(LEAVES) for _ in Shard(LEAVES, leaf).heads(spec)]
        kv_of_head = np.arange(spec.heads) // spec.heads_per_kv
        pairs = np.stack([leaf_of_head, kv_of_head])
        distinct, first_reader, counts = np.unique(pairs, axis=1, return_index=True, return_counts=True)
        places = np.arange(counts.max())
        readers = np.where(places < counts[:, None], first_reader[:, None] + places, -1)
        return cls(leaves=distinct[0], kv_heads=distinct[1], readers=readers)


def _take_or_zero(x: Array, indices: Sequence[int] | np.ndarray, axis: int) -> Array:
    """Take `indices` along an axis, where an index of -1 gives zeros."""
    one_more = [(0, int(other == axis)) for other in range(x.ndim)]
    return jnp.take(jnp.pad(x, one_more), np.array(indices), axis, mode="wrap")


def _across_leaves(terms: Array, leaves: np.ndarray, places: np.ndarray) -> Array:
    """Sum [terms ...] -> [places ...], in the pairwise fp32 tree over the leaves.

    Term i comes from `leaves[i]` and belongs to `places[i]`. A leaf gives each place one term at most.
    """
    by_leaf = jnp.full((places.max() + 1, *terms.shape[1:], LEAVES), -0.0)
    by_leaf = by_leaf.at[places, ..., leaves].set(terms)
    return pairwise_sum(by_leaf)[..., 0]


@dataclass
class Backward:
    """The backward pass of a model's parts.

    A part's method takes `grad`, the gradient of the part's result, and returns the gradient of its input x. It puts
    the gradients of the part's weights in `grads`, and those of its adapter's terms in `term_grads`.
    """

    run: Pass
    dtype: str
    grads: dict[str, Array] = field(default_factory=dict)  # fp32, by name
    term_grads: dict[str, TermGradients] = field(default_factory=dict)  # by the projection's name

    def fresh(self) -> "Backward":
        """Return a backward pass with the same settings and no gradients yet."""
        return Backward(self.run, self.dtype)

    def scan(
        self,
        step: Callable[[Carry, Any, Any, "Backward"], tuple[Carry, Any]],
        start: Carry,
        modules: Iterable[nnx.Module],
        inputs: Any,
        *,
        reverse: bool = False,
    ) -> tuple[Carry, Any]:
        """Run `Pass.scan` of `step(carry, module, input, backward)`, and keep what each step's `backward` stored."""
        modules = list(modules)

        def step_with_gradients(carry: Carry, module: Any, step_input: Any, run: Pass) -> tuple[Carry, Any]:
            backward = Backward(run, self.dtype)
            carry, output = step(carry, module, step_input, backward)
            return carry, (output, backward.grads, backward.term_grads)

        end, (outputs, grads, term_grads) = self.run.scan(step_with_gradients, start, modules, inputs, reverse=reverse)
        self.grads |= unstacked(grads, modules)
        self.term_grads |= unstacked_terms(term_grads, modules)
        return end, outputs

    def product(self, a: Array, b: Array) -> Array:
        """Multiply [M K] by [K N] -> fp32 [M N]. Each element is one chain over K."""
        return dot_with_weight(a, b, self.dtype, self.run.settings.arithmetic, transposed=True)

    def sum_of_leaves(self, leaves: Array) -> Array:
        """Add [leaves T D] pairwise, rounding each sum to the dtype -> [T D]."""
        return self.run.all_reduce(leaves, Order("pairwise-narrow"), self.dtype)

    def weight_gradients(self, layer: Linear, grad: Array, x: Array) -> None:
        """Store the gradients of a layer's weight and bias. The weight's is one chain over the tokens."""
        self.grads[layer.weight.tensor] = self.product(grad.T, x)
        if layer.bias is not None:
            self.grads[layer.bias.tensor] = rows.sum_over_rows(grad)

    def _adapter(
        self,
        name: str,
        grad: Array,
        x: Array,
        *,
        input_borders: Sequence[int] = (),
        output_borders: Sequence[int] = (),
        output_rows: np.ndarray | slice = slice(None),
    ) -> InputTerm | None:
        """Store the gradients of a projection's adapter term, if it has one, and return what its input's needs.

        The borders are those of the leaves, on the side that has any. `output_rows` gives each column of `grad` its
        row of B.
        """
        term = self.run.adapters.only_term(name)
        if term is None:
            return None
        self.term_grads[name], input_term = term_backward(
            grad,
            x,
            term._replace(b=term.b[output_rows]),
            input_borders=tuple(input_borders) or (0, x.shape[1]),
            output_borders=tuple(output_borders) or (0, grad.shape[1]),
            dtype=self.dtype,
            arithmetic=self.run.settings.arithmetic,
        )
        return input_term

    def _one_chain(self, grad: Array, weight: Array, term: InputTerm | None) -> Array:
        """Return an input's gradient [T K] as one rounded chain: over grad [T N] times [N K], and on over any term."""
        chains = self.product(grad, weight)[None]
        return rounded(with_input_terms(chains, [term], self.dtype, self.run.settings.arithmetic)[0], self.dtype)

    def row_parallel(self, layer: Linear, grad: Array, x: Array, scale: float, borders: Sequence[int]) -> Array:
        """Go back through a row-parallel layer whose input was `scale` times x, with leaves between the `borders`."""
        scaled = layers.times(x, scale, self.dtype)
        self.weight_gradients(layer, grad, scaled)
        term = self._adapter(layer.name, grad, scaled, input_borders=borders)
        grad_scaled = self._one_chain(grad, raw_bits(layer.weight.get_value()), term)
        return layers.times(grad_scaled, scale, self.dtype)

    def _column_parallel(self, layer: Linear, grad: Array, x: Array, borders: Sequence[int]) -> Projection:
        """Store the gradients of a column-parallel layer, and return it for `by_leaf`."""
        self.weight_gradients(layer, grad, x)
        term = self._adapter(layer.name, grad, x, output_borders=borders)
        return Projection(grad, layer.weight.get_value(), borders, term)

    def by_leaf(self, *projections: Projection) -> Array:
        """Return each leaf's partial [leaves T D] of the gradient of an input that the projections share.

        A leaf has one chain. It takes the leaf's columns of each projection in turn, each padded with zeros to a
        multiple of `GRADIENT_COLUMNS`, and then goes on over their adapter terms.
        """
        offsets = list(accumulate((len(projection.weight) for projection in projections), initial=0))
        columns: list[int] = []  # of the projections side by side, in the chains' order; -1 is padding
        borders = [0]
        for leaf_ranges in zip(*(pairwise(projection.borders) for projection in projections), strict=True):
            for offset, (start, stop) in zip(offsets, leaf_ranges, strict=False):
                columns += range(offset + start, offset + stop)
                columns += [-1] * ((start - stop) % GRADIENT_COLUMNS)
            borders.append(len(columns))

        all_grads = jnp.concatenate([projection.grad for projection in projections], axis=1)
        all_bits = jnp.concatenate([raw_bits(projection.weight) for projection in projections])
        grad = _take_or_zero(all_grads, columns, 1)
        weight = lax.bitcast_convert_type(_take_or_zero(all_bits, columns, 0).T, self.dtype)
        arithmetic = self.run.settings.arithmetic
        chains = layers.chains(grad, weight, tuple(borders), self.dtype, arithmetic)
        chains = with_input_terms(chains, [projection.term for projection in projections], self.dtype, arithmetic)
        return layers.close_leaves(chains, None, tuple(borders), self.dtype)

    def norm(self, weight: nnx.Param, grad: Array, x: Array, spec: BlockSpec | ModelSpec) -> Array:
        """Go back through an RMSNorm."""
        factors = layers.norm_weight(weight.get_value(), spec.norm_offset)
        grad_x, grad_weight = rows.norm(grad, x, factors, spec.norm_eps, self.dtype)
        self.grads[weight.tensor] = grad_weight
        return grad_x

    def _mlp(self, mlp: Mlp, grad: Array, x: Array, saved: Activations, leaves: int) -> Array:
        """Go back through an MLP, and return the partials [leaves T D] of its input's gradient."""
        borders = cut_points(saved["swiglu"].shape[1], mlp.unit, leaves)
        grad_hidden = self.row_parallel(mlp.down, grad, saved["swiglu"], mlp.scale, borders)
        grad_gate, grad_up = rows.glu(grad_hidden, saved["gate"], saved["up"], mlp.activation, self.dtype)
        return self.by_leaf(
            self._column_parallel(mlp.gate, grad_gate, x, borders),
            self._column_parallel(mlp.up, grad_up, x, borders),
        )

    def _experts(self, mixture: Mixture, grad: Array, x: Array, taken: Array, weights: Array) -> tuple[Array, Array]:
        """Go back through the routed experts.

        Return the fp32 partials [leaves T D] of the input's gradient, in which a leaf adds its experts in ascending id,
        and the gradient of the routing weights [T E].
        """

        def step(totals: Array, expert: Mlp, routing: tuple[Array, ...], backward: Backward) -> tuple[Array, Array]:
            leaf, is_routed, token_weights = routing
            # The expert's own tokens move to the front, because its chains over tokens start at the first of them.
            order = jnp.argsort(~is_routed, stable=True)
            undo = jnp.argsort(order)
            inputs = jnp.where(is_routed[:, None], x, 0.0)[order]
            grad_weighted = jnp.where(is_routed[:, None], grad, 0.0)[order]

            hidden = expert.hidden(inputs, backward.run)
            outputs = expert.down(hidden["swiglu"], backward.run)
            grad_token_weights = pairwise_sum(mul(grad_weighted, outputs))[undo, 0]
            grad_outputs = rounded(mul(grad_weighted, token_weights[order, None]), self.dtype)
            [grad_inputs] = backward._mlp(expert, grad_outputs, inputs, hidden, leaves=1)
            totals = totals.at[leaf].set(add(totals[leaf], grad_inputs[undo]))
            return totals, grad_token_weights

        zeros = jnp.zeros((mixture.spec.leaves, *x.shape))
        routings = (mixture.leaves, taken.T, weights.T)
        totals, grad_weights = self.scan(step, zeros, mixture.experts, routings)
        return totals, grad_weights.T

    def _router(self, mixture: Mixture, grad_logits: Array, x: Array) -> Array:
        """Go back through the router's projection."""
        self.grads[mixture.router.tensor] = self.product(grad_logits.T, x)
        if mixture.router_bias is not None:
            self.grads[mixture.router_bias.tensor] = rows.sum_over_rows(grad_logits)
        if mixture.selection_bias is not None:  # it affects only the choice of experts, which has no gradient
            self.grads[mixture.selection_bias.tensor] = jnp.zeros(mixture.spec.count)
        weight = rounded(widen(mixture.router.get_value()), self.dtype)
        return self._one_chain(grad_logits, weight, self._adapter(mixture.router_name, grad_logits, x))

    def _mixture(self, mixture: Mixture, grad: Array, x: Array, saved: Activations) -> Array:
        """Go back through a mixture.

        The input's gradient adds from left to right: the routed experts', the router's, that of the shared expert's
        gate, and the shared expert's.
        """
        spec = mixture.spec
        logits = saved["router"]
        bias = None if mixture.selection_bias is None else mixture.selection_bias.get_value()
        taken, weights = experts.route(logits, spec, mixture.scale, bias)
        partials, grad_weights = self._experts(mixture, grad, x, taken, weights)

        _, shares = experts.route(logits, spec, 1.0, bias)
        shares = jnp.where(taken | (not spec.normalised), shares, 0.0)
        grad_logits = rows.route(grad_weights, shares, logits, spec, mixture.scale, self.dtype)
        through_router = self._router(mixture, grad_logits, x)

        through_experts = self.sum_of_leaves(rounded(partials, self.dtype))
        grad_x = layers.plus(through_experts, through_router, self.dtype)
        if mixture.shared is None:
            return grad_x
        if mixture.shared_gate is not None:
            grad, grad_gate = gates.gated_plus_backward(grad, saved["shared_sum"], saved["shared_gate"], self.dtype)
            self.grads[mixture.shared_gate.tensor] = self.product(grad_gate.T, x)
            term = self._adapter(mixture.shared_gate_name, grad_gate, x)
            through_gate = self._one_chain(grad_gate, raw_bits(mixture.shared_gate.get_value()), term)
            grad_x = layers.plus(grad_x, through_gate, self.dtype)
        through_shared = self.sum_of_leaves(self._mlp(mixture.shared, grad, x, saved, LEAVES))
        return layers.plus(grad_x, through_shared, self.dtype)

    def _before_rope(
        self, layer: Attention, norm: nnx.Param | None, grad: Array, x: Array, leaves: np.ndarray
    ) -> Array:
        """Go back through RoPE and any norm of the queries or keys x [T heads d].

        `leaves` has each head's leaf. For the norm's weight, a leaf adds its heads from left to right, and the leaves
        are added pairwise.
        """
        cos, sin = rope_at(layer.spec.rope, layer.spec.rope_size, self.run.positions)
        grad = layers.rope(grad, cos, -sin, self.dtype)
        if norm is None or layer.spec.qk_norm_eps is None:
            return grad
        weight = layers.norm_weight(norm.get_value(), layer.spec.qk_norm_offset)
        grad_x, by_head = rows.norm(grad, x, weight, layer.spec.qk_norm_eps, self.dtype)
        place_in_leaf = np.arange(len(leaves)) - np.searchsorted(leaves, leaves)
        by_leaf = jnp.zeros((place_in_leaf.max() + 1, by_head.shape[1], LEAVES))
        by_leaf = by_leaf.at[place_in_leaf, :, leaves].set(by_head)
        self.grads[norm.tensor] = pairwise_sum(rows.fold(by_leaf))[:, 0]
        return grad_x

    def _kv_projection(self, layer: Linear, grad: Array, x: Array, copies: KvCopies) -> Projection:
        """Store the gradients of the key or value projection, from grad [T copies d], and return it for `by_leaf`.

        Each copy of a KV head has its own chain over the tokens, and the copies are then added across the leaves.
        """
        tokens, _, head_size = grad.shape
        grad = grad.reshape(tokens, -1)
        copied_rows = (copies.kv_heads[:, None] * head_size + np.arange(head_size)).ravel()
        by_copy = self.fresh()
        by_copy.weight_gradients(layer, grad, x)
        add_copies = partial(_across_leaves, leaves=np.repeat(copies.leaves, head_size), places=copied_rows)
        for name, terms in by_copy.grads.items():
            self.grads[name] = add_copies(terms)

        borders = (head_size * np.searchsorted(copies.leaves, range(LEAVES + 1))).tolist()
        term = by_copy._adapter(layer.name, grad, x, output_borders=borders, output_rows=copied_rows)
        for name, term_grads in by_copy.term_grads.items():
            self.term_grads[name] = term_grads._replace(b=add_copies(term_grads.b))

        bits = raw_bits(layer.weight.get_value())[copied_rows]
        return Projection(grad, lax.bitcast_convert_type(bits, self.dtype), borders, term)

    def _attention(self, layer: Attention, grad: Array, x: Array, saved: Activations) -> Array:
        """Go back through attention and its four projections."""
        spec = layer.spec
        tokens = len(x)
        copies = KvCopies.of(spec)
        readers = copies.readers.ravel()
        heads = saved["gated_attention" if spec.gated else "attention"].reshape(tokens, -1)
        borders = cut_points(heads.shape[1], spec.head_size, LEAVES)
        grad_heads = self.row_parallel(layer.out, grad, heads, layer.scale, borders).reshape(tokens, -1, spec.head_size)
        raw_q, gate_logits = jnp.split(saved["q"], [spec.head_size], axis=2)
        if spec.gated:
            grad_heads, grad_gates = gates.gate_heads_backward(grad_heads, saved["attention"], gate_logits, self.dtype)

        # Each copy acts as a KV head of its own. Heads of zeros give all copies the same number of query heads.
        grad_heads = _take_or_zero(grad_heads, readers, 1)
        q = _take_or_zero(saved["rope_q"].reshape(tokens, -1, spec.head_size), readers, 1)
        k = saved["rope_k"][:, copies.kv_heads]
        v = saved["v"][:, copies.kv_heads]
        rules = self.run.attention_rules(spec, self.dtype)
        dq, dk, dv = tree_attention_backward(grad_heads, q, k, v, self.run.tree, spec.score_scale, rules)

        query_leaves = np.repeat(copies.leaves, (copies.readers >= 0).sum(axis=1))
        dq = self._before_rope(layer, layer.q_norm, dq[:, readers >= 0], raw_q, query_leaves)
        dk = self._before_rope(layer, layer.k_norm, dk, saved["k"][:, copies.kv_heads], copies.leaves)

        grad_q_proj = jnp.concatenate([dq, grad_gates], axis=2) if spec.gated else dq
        q_proj_borders = cut_points(spec.heads * spec.q_proj_size, spec.q_proj_size, LEAVES)
        partials = self.by_leaf(
            self._column_parallel(layer.q, grad_q_proj.reshape(tokens, -1), x, q_proj_borders),
            self._kv_projection(layer.k, dk, x, copies),
            self._kv_projection(layer.v, dv, x, copies),
        )
        return self.sum_of_leaves(partials)

    def block(self, block: Block, grad: Array, saved: Activations) -> Array:
        """Go back through a block. Its result and the residual are only ever added, so they have one gradient."""
        for stage in ("mlp", "attention"):
            grad_output = grad
            if block.spec.output_norms:
                grad_output = self.norm(block.norms[f"{stage}_output_norm"], grad, saved[f"{stage}_sum"], block.spec)

            normed = saved[f"{stage}_norm"]
            if stage == "attention":
                assert isinstance(block.attention, Attention)
                grad_normed = self._attention(block.attention, grad_output, normed, saved)
            elif isinstance(block.mlp, Mlp):
                grad_normed = self.sum_of_leaves(self._mlp(block.mlp, grad_output, normed, saved, LEAVES))
            else:
                grad_normed = self._mixture(block.mlp, grad_output, normed, saved)

            through_stage = self.norm(block.norms[f"{stage}_norm"], grad_normed, saved[f"{stage}_residual"], block.spec)
            grad = rounded(add(through_stage, grad), self.dtype)
        return grad
