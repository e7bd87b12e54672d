"""A block's feed-forward part: the dense MLP, or the mixture of experts."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from samesum.core.model import tensors
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.shards import cut_points, leaf_unit, owned_leaves
from samesum.core.model.spec import ExpertsSpec, MlpSpec
from samesum.core.numerics.constants import MLP_UNIT
from samesum.core.numerics.orders import Order
from samesum.jax_reference import ieee
from samesum.jax_reference.arrays import pad_rows, xp
from samesum.jax_reference.model import experts, gates, layers, low_rank
from samesum.jax_reference.model.modules.linear import Linear
from samesum.jax_reference.model.modules.run import Pass
from samesum.jax_reference.model.parameters import parameter
from samesum.jax_reference.staging import is_staging

EXPERT_ROWS = 16  # an expert takes its tokens in pieces of one shape, which is compiled once


class Mlp(nnx.Module):
    """A gated MLP: down(scale * activation(gate(x)) * up(x))."""

    def __init__(self, checkpoint: Checkpoint, prefix: str, dtype: str, spec: MlpSpec, scale: float = 1) -> None:
        self.activation = spec.activation
        self.dtype = dtype
        self.scale = scale
        self.unit = leaf_unit(MLP_UNIT, checkpoint.spec.quantization)
        self.gate = Linear(checkpoint, f"{prefix}gate_proj", dtype, bias=spec.bias)
        self.up = Linear(checkpoint, f"{prefix}up_proj", dtype, bias=spec.bias)
        self.down = Linear(checkpoint, f"{prefix}down_proj", dtype, bias=spec.bias, bias_scale=scale)

    def __call__(self, x: Array, layer: int, run: Pass) -> Array:
        """Apply the MLP: [T D] -> [T D], summed over the ranks."""
        hidden = self.hidden(x, run)
        for op, values in hidden.items():
            run.keep(layer, op, values)
        scaled = layers.times(hidden["swiglu"], self.scale, self.dtype)
        return self.down.row_parallel(scaled, self.unit, run)

    def hidden(self, x: Array | np.ndarray, run: Pass) -> dict[str, Array]:
        """Return the activations [T F] before the down projection, by the name of their op."""
        gate = self.gate(x, run)
        up = self.up(x, run)
        return {"gate": gate, "up": up, "swiglu": layers.glu(gate, up, self.activation, self.dtype)}


class Mixture(nnx.Module):
    """A mixture of experts.

    A leaf adds its experts' weighted outputs in ascending id, in fp32. The leaves are then added as in `full` mode.
    """

    def __init__(self, checkpoint: Checkpoint, layer: int, dtype: str, spec: ExpertsSpec) -> None:
        residual_scale = checkpoint.spec.blocks[layer].residual_scale
        self.dtype = dtype
        self.spec = spec
        self.scale = spec.weight_scale(residual_scale)

        prefix = tensors.layer_prefix(layer)
        router = prefix + tensors.ROUTER
        self.router_name = router
        self.router = parameter(checkpoint, f"{router}.weight", "float32" if spec.router.float32 else dtype)
        selection_bias = f"{router}.{tensors.SELECTION_BIAS}"
        self.selection_bias = parameter(checkpoint, selection_bias, "float32") if spec.router.sigmoid else None
        shared = f"{prefix}{tensors.shared_expert_name(spec)}."
        self.shared = Mlp(checkpoint, shared, dtype, spec.shared, residual_scale) if spec.shared else None
        self.shared_gate_name = prefix + tensors.SHARED_GATE
        self.shared_gate = parameter(checkpoint, f"{self.shared_gate_name}.weight", dtype) if spec.shared_gate else None
        self.router_bias = parameter(checkpoint, f"{router}.bias", dtype) if spec.bias else None
        expert_prefixes = [tensors.expert_prefix(layer, expert) for expert in range(spec.count)]
        self.experts = nnx.List([Mlp(checkpoint, name, dtype, spec.expert) for name in expert_prefixes])

    @property
    def leaves(self) -> np.ndarray:
        """The leaf that each expert belongs to, [E]."""
        experts_per_leaf = np.diff(cut_points(self.spec.count, 1, self.spec.leaves))
        return np.repeat(np.arange(self.spec.leaves), experts_per_leaf)

    def _eager_leaf_sums(self, x: Array, taken: Array, weights: Array, run: Pass) -> np.ndarray:
        """Return each leaf's fp32 sum [leaves T D]. An expert computes only the tokens that are routed to it."""
        inputs = np.asarray(x)
        is_routed = np.asarray(taken)[: len(run.positions)]
        token_weights = np.asarray(weights)
        totals = np.full((self.spec.leaves, *x.shape), -0.0)
        for index, (leaf, expert) in enumerate(zip(self.leaves, self.experts, strict=True)):
            tokens = np.flatnonzero(is_routed[:, index])
            for start in range(0, len(tokens), EXPERT_ROWS):
                rows = tokens[start : start + EXPERT_ROWS]
                expert_run = replace(run, adapters=run.adapters.of_rows(rows))
                hidden = expert.hidden(pad_rows(inputs[rows]), expert_run)
                outputs = expert.down(hidden["swiglu"], expert_run)
                row_weights = pad_rows(token_weights[rows, index])
                summed = experts.add_weighted(pad_rows(totals[leaf, rows]), outputs, row_weights)
                totals[leaf, rows] = np.asarray(summed)[: len(rows)]
        return totals

    def _traced_leaf_sums(self, x: Array, taken: Array, weights: Array, run: Pass) -> Array:
        """Return the same sums where no shape may depend on the routes: each expert computes every token."""

        def step(totals: Array, expert: Mlp, routing: tuple[Array, ...], expert_run: Pass) -> tuple[Array, None]:
            leaf, is_routed, token_weights = routing
            outputs = expert.down(expert.hidden(x, expert_run)["swiglu"], expert_run)
            summed = experts.add_weighted(totals[leaf], outputs, token_weights)
            return totals.at[leaf].set(jnp.where(is_routed[:, None], summed, totals[leaf])), None

        empty = jnp.full((run.group.held_experts(self.spec, self.leaves).leaf_count, *x.shape), -0.0)
        totals, _ = run.scan(step, empty, self.experts, self.routings(taken, weights, run))
        return totals

    def routings(self, taken: Array, weights: Array, run: Pass) -> tuple[Array, ...]:
        """For each expert on this device, return its leaf there, whether each token takes it, and with what weight."""
        held = run.group.held_experts(self.spec, self.leaves)
        return tuple(run.group.own_columns(x, held.borders, 0) for x in (held.leaves, taken.T, weights.T))

    def __call__(self, x: Array, layer: int, run: Pass) -> Array:
        """Return the routed experts' sum plus any shared expert's output, which may be gated: [T D] -> [T D]."""
        if self.shared is None:
            return self._routed(x, layer, run)
        shared = self.shared(x, layer, run)
        run.keep(layer, "shared_sum", shared)
        routed = self._routed(x, layer, run)
        run.keep(layer, "routed_sum", routed)
        if self.shared_gate is None:
            return layers.plus(routed, shared, self.dtype)
        logits = layers.logits(x, self.shared_gate.get_value(), run.settings.arithmetic)
        logits = self._with_adapters(self.shared_gate_name, logits, x, run)
        run.keep(layer, "shared_gate", logits)
        return gates.gated_plus(routed, shared, run.group.own_tokens(logits), self.dtype)

    def _with_adapters(self, name: str, logits: Array, x: Array, run: Pass) -> Array:
        """Continue the chains of the fp32 logits [T N] of the projection `name` over the term of each row's adapter."""
        if not run.adapters.change(name):
            return logits
        chains = xp.asarray(logits)[None]

        def with_term(term: low_rank.Term) -> Array:
            return low_rank.continued(chains, x, term, (0, x.shape[1]), self.dtype, run.settings.arithmetic)

        return run.adapters.applied(name, chains, with_term)[0]

    def _router_logits(self, x: Array, run: Pass) -> Array:
        """Score the experts for each token: [T D] -> fp32 [T E]."""
        arithmetic = run.settings.arithmetic
        if self.spec.router.float32:
            logits = experts.wide_logits(x, self.router.get_value(), self.dtype, arithmetic)
        else:
            logits = layers.logits(x, self.router.get_value(), arithmetic)
        logits = self._with_adapters(self.router_name, logits, x, run)
        if self.router_bias is not None:
            logits = experts.with_bias(logits, self.router_bias.get_value())
        return logits

    def _routed(self, x: Array, layer: int, run: Pass) -> Array:
        """Route the tokens, and return the weighted sum of their experts' outputs [T D]."""
        logits = self._router_logits(x, run)
        run.keep(layer, "router", logits)
        bias = None if self.selection_bias is None else self.selection_bias.get_value()
        taken, weights = experts.route(logits, self.spec, self.scale, bias)

        leaf_sums = self._traced_leaf_sums if is_staging() else self._eager_leaf_sums
        partials = ieee.jitted_rounded(leaf_sums(x, taken, weights, run), self.dtype)
        tree = Order("pairwise-narrow")
        if run.settings.order is None:
            return run.all_reduce(partials, tree, self.dtype, self.spec.leaves)

        # With a chosen order, each rank first adds its own leaves in the tree, and the ranks are added in that order.
        ranks = run.settings.tp
        by_rank = []
        for rank in range(ranks):
            rank_leaves = np.array(owned_leaves(ranks, rank, self.spec.leaves))
            by_rank.append(run.all_reduce(partials[rank_leaves], tree, self.dtype))
        return run.all_reduce(jnp.stack(by_rank), run.settings.order, self.dtype)
