"""The gradients of a block. No sum's order depends on the TP size, because each follows the 8 leaves."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from samesum.core.model.shards import cut_points
from samesum.core.model.spec import BlockSpec, ModelSpec
from samesum.core.numerics.constants import LEAVES
from samesum.core.numerics.rope import rope_at
from samesum.jax_reference.ieee import add, mul, raw_bits, rounded, widen
from samesum.jax_reference.model import experts, gates, layers
from samesum.jax_reference.model.functions import pairwise_sum
from samesum.jax_reference.model.gradients import rows
from samesum.jax_reference.model.gradients.adapters import (
    unstacked_terms,
)
from samesum.jax_reference.model.gradients.attention import tree_attention_backward
from samesum.jax_reference.model.gradients.delta_layer import gated_delta_backward
from samesum.jax_reference.model.gradients.latent import latent_attention_backward
from samesum.jax_reference.model.gradients.projections import (
    Activations,
    Projection,
    ProjectionBackward,
)
from samesum.jax_reference.model.leaves import KvCopies, take_or_zero
from samesum.jax_reference.model.modules.attention import Attention, LatentAttention
from samesum.jax_reference.model.modules.block import Block
from samesum.jax_reference.model.modules.delta import GatedDelta
from samesum.jax_reference.model.modules.feed_forward import Mixture, Mlp
from samesum.jax_reference.model.modules.linear import Linear
from samesum.jax_reference.model.modules.run import Pass
from samesum.jax_reference.model.parameters import unstacked

Carry = TypeVar("Carry")


class Backward(ProjectionBackward):
    """The backward pass of a model's parts: its norms, token mixers, feed-forward parts and whole blocks."""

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

    def norm(self, weight: nnx.Param, grad: Array, x: Array, spec: BlockSpec | ModelSpec) -> Array:
        """Go back through an RMSNorm. Under SP the weight's gradient is summed over all tokens, as it is without."""
        factors = layers.norm_weight(weight.get_value(), spec.norm_offset)
        grad_x, terms = rows.norm_terms(grad, x, factors, spec.norm_eps, self.dtype)
        self.grads[weight.tensor] = rows.sum_over_rows(self.run.group.all_tokens(terms))
        return grad_x

    def _mlp(self, mlp: Mlp, grad: Array, x: Array, saved: Activations, leaves: int) -> Array:
        """Go back through an MLP, and return the partials [leaves T D] of its input's gradient."""
        borders = cut_points(mlp.down.inputs, mlp.unit, leaves)
        grad_hidden = self.row_parallel(mlp.down, grad, saved["swiglu"], mlp.scale, borders)
        grad_gate, grad_up = rows.glu(grad_hidden, saved["gate"], saved["up"], mlp.activation, self.dtype)
        return self.by_leaf(
            self.column_parallel(mlp.gate, grad_gate, x, borders),
            self.column_parallel(mlp.up, grad_up, x, borders),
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
            [grad_inputs] = backward.within_device()._mlp(expert, grad_outputs, inputs, hidden, leaves=1)
            totals = totals.at[leaf].set(add(totals[leaf], grad_inputs[undo]))
            return totals, grad_token_weights

        held = self.run.group.held_experts(mixture.spec, mixture.leaves)
        zeros = jnp.zeros((held.leaf_count, *x.shape))
        totals, grad_weights = self.scan(step, zeros, mixture.experts, mixture.routings(taken, weights, self.run))
        return totals, self.run.group.all_columns(grad_weights, held.borders, 0).T

    def _router(self, mixture: Mixture, grad_logits: Array, x: Array) -> Array:
        """Go back through the router's projection."""
        self.grads[mixture.router.tensor] = self.product(grad_logits.T, x)
        if mixture.router_bias is not None:
            self.grads[mixture.router_bias.tensor] = rows.sum_over_rows(grad_logits)
        if mixture.selection_bias is not None:  # it affects only the choice of experts, which has no gradient
            self.grads[mixture.selection_bias.tensor] = jnp.zeros(mixture.spec.count)
        weight = rounded(widen(mixture.router.get_value()), self.dtype)
        return self.one_chain(grad_logits, weight, self.adapter(mixture.router_name, grad_logits, x))

    def _mixture(self, mixture: Mixture, grad: Array, x: Array, saved: Activations) -> Array:
        """Go back through a mixture.

        The input's gradient adds from left to right: the routed experts', the router's, that of the shared expert's
        gate, and the shared expert's.
        """
        spec = mixture.spec
        group = self.run.group
        logits = saved["router"]
        bias = None if mixture.selection_bias is None else mixture.selection_bias.get_value()
        taken, weights = experts.route(logits, spec, mixture.scale, bias)
        partials, grad_weights = self._experts(mixture, grad, x, taken, weights)

        _, shares = experts.route(logits, spec, 1.0, bias)
        shares = jnp.where(taken | (not spec.normalised), shares, 0.0)
        grad_logits = rows.route(grad_weights, shares, logits, spec, mixture.scale, self.dtype)
        through_router = group.own_tokens(self._router(mixture, grad_logits, x))

        through_experts = self.sum_of_leaves(rounded(partials, self.dtype), spec.leaves)
        grad_x = layers.plus(through_experts, through_router, self.dtype)
        if mixture.shared is None:
            return grad_x
        if mixture.shared_gate is not None:
            shared_sum = group.all_tokens(saved["shared_sum"])
            grad, grad_gate = gates.gated_plus_backward(grad, shared_sum, saved["shared_gate"], self.dtype)
            self.grads[mixture.shared_gate.tensor] = self.product(grad_gate.T, x)
            term = self.adapter(mixture.shared_gate_name, grad_gate, x)
            through_gate = self.one_chain(grad_gate, raw_bits(mixture.shared_gate.get_value()), term)
            grad_x = layers.plus(grad_x, group.own_tokens(through_gate), self.dtype)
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
        self.grads[norm.tensor] = self.sum_of_heads(by_head, leaves)
        return grad_x

    def _kv_projection(self, layer: Linear, grad: Array, x: Array, copies: KvCopies) -> Projection:
        """Store the gradients of the key or value projection, from grad [T copies d], and return it for `by_leaf`.

        Each copy of a KV head has its own chain over the tokens, and the copies are then added across the leaves.
        """
        tokens, _, head_size = grad.shape
        grad = grad.reshape(tokens, -1)
        columns = copies.kv_columns(head_size)
        copied_rows = self.run.group.held_columns(columns)
        by_copy = self.fresh()
        by_copy.weight_gradients(layer, grad, x)
        add_copies = partial(self.run.group.add_copies, columns=columns)
        for name, terms in by_copy.grads.items():
            self.grads[name] = add_copies(terms)

        borders = columns.borders
        term = by_copy.adapter(layer.name, grad, x, output_borders=borders, output_rows=copied_rows)
        for name, term_grads in by_copy.term_grads.items():
            self.term_grads[name] = term_grads._replace(b=add_copies(term_grads.b))

        bits = raw_bits(layer.backward_weight())[copied_rows]
        return Projection(grad, lax.bitcast_convert_type(bits, self.dtype), borders, term)

    def _attention(self, layer: Attention, grad: Array, x: Array, saved: Activations) -> Array:
        """Go back through attention and its four projections."""
        spec = layer.spec
        tokens = len(x)
        copies = KvCopies.of(spec, layer.quantization)
        held = self.run.group.held_heads(copies)
        readers = held.readers.ravel()
        heads = saved["gated_attention" if spec.gated else "attention"].reshape(tokens, -1)
        borders = cut_points(layer.out.inputs, layer.unit, LEAVES)
        grad_heads = self.row_parallel(layer.out, grad, heads, layer.scale, borders).reshape(tokens, -1, spec.head_size)
        raw_q, gate_logits = jnp.split(saved["q"], [spec.head_size], axis=2)
        if spec.gated:
            grad_heads, grad_gates = gates.gate_heads_backward(grad_heads, saved["attention"], gate_logits, self.dtype)

        # Each copy acts as a KV head of its own. Heads of zeros give all copies the same number of query heads.
        grad_heads = take_or_zero(grad_heads, readers, 1)
        q = take_or_zero(saved["rope_q"].reshape(tokens, -1, spec.head_size), readers, 1)
        k = saved["rope_k"][:, held.kv_heads]
        v = saved["v"][:, held.kv_heads]
        rules = self.run.attention_rules(spec, self.dtype)
        sinks = None if layer.sinks is None else take_or_zero(widen(layer.sinks.get_value()), readers, 0)
        grads = tree_attention_backward(grad_heads, q, k, v, self.run.tree, spec.score_scale, rules, sinks)
        dq, dk, dv = grads[:3]
        if layer.sinks is not None:
            self.grads[layer.sinks.tensor] = rows.sum_over_rows(take_or_zero(grads[3], held.places, 1))
        if spec.query_scale:
            dq = layers.times_by_row(dq, spec.query_scale.at(self.run.positions), self.dtype)

        dq = self._before_rope(layer, layer.q_norm, take_or_zero(dq, held.places, 1), raw_q, copies.reader_leaves)
        dk = self._before_rope(layer, layer.k_norm, dk, saved["k"][:, held.kv_heads], copies.leaves)

        grad_q_proj = jnp.concatenate([dq, grad_gates], axis=2) if spec.gated else dq
        q_proj_borders = [border // spec.head_size * spec.q_proj_size for border in borders]
        partials = self.by_leaf(
            self.column_parallel(layer.q, grad_q_proj.reshape(tokens, -1), x, q_proj_borders),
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

            grad_output = self.run.group.all_tokens(grad_output)
            normed = self.run.group.all_tokens(saved[f"{stage}_norm"])
            if stage == "attention" and isinstance(block.attention, GatedDelta):
                grad_normed = gated_delta_backward(self, block.attention, grad_output, normed, saved)
            elif stage == "attention" and isinstance(block.attention, LatentAttention):
                grad_normed = latent_attention_backward(self, block.attention, grad_output, normed, saved)
            elif stage == "attention":
                assert isinstance(block.attention, Attention)
                grad_normed = self._attention(block.attention, grad_output, normed, saved)
            elif isinstance(block.mlp, Mlp):
                grad_normed = self.sum_of_leaves(self._mlp(block.mlp, grad_output, normed, saved, LEAVES))
            else:
                grad_normed = self._mixture(block.mlp, grad_output, normed, saved)

            through_stage = self.norm(block.norms[f"{stage}_norm"], grad_normed, saved[f"{stage}_residual"], block.spec)
            grad = rounded(add(through_stage, grad), self.dtype)
        return grad
