"""The dense MLP, and the mixture of experts."""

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
from samesum.jax_reference.arrays import pad_rows
from samesum.jax_reference.model import experts, layers
from samesum.jax_reference.model.modules.linear import Linear
from samesum.jax_reference.model.modules.run import Pass
from samesum.jax_reference.model.parameters import parameter, scan_modules
from samesum.jax_reference.staging import is_staging

EXPERT_ROWS = 16  # an expert takes its tokens in pieces of one shape, which is compiled once


class Mlp(nnx.Module):
    def __init__(self, checkpoint: Checkpoint, prefix: str, dtype: str, spec: MlpSpec, scale: float = 1) -> None:
        self.activation, bias = spec.activation, spec.bias
        self.dtype, self.scale, self.unit = dtype, scale, leaf_unit(MLP_UNIT, checkpoint.spec.quantization)
        self.gate, self.up = (Linear(checkpoint, f"{prefix}{name}_proj", dtype, bias=bias) for name in ("gate", "up"))
        self.down = Linear(checkpoint, f"{prefix}down_proj", dtype, bias=bias, bias_scale=scale)

    def __call__(self, x: Array, layer: int, run: Pass) -> Array:
        for name, values in (hidden := self.hidden(x, run)).items():
            run.keep(layer, name, values)
        return self.down.row_parallel(layers.times(hidden["swiglu"], self.scale, self.dtype), self.unit, run)

    def hidden(self, x: Array | np.ndarray, run: Pass) -> dict[str, Array]:
        gate, up = self.gate(x, run), self.up(x, run)
        return {"gate": gate, "up": up, "swiglu": layers.glu(gate, up, self.activation, self.dtype)}


class Mixture(nnx.Module):
    """A leaf adds its experts' weighted outputs in ascending id, in fp32. The leaves meet as in `full` mode."""

    def __init__(self, checkpoint: Checkpoint, layer: int, dtype: str, spec: ExpertsSpec) -> None:
        scale, prefix = checkpoint.spec.blocks[layer].residual_scale, tensors.layer_prefix(layer)
        self.dtype, self.spec, self.scale, router = dtype, spec, spec.weight_scale(scale), prefix + tensors.ROUTER
        self.router = parameter(checkpoint, f"{router}.weight", "float32" if spec.router.float32 else dtype)
        self.selection_bias = (
            parameter(checkpoint, f"{router}.{tensors.SELECTION_BIAS}", "float32") if spec.router.sigmoid else None
        )
        shared = f"{prefix}{tensors.SHARED_EXPERT}."
        self.shared = Mlp(checkpoint, shared, dtype, spec.shared, scale) if spec.shared else None
        self.router_bias = parameter(checkpoint, f"{router}.bias", dtype) if spec.bias else None
        self.experts = nnx.List(
            [Mlp(checkpoint, tensors.expert_prefix(layer, e), dtype, spec.expert) for e in range(spec.count)]
        )

    @property
    def leaves(self) -> np.ndarray:
        """Each expert's."""
        return np.repeat(np.arange(self.spec.leaves), np.diff(cut_points(self.spec.count, 1, self.spec.leaves)))

    def _of_own_tokens(self, x: Array, taken: Array, weights: Array, run: Pass) -> np.ndarray:
        """-> [leaves T D]"""
        inputs, takers, factors = np.asarray(x), np.asarray(taken)[: len(run.positions)], np.asarray(weights)
        totals = np.full((self.spec.leaves, *x.shape), -0.0)
        for index, (leaf, expert) in enumerate(zip(self.leaves, self.experts, strict=True)):
            tokens = np.flatnonzero(takers[:, index])
            for rows in (tokens[start : start + EXPERT_ROWS] for start in range(0, len(tokens), EXPERT_ROWS)):
                outputs = expert.down(expert.hidden(pad_rows(inputs[rows]), run)["swiglu"], run)
                summed = experts.add_weighted(pad_rows(totals[leaf, rows]), outputs, pad_rows(factors[rows, index]))
                totals[leaf, rows] = np.asarray(summed)[: len(rows)]
        return totals

    def _of_all_tokens(self, x: Array, taken: Array, weights: Array, run: Pass) -> Array:
        """The same, where no shape may depend on the routes: each expert computes every token."""

        def step(totals: Array, expert: Mlp, own: tuple[Array, ...]) -> tuple[Array, None]:
            leaf, takers, factors = own
            summed = experts.add_weighted(totals[leaf], expert.down(expert.hidden(x, run)["swiglu"], run), factors)
            return totals.at[leaf].set(jnp.where(takers[:, None], summed, totals[leaf])), None

        empty = jnp.full((self.spec.leaves, *x.shape), -0.0)
        return scan_modules(step, empty, self.experts, (self.leaves, taken.T, weights.T))[0]

    def __call__(self, x: Array, layer: int, run: Pass) -> Array:
        if self.shared is None:
            return self._routed(x, layer, run)
        run.keep(layer, "shared_sum", shared := self.shared(x, layer, run))
        run.keep(layer, "routed_sum", routed := self._routed(x, layer, run))
        return layers.plus(routed, shared, self.dtype)

    def _routed(self, x: Array, layer: int, run: Pass) -> Array:
        if self.spec.router.float32:
            logits = experts.wide_logits(x, self.router.get_value(), self.dtype, run.settings.arithmetic)
        else:
            logits = layers.logits(x, self.router.get_value(), run.settings.arithmetic)
        if self.router_bias is not None:
            logits = experts.with_bias(logits, self.router_bias.get_value())
        run.keep(layer, "router", logits)
        bias = None if self.selection_bias is None else self.selection_bias.get_value()
        taken, weights = experts.route(logits, self.spec, self.scale, bias)
        totals = (self._of_all_tokens if is_staging() else self._of_own_tokens)(x, taken, weights, run)
        leaves, tree, ranks = ieee.jitted_rounded(totals, self.dtype), Order("pairwise-narrow"), run.settings.tp
        if run.settings.order is None:
            return run.all_reduce(leaves, tree, self.dtype)
        owned = (np.array(owned_leaves(ranks, rank, self.spec.leaves)) for rank in range(ranks))
        by_rank = [run.all_reduce(leaves[own], tree, self.dtype) for own in owned]
        return run.all_reduce(jnp.stack(by_rank), run.settings.order, self.dtype)
