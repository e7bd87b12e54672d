"""A matmul for each expert, on its own rows."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from samesum.core.numerics.constants import GRADIENT_COLUMNS
from samesum.torch_backend.lora import LoraTerm, lora_term
from samesum.torch_backend.ops.experts.spread import spread
from samesum.torch_backend.ops.gradients import Backward, Gradients, Wanted, refusal
from samesum.torch_backend.ops.library import define, triton_form
from samesum.torch_backend.ops.matmuls import scaled_linear
from samesum.torch_backend.ops.matmuls.fp8_linear import dequantize, quantized_for, require_wide_gradient
from samesum.torch_backend.ops.matmuls.gradients import parameter_gradients, transposed
from samesum.torch_backend.ops.matmuls.lora_gradients import (
    LORA_BACKWARD_ARGUMENTS,
    SavedLora,
    adapter_gradients,
    h_gradient,
    input_term,
    unsaved_input,
)
from samesum.torch_backend.ops.matmuls.products import LORA_ARGUMENTS, product_in_leaves, rounded_like
from samesum.torch_backend.ops.matmuls.regrouping import regrouped_by_leaf
from samesum.torch_backend.ops.rows.glu import activate

_grouped_kernel = triton_form("grouped_matmul", "grouped_linear")


def _expert_term(lora: LoraTerm | None, expert: int, experts: int, rows: slice) -> LoraTerm | None:
    """Return the part of an adapter's term that belongs to one expert, which has these rows."""
    if lora is None:
        return None
    slots = None if lora.slots is None else lora.slots[rows]
    return LoraTerm(lora.h[rows], lora.b.chunk(experts, dim=1)[expert], slots, lora.cuts)


def _grouped_linear(
    x: Tensor,
    bounds: Tensor,
    weight: Tensor,
    scales: Tensor | None,
    dtype: torch.dtype,
    bias: Tensor | None = None,
    *lora: Any,
) -> Tensor:
    term = lora_term(*lora)
    if scales is None:
        weight = rounded_like(x, weight)
        bias = rounded_like(x, bias)
    elif x.is_floating_point():
        x = quantized_for(x, scales, borders=[0, weight.shape[1]])
    if x.is_cuda:
        return _grouped_kernel(x, bounds, weight, scales, dtype, bias, term)

    experts = len(bounds) - 1
    one_chain = [0, weight.shape[1]]
    out = x.new_zeros((len(x), len(weight) // experts), dtype=dtype)
    for expert, (start, stop) in enumerate(pairwise(bounds.tolist())):
        if stop == start:
            continue
        expert_weight = weight.chunk(experts)[expert]
        expert_bias = None if bias is None else bias.chunk(experts)[expert]
        expert_term = _expert_term(term, expert, experts, slice(start, stop))
        if scales is None:
            out[start:stop] = product_in_leaves(x[start:stop], expert_weight, expert_bias, one_chain, expert_term)
        else:
            expert_scales = scales.chunk(experts)[expert]
            out[start:stop] = scaled_linear.multiply(
                x[start:stop], expert_weight, expert_bias, one_chain, expert_scales, dtype, *expert_term or ()
            )
    return out


def _products_like(
    x: Tensor, bounds: Tensor, weight: Tensor, scales: Tensor | None, dtype: torch.dtype, *_: object
) -> Tensor:
    return x.new_empty((x.shape[0], len(weight) // (len(bounds) - 1)), dtype=dtype)


def _input_gradient(grad: Tensor, bounds: Tensor, weight: Tensor, projections: int, **lora: Any) -> Tensor:
    """Compute `input_gradient` with one leaf, for each expert."""
    weight = transposed([weight], groups=len(bounds) - 1, dtype=grad.dtype)
    width = grad.shape[1] // projections
    if projections > 1 and width % GRADIENT_COLUMNS:
        cuts = [projection * width for projection in range(projections + 1)]
        grad, _ = regrouped_by_leaf(grad, cuts, leaves=1)
        weight, _ = regrouped_by_leaf(weight, cuts, leaves=1)
    return grouped_linear(grad, bounds, weight, scales=None, dtype=grad.dtype, **lora)


def _backward(
    grad: Tensor,
    wanted: Wanted,
    x: Tensor | None,
    x_dtype: torch.dtype,
    bounds: Tensor,
    weight: Tensor,
    scales: Tensor | None,
    projections: int,
    source: Tensor,
    places: Tensor | None,
    activation: str,
    alpha: float,
    limit: float,
    lora: SavedLora,
) -> Gradients:
    if not x_dtype.is_floating_point:
        raise refusal("grouped_linear of packed rows")
    require_wide_gradient(wanted)
    if x is None and ("weight" in wanted or "lora_a" in wanted):
        if places is not None:
            x = spread(source, places, rows_per_token=grad.shape[0] // max(source.shape[0], 1))
        else:
            x = activate(source, activation, alpha, limit)
    grad_h = h_gradient(grad, lora, bounds=bounds)
    gradients: Gradients = {"source": None}
    gradients |= parameter_gradients(grad, x, wanted, bounds)
    gradients |= adapter_gradients(grad, grad_h, x, lora, wanted, bounds=bounds)
    del x
    if "x" in wanted:
        if scales is not None:
            weight = dequantize(weight, scales, grad.dtype)
        gradients["x"] = _input_gradient(grad, bounds, weight, projections, **input_term(grad_h, lora, bounds))
    return gradients


def _unsaved(arguments: Mapping[str, Any]) -> list[str]:
    if unsaved_input(arguments):
        return ["x", "source"]
    return [] if arguments["source"] is None else ["x"]


# Multiplies the sorted rows [P K] by the experts' weights, which lie one below the other in [E*N K], into [P N]. With
# `scales` it is `scaled_linear` for each expert, or `fp8_linear` if the rows are not packed.
# An expert's N outputs are `projections` equal ones, side by side.
#
# The sorted rows are large and cheap to make, so the backward pass makes them again if it is given their `source`:
# the tokens that were spread to `places`, or else the input of the `activation`.
grouped_linear = define(
    "grouped_linear(Tensor x, Tensor bounds, Tensor weight, Tensor? scales, ScalarType dtype, "
    f"Tensor? bias=None, {LORA_ARGUMENTS}) -> Tensor",
    cpu=_grouped_linear,
    fake=_products_like,
    backward=Backward(
        _backward,
        'int projections=1, Tensor? source=None, Tensor? places=None, str activation="", float alpha=1.0, '
        f"float limit=0.0, {LORA_BACKWARD_ARGUMENTS}",
        _unsaved,
    ),
)
