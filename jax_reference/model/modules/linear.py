"""A projection, in the dtype or in FP8."""

from collections.abc import Container
from typing import Any

import numpy as np
from flax import nnx
from jax import Array

from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.shards import cut_points
from samesum.core.numerics.constants import LEAVES
from samesum.jax_reference.arrays import on_cpu, to_float64, xp
from samesum.jax_reference.model import layers, low_rank, scaled
from samesum.jax_reference.model.modules.run import Pass
from samesum.jax_reference.model.parameters import parameter


class Linear(nnx.Module):
    """A linear layer. Under FP8 its weight is e4m3, quantised whole, with `scales` laid out like it."""

    def __init__(self, checkpoint: Checkpoint, name: str, dtype: str, *, bias: bool, bias_scale: float = 1.0) -> None:
        self.name = name
        self.dtype = dtype
        self.scheme = checkpoint.scheme(name)
        self.input_scale = checkpoint.input_scale(name)
        self.weight = parameter(checkpoint, f"{name}.weight", dtype)
        self.inputs = self.weight.get_value().shape[1]  # of the whole weight, also where a device holds a part
        scales = checkpoint.stored_scales(name)
        if self.scheme and scales is None:
            values, scales = scaled.quantize_weight(self.weight.get_value(), self.scheme)
            self.weight.set_value(values)
        metadata: dict[str, Any] = {"tensor": f"{name}.weight_scale", "times": 1.0, "held_in": "float32"}
        self.scales = None if scales is None else nnx.Param(on_cpu(scales), **metadata)
        self.bias = parameter(checkpoint, f"{name}.bias", dtype, bias_scale) if bias else None

    def _bias_values(self) -> Array | None:
        return None if self.bias is None else self.bias.get_value()

    def backward_weight(self) -> Array:
        """Return the weight that the backward pass multiplies by, in the dtype. An FP8 one is dequantised."""
        weight = self.weight.get_value()
        if self.scheme is None or self.scales is None:
            return weight
        return scaled.dequantize(weight, self.scales.get_value(), self.scheme, self.dtype)

    def _adapted_sums(self, x: Array | np.ndarray, borders: tuple[int, ...], run: Pass) -> Array:
        """Return each part's fp32 sum [parts T N], with the term of each row's adapter."""
        weight = self.weight.get_value()
        arithmetic = run.settings.arithmetic
        if self.scales is None:
            sums = layers.chains(x, weight, borders, self.dtype, arithmetic)
            join = low_rank.continued
        else:
            values, x_scales = scaled.quantize(x, self.scheme, borders, self.input_scale)
            sums = scaled.leaf_sums(values, x_scales, weight, self.scales.get_value(), self.scheme, borders, arithmetic)
            join = low_rank.added
        return run.adapters.applied(self.name, sums, lambda term: join(sums, x, term, borders, self.dtype, arithmetic))

    def _partials(self, x: Array | np.ndarray, borders: tuple[int, ...], bias: Array | None, run: Pass) -> Array:
        """Multiply x [T K] by the weight, with K cut at `borders` -> [parts T N], rounded to the dtype."""
        if run.largest_inputs is not None:
            magnitudes = np.abs(np.asarray(x)[: len(run.positions)])
            run.largest_inputs[self.name] = magnitudes.max(initial=run.largest_inputs.get(self.name, 0.0))
        if run.adapters.change(self.name):
            return layers.close_leaves(self._adapted_sums(x, borders, run), bias, borders, self.dtype)
        weight = self.weight.get_value()
        arithmetic = run.settings.arithmetic
        if self.scales is None:
            return layers.partials(x, weight, bias, borders, arithmetic)
        values, x_scales = scaled.quantize(x, self.scheme, borders, self.input_scale)
        weight_scales = self.scales.get_value()
        return scaled.partials(
            values, x_scales, weight, weight_scales, bias, self.scheme, borders, self.dtype, arithmetic
        )

    def __call__(self, x: Array | np.ndarray, run: Pass) -> Array:
        """Apply the layer as a column-parallel one: each output is one chain, whichever rank computes it."""
        return to_float64(xp.asarray(self._partials(x, (0, x.shape[1]), self._bias_values(), run))[0])

    def row_parallel(self, x: Array | np.ndarray, unit: int, run: Pass) -> Array:
        """Apply the layer as a row-parallel one, and all-reduce the partials.

        K is cut at multiples of `unit`, into the leaves or into one part for each rank.
        """
        parts = LEAVES if run.settings.in_leaves else run.settings.tp
        borders = cut_points(self.inputs, unit, parts)
        group = run.group
        partials = self._partials(x, group.held_borders(borders), group.first_leaf_bias(self._bias_values()), run)
        return run.all_reduce(group.clear_empty_leaves(partials, borders), run.settings.reduction, self.dtype)


def quantize_new_weights(model: nnx.Module, names: Container[str]) -> None:
    """Quantise those of the named weights that belong to FP8 layers. They have just been set in the dtype."""
    for _, layer in nnx.iter_modules(model):
        if isinstance(layer, Linear) and layer.scales is not None and layer.weight.tensor in names:
            values, scales = scaled.quantize_weight(layer.weight.get_value(), layer.scheme)
            layer.weight.set_value(values)
            layer.scales.set_value(scales)
