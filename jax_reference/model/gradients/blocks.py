"""The gradients of a block. No sum's order depends on the TP size, because each follows the 8 leaves."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple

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
from samesum.jax_reference.model import experts, layers
from samesum.jax_reference.model.attention import Rules, by_sequence
from samesum.jax_reference.model.functions import pairwise_sum
from samesum.jax_reference.model.gradients import rows
from samesum.jax_reference.model.gradients.attention import attention_backward
from samesum.jax_reference.model.modules.attention import Attention
from samesum.jax_reference.model.modules.block import Block
from samesum.jax_reference.model.modules.linear import Linear
from samesum.jax_reference.model.modules.mixers import Mixture, Mlp
from samesum.jax_reference.model.modules.run import Pass
from samesum.jax_reference.model.parameters import scan_modules, unstacked

Seen = Mapping[str, Array]  # the results of a forward pass, by op


class Outputs(NamedTuple):
    """Of a column-parallel matmul."""

    grad: Array  # [T N]
    weight: Array  # [N D]
    borders: Sequence[int]  # of N's leaves


class Copies(NamedTuple):
    """Each leaf has its own copy of every KV head that it reads, with a gradient from its own query heads only."""

    leaves: np.ndarray  # [copies]
    kv_heads: np.ndarray  # [copies]
    readers: np.ndarray  # [copies most]: query heads, and then -1

    @classmethod
    def of(cls, spec: AttentionSpec) -> "Copies":
        leaves = [leaf for leaf in range(LEAVES) for _ in Shard(LEAVES, leaf).heads(spec)]
        pairs = np.stack([leaves, np.arange(spec.heads) // spec.heads_per_kv])
        distinct, first, counts = np.unique(pairs, axis=1, return_index=True, return_counts=True)
        places = np.arange(counts.max())
        return cls(*distinct, readers=np.where(places < counts[:, None], first[:, None] + places, -1))  # type: ignore[misc]


def _taken(x: Array, indices: Sequence[int] | np.ndarray, axis: int) -> Array:
    """-1 gives zeros."""
    return jnp.take(
        jnp.pad(x, [(0, int(other == axis)) for other in range(x.ndim)]), np.array(indices), axis, mode="wrap"
    )


def _across_leaves(terms: Array, leaves: np.ndarray, places: np.ndarray) -> Array:
    """[terms ...] -> [places ...]: the terms of each place meet in the fp32 tree, a leaf giving one at most."""
    by_leaf = jnp.full((places.max() + 1, *terms.shape[1:], LEAVES), -0.0).at[places, ..., leaves].set(terms)
    return pairwise_sum(by_leaf)[..., 0]


@dataclass
class Backward:
    """A method takes the gradient of a part's result and gives that of its input. Those of weights go to `found`."""

    run: Pass
    dtype: str
    found: dict[str, Array] = field(default_factory=dict)  # fp32, by name

    def apart(self) -> "Backward":
        return Backward(self.run, self.dtype)

    def product(self, a: Array, b: Array) -> Array:
        """[M K], [K N] -> fp32 [M N]"""
        return dot_with_weight(a, b, self.dtype, self.run.settings.arithmetic, transposed=True)

    def sum_of_leaves(self, leaves: Array) -> Array:
        return self.run.all_reduce(leaves, Order("pairwise-narrow"), self.dtype)

    def of_weights(self, layer: Linear, grad: Array, x: Array) -> None:
        """A weight's is one chain over the tokens."""
        self.found[layer.weight.tensor] = self.product(grad.T, x)
        if layer.bias is not None:
            self.found[layer.bias.tensor] = rows.sum_over_rows(grad)

    def row_parallel(self, layer: Linear, grad: Array, x: Array, scale: float = 1) -> Array:
        """The layer read `scale` times x."""
        self.of_weights(layer, grad, layers.times(x, scale, self.dtype))
        return layers.times(
            rounded(self.product(grad, raw_bits(layer.weight.get_value())), self.dtype), scale, self.dtype
        )

    def by_leaf(self, *outputs: Outputs) -> Array:
        """-> [leaves T D]. A leaf's chain takes its part of each of the outputs in turn, padded with zeros."""
        starts, columns, borders = list(accumulate((len(x.weight) for x in outputs), initial=0)), [], [0]
        for parts in zip(*(pairwise(x.borders) for x in outputs), strict=True):
            for start, (first, stop) in zip(starts, parts, strict=False):
                columns += [*range(start + first, start + stop), *[-1] * ((first - stop) % GRADIENT_COLUMNS)]
            borders.append(len(columns))
        grad = _taken(jnp.concatenate([x.grad for x in outputs], axis=1), columns, 1)
        bits = _taken(jnp.concatenate([raw_bits(x.weight) for x in outputs]), columns, 0)
        weight = lax.bitcast_convert_type(bits.T, self.dtype)
        return layers.partials(grad, weight, None, tuple(borders), self.run.settings.arithmetic)

    def norm(self, weight: nnx.Param, grad: Array, x: Array, spec: BlockSpec | ModelSpec) -> Array:
        whole = layers.norm_weight(weight.get_value(), spec.norm_offset)
        grad, self.found[weight.tensor] = rows.norm(grad, x, whole, spec.norm_eps, self.dtype)
        return grad

    def _mlp(self, mlp: Mlp, grad: Array, x: Array, seen: Seen, leaves: int) -> Array:
        grad = self.row_parallel(mlp.down, grad, seen["swiglu"], mlp.scale)
        borders, outputs = cut_points(grad.shape[1], mlp.unit, leaves), []
        both = rows.glu(grad, seen["gate"], seen["up"], mlp.activation, self.dtype)
        for layer, own in zip((mlp.gate, mlp.up), both, strict=True):
            self.of_weights(layer, own, x)
            outputs.append(Outputs(own, layer.weight.get_value(), borders))
        return self.by_leaf(*outputs)

    def _mixture(self, mixture: Mixture, grad: Array, x: Array, seen: Seen) -> Array:
        spec, bias = mixture.spec, None if mixture.selection_bias is None else mixture.selection_bias.get_value()
        taken, weights = experts.route(seen["router"], spec, mixture.scale, bias)

        def step(totals: Array, expert: Mlp, own: tuple[Array, ...]) -> tuple[Array, tuple[Array, Seen]]:
            leaf, takers, factors = own
            order = jnp.argsort(~takers, stable=True)  # the chains over tokens start at the expert's own first
            inputs, arrived = (jnp.where(takers[:, None], y, 0.0)[order] for y in (x, grad))
            hidden, back, undo = expert.hidden(inputs, self.run), self.apart(), jnp.argsort(order)
            of_factors = pairwise_sum(mul(arrived, expert.down(hidden["swiglu"], self.run)))[undo, 0]
            [of_inputs] = back._mlp(expert, rounded(mul(arrived, factors[order, None]), self.dtype), inputs, hidden, 1)
            return totals.at[leaf].set(add(totals[leaf], of_inputs[undo])), (of_factors, back.found)

        start, inputs = jnp.zeros((spec.leaves, *x.shape)), (mixture.leaves, taken.T, weights.T)
        totals, (of_weights, found) = scan_modules(step, start, mixture.experts, inputs)
        shares = experts.route(seen["router"], spec, 1.0, bias)[1]
        shares = jnp.where(taken | (not spec.normalised), shares, 0.0)
        of_logits = rows.route(of_weights.T, shares, seen["router"], spec, mixture.scale, self.dtype)
        self.found |= unstacked(found, mixture.experts) | {mixture.router.tensor: self.product(of_logits.T, x)}
        if mixture.router_bias is not None:
            self.found[mixture.router_bias.tensor] = rows.sum_over_rows(of_logits)
        if mixture.selection_bias is not None:  # it only chooses
            self.found[mixture.selection_bias.tensor] = jnp.zeros(spec.count)
        of_router = rounded(self.product(of_logits, rounded(widen(mixture.router.get_value()), self.dtype)), self.dtype)
        total = layers.plus(self.sum_of_leaves(rounded(totals, self.dtype)), of_router, self.dtype)
        if mixture.shared is None:
            return total
        return layers.plus(total, self.sum_of_leaves(self._mlp(mixture.shared, grad, x, seen, LEAVES)), self.dtype)

    def _before_rope(
        self, layer: Attention, norm: nnx.Param | None, grad: Array, x: Array, leaves: np.ndarray
    ) -> Array:
        """[T heads d]. For the norm's weight, each of the heads' `leaves` folds its own heads."""
        cos, sin = rope_at(layer.spec.rope, layer.spec.head_size, self.run.positions)
        grad = layers.rope(grad, cos, -sin, self.dtype)
        if norm is None or layer.spec.qk_norm_eps is None:
            return grad
        weight = layers.norm_weight(norm.get_value(), layer.spec.qk_norm_offset)
        grad, by_head = rows.norm(grad, x, weight, layer.spec.qk_norm_eps, self.dtype)
        places = np.arange(len(leaves)) - np.searchsorted(leaves, leaves)
        by_leaf = jnp.zeros((places.max() + 1, by_head.shape[1], LEAVES)).at[places, :, leaves].set(by_head)
        self.found[norm.tensor] = pairwise_sum(rows.fold(by_leaf))[:, 0]
        return grad

    def _attention(self, layer: Attention, grad: Array, x: Array, seen: Seen) -> Array:
        spec, tokens, size = layer.spec, len(x), layer.spec.head_size
        leaves, kv_heads, readers = Copies.of(spec)
        of_heads = self.row_parallel(layer.out, grad, seen["attention"].reshape(tokens, -1), layer.scale)
        queries = (_taken(y.reshape(tokens, -1, size), readers.ravel(), 1) for y in (of_heads, seen["rope_q"]))
        rules = Rules.of(self.dtype, self.run.settings.arithmetic, self.run.settings.bits_version, spec.window)
        of_q, of_k, of_v = by_sequence(
            lambda grad, q, k, v: attention_backward(grad, q, k, v, spec.score_scale, rules),
            self.run.lengths,
            *queries,
            *(seen[name][:, kv_heads] for name in ("rope_k", "v")),
        )
        head_leaves = np.repeat(leaves, (readers >= 0).sum(axis=1))
        of_q = self._before_rope(layer, layer.q_norm, of_q[:, readers.ravel() >= 0], seen["q"], head_leaves)
        of_k = self._before_rope(layer, layer.k_norm, of_k, seen["k"][:, kv_heads], leaves)

        self.of_weights(layer.q, of_q := of_q.reshape(tokens, -1), x)
        outputs = [Outputs(of_q, layer.q.weight.get_value(), cut_points(of_q.shape[1], size, LEAVES))]
        copied_rows = (kv_heads[:, None] * size + np.arange(size)).ravel()
        borders = (size * np.searchsorted(leaves, range(LEAVES + 1))).tolist()
        for shared, own in ((layer.k, of_k.reshape(tokens, -1)), (layer.v, of_v.reshape(tokens, -1))):
            (copies := self.apart()).of_weights(shared, own, x)
            for name, terms in copies.found.items():
                self.found[name] = _across_leaves(terms, np.repeat(leaves, size), copied_rows)
            bits = raw_bits(shared.weight.get_value())[copied_rows]
            outputs.append(Outputs(own, lax.bitcast_convert_type(bits, self.dtype), borders))
        return self.sum_of_leaves(self.by_leaf(*outputs))

    def block(self, block: Block, grad: Array, seen: Seen) -> Array:
        """A block's result and the residual are only ever added, so they have one gradient."""

        for stage in ("mlp", "attention"):
            own, x = grad, seen[f"{stage}_norm"]
            if block.spec.output_norms:
                own = self.norm(block.norms[f"{stage}_output_norm"], grad, seen[f"{stage}_sum"], block.spec)
            if stage == "attention":
                assert isinstance(block.attention, Attention)
                own = self._attention(block.attention, own, x, seen)
            elif isinstance(block.mlp, Mlp):
                own = self.sum_of_leaves(self._mlp(block.mlp, own, x, seen, LEAVES))
            else:
                own = self._mixture(block.mlp, own, x, seen)
            own = self.norm(block.norms[f"{stage}_norm"], own, seen[f"{stage}_residual"], block.spec)
            grad = rounded(add(own, grad), self.dtype)
        return grad
