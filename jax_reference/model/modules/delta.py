"""The gated delta layer, with its projections."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from flax import nnx
from jax import Array

from samesum.core.model import tensors
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.shards import leaf_unit
from samesum.core.model.spec import GatedDeltaMixer
from samesum.core.model.spec.gated_delta import TAPS
from samesum.core.model.spec.token_mixers.gated_delta import CONVOLVED_PARTS, DECAY_RATES, DELTA_MODULE, InputPart
from samesum.jax_reference.arrays import to_float64, xp
from samesum.jax_reference.ieee import jitted_rounded
from samesum.jax_reference.model import delta, layers
from samesum.jax_reference.model.delta_states import CarriedStates
from samesum.jax_reference.model.group import ONE_DEVICE, Group
from samesum.jax_reference.model.leaves import KvCopies, LeafColumns
from samesum.jax_reference.model.modules.linear import Linear
from samesum.jax_reference.model.modules.run import Pass
from samesum.jax_reference.model.parameters import parameter
from samesum.jax_reference.staging import is_staging


class GatedDelta(nnx.Module):
    """The gated delta rule, after a causal convolution and before a gated norm."""

    def __init__(self, checkpoint: Checkpoint, layer: int, dtype: str, token_mixer: GatedDeltaMixer) -> None:
        self.token_mixer = token_mixer
        self.spec = token_mixer.spec
        self.scale = checkpoint.spec.blocks[layer].residual_scale
        self.layer = layer
        self.dtype = dtype
        self.quantization = checkpoint.spec.quantization
        self.unit = leaf_unit(self.spec.value_size, checkpoint.spec.quantization)

        prefix = f"{tensors.layer_prefix(layer)}{DELTA_MODULE}."
        linear = partial(Linear, checkpoint, dtype=dtype, bias=False)
        names = dict.fromkeys(part.projection for part in token_mixer.input_parts().values())
        self.projections = nnx.Dict({name: linear(prefix + name) for name in names})
        self.taps = parameter(checkpoint, f"{prefix}conv1d.weight", dtype)
        self.a_log = parameter(checkpoint, prefix + DECAY_RATES, "float32")
        self.dt_bias = parameter(checkpoint, f"{prefix}dt_bias", dtype)
        self.norm = parameter(checkpoint, f"{prefix}norm.weight", dtype)
        self.out = linear(f"{prefix}out_proj")

    def leaf_columns(self) -> dict[str, LeafColumns]:
        """Return how the leaves hold each of q, k, v, z, b and a."""
        copies = KvCopies.of(self.spec, self.quantization)
        keys = copies.kv_columns(self.spec.key_size)
        values = copies.query_columns(self.spec.value_size)
        gates = copies.query_columns(1)
        return {"q": keys, "k": keys, "v": values, "z": values, "b": gates, "a": gates}

    def input_parts(self, group: Group) -> dict[str, InputPart]:
        """Return the projection and the rows that give each of q, k, v, z, b and a on this device."""
        return group.held_parts(self.token_mixer.input_parts(), self.leaf_columns)

    def parts(self, projected: Mapping[str, Any], group: Group = ONE_DEVICE) -> dict[str, Any]:
        """Take q, k, v, z, b and a, each [T columns], from the results of the input projections, by name."""
        parts = self.input_parts(group)
        return {name: xp.asarray(projected[part.projection])[:, part.rows] for name, part in parts.items()}

    def convolved_heads(self, convolved: Any, all_keys: int) -> list[Any]:
        """Cut the convolution's results [T C] into q and k [T all_keys/K K], and v [T heads V]."""
        spec = self.spec
        q, k, v = xp.split(xp.asarray(convolved), [all_keys, 2 * all_keys], axis=1)
        return [
            q.reshape(len(q), -1, spec.key_size),
            k.reshape(len(k), -1, spec.key_size),
            v.reshape(len(v), -1, spec.value_size),
        ]

    def wide_taps(self) -> Array:
        """Return the convolution's weight as [C taps], held in float64."""
        return to_float64(xp.asarray(self.taps.get_value())[:, 0])

    def rule_inputs(self, q: Any, k: Any, v: Any, b: Any, a: Any, group: Group) -> delta.RuleInputs:
        """Return what the recurrence reads, from the convolved heads and the gates' projections [T heads]."""
        q, k = (group.in_equal_groups(x, self.spec, self.quantization) for x in (q, k))
        a_log = to_float64(self.a_log.get_value())
        dt_bias = to_float64(self.dt_bias.get_value())
        return delta.rule_inputs(q, k, v, b, a, a_log, dt_bias)

    def __call__(self, x: Array | np.ndarray, run: Pass) -> Array:
        """Project, run the recurrence and project back: [T D] -> [T D], summed over the ranks.

        A traced program has whole paths, and no cache. An eager pass loads and saves each chunk's state.
        """
        keep = partial(run.keep, self.layer)
        parts = self.parts({name: projection(x, run) for name, projection in self.projections.items()}, run.group)
        for name, part in parts.items():
            keep(f"delta_{name}", part)

        channels = xp.concatenate([parts[name] for name in CONVOLVED_PARTS], axis=1)
        states = None if is_staging() else CarriedStates(run.chunks, run.states, self.layer, self.spec, channels)
        windows = delta.tree_windows(channels, run.tree, TAPS) if states is None else states.windows()
        q, k, v = self.convolved_heads(delta.convolution(windows, self.wide_taps(), self.dtype), parts["k"].shape[1])
        keep("convolved_q", q)
        keep("convolved_k", k)
        keep("convolved_v", v)

        tokens = self.rule_inputs(q, k, v, parts["b"], parts["a"], run.group)
        unrounded = delta.tree_rule(tokens, run.tree).out if states is None else states.advance(tokens)
        out = jitted_rounded(unrounded, self.dtype)
        keep("delta_rule", out)

        heads = delta.gated_norm(out, parts["z"].reshape(out.shape), self.norm.get_value(), self.spec.norm_eps)
        keep("attention", heads)
        joined = layers.times(xp.asarray(heads).reshape(len(x), -1), self.scale, self.dtype)
        return self.out.row_parallel(joined, self.unit, run)
