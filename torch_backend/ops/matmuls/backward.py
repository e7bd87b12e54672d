"""The backward pass that the dense matmuls share: the gradients of x, the weight, the bias and an adapter."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samesum.torch_backend.ops.collectives.all_reduce import finish_leaf_sum
from samesum.torch_backend.ops.gradients import Backward, Gradients, Wanted
from samesum.torch_backend.ops.matmuls.gradients import input_gradient, parameter_gradients
from samesum.torch_backend.ops.matmuls.lora_gradients import (
    LORA_BACKWARD_ARGUMENTS,
    SavedLora,
    adapter_gradients,
    h_gradient,
    input_term,
    unsaved_input,
)
from samesum.torch_backend.ops.matmuls.products import flat_rows

NO_LORA = SavedLora(h=None, b=None, slots=None, cuts=(), a=None, scales=None, group="")


def summed_input_gradient(
    grad: Tensor, weights: list[Tensor], cuts: Sequence[int] | None, leaves: int, group: str, **lora: Any
) -> Tensor:
    """Return `input_gradient` of [... N], summed over the ranks of `group`. Without `cuts` it is one chain."""
    partial = input_gradient(flat_rows(grad), weights, cuts=cuts or [0, grad.shape[-1]], leaves=leaves, **lora)
    return finish_leaf_sum(partial, group).view(*grad.shape[:-1], partial.shape[1])


def matmul_gradients(
    grad: Tensor,
    wanted: Wanted,
    x: Tensor | None,
    weights: list[Tensor],
    output_cuts: Sequence[int] | None,
    output_leaves: int,
    output_group: str,
    lora: SavedLora,
) -> Gradients:
    """Return the wanted gradients of a matmul whose `weights` lie one below the other. Theirs is one `weight`."""
    grad_h = h_gradient(flat_rows(grad), lora, output_cuts, output_leaves)
    gradients = parameter_gradients(grad, x, wanted)
    gradients |= adapter_gradients(grad, grad_h, x, lora, wanted, output_group=output_group)
    if "x" in wanted:
        term = input_term(grad_h, lora)
        gradients["x"] = summed_input_gradient(grad, weights, output_cuts, output_leaves, output_group, **term)
    return gradients


def _backward(
    grad: Tensor,
    wanted: Wanted,
    x: Tensor | None,
    x_dtype: torch.dtype,
    weight: Tensor,
    output_cuts: Sequence[int] | None,
    output_leaves: int,
    output_group: str,
    lora: SavedLora = NO_LORA,
) -> Gradients:
    grad = grad.to(x_dtype)  # logits are in fp32
    return matmul_gradients(grad, wanted, x, [weight], output_cuts, output_leaves, output_group, lora)


# How a matmul's N outputs are cut into leaves for the gradient of x, as `input_gradient` takes them. `output_group`
# names the ranks that have the other outputs, if there are any.
OUTPUT_LEAVES = 'int[]? output_cuts=None, int output_leaves=1, str output_group=""'
MATMUL_BACKWARD = Backward(_backward, f"{OUTPUT_LEAVES}, {LORA_BACKWARD_ARGUMENTS}", unsaved_input)
LIBRARY_BACKWARD = Backward(_backward, OUTPUT_LEAVES, unsaved_input)  # PyTorch's matmuls take no adapter
