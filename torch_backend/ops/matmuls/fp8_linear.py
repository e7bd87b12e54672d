"""The FP8 matmul of training: the sampler's forward pass, and a backward pass on the dequantised weight.

Quantising counts as the identity, for the rows and for the weight. So the backward pass is that of `linear`, with the
rows from before quantising.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samesum.core.numerics.fp8 import BLOCK, BLOCKWISE, TOKEN
from samesum.torch_backend.ops.gradients import Backward, Gradients, Wanted
from samesum.torch_backend.ops.library import define, triton_form
from samesum.torch_backend.ops.matmuls import scaled_linear
from samesum.torch_backend.ops.matmuls.backward import MATMUL_BACKWARD, matmul_gradients
from samesum.torch_backend.ops.matmuls.lora_gradients import SavedLora, unsaved_input
from samesum.torch_backend.ops.matmuls.products import LORA_ARGUMENTS, product_like, rounded_like
from samesum.torch_backend.ops.matmuls.quantize import quantize


def _dequantize(values: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    if len(scales) != len(values):
        scales = scales.repeat_interleave(BLOCK, dim=0)
    if scales.dim() == 1:
        return (values.float() * scales[:, None]).to(dtype)
    return (values.float() * scales.repeat_interleave(BLOCK, dim=1)[:, : values.shape[1]]).to(dtype)


# Multiplies an e4m3 weight [N K] by its scales in fp32, and rounds to `dtype`. The scales are as in `scaled_linear`.
dequantize = define(
    "dequantize(Tensor values, Tensor scales, ScalarType dtype) -> Tensor",
    cpu=_dequantize,
    cuda=triton_form("backward.dequantize", "dequantize"),
    fake=lambda values, scales, dtype: values.new_empty(values.shape, dtype=dtype),
)


def quantized_for(x: Tensor, scales: Tensor, borders: Sequence[int]) -> Tensor:
    """Quantise rows with dynamic scales, in the scheme that the shape of a weight's `scales` tells."""
    return quantize(x, BLOCKWISE if scales.dim() == 2 else TOKEN, borders, None)


def require_wide_gradient(wanted: Wanted) -> None:
    """Refuse a weight's gradient that autograd would round to FP8."""
    if "weight" in wanted and wanted["weight"].itemsize == 1:
        raise NotImplementedError("an FP8 weight's gradient needs a wider dtype; set its grad_dtype, or use Trainer")


def _fp8_linear(
    x: Tensor, values: Tensor, bias: Tensor | None, borders: Sequence[int], scales: Tensor, *lora: Any
) -> Tensor:
    packed = quantized_for(x, scales, borders)
    return scaled_linear.multiply(packed, values, rounded_like(x, bias), borders, scales, x.dtype, *lora)


def _backward(
    grad: Tensor,
    wanted: Wanted,
    x: Tensor | None,
    values: Tensor,
    scales: Tensor,
    output_cuts: Sequence[int] | None,
    output_leaves: int,
    output_group: str,
    lora: SavedLora,
) -> Gradients:
    require_wide_gradient(wanted)
    weights = [dequantize(values, scales, grad.dtype)] if "x" in wanted else []
    return matmul_gradients(grad, wanted, x, weights, output_cuts, output_leaves, output_group, lora)


# Computes `scaled_linear` of rows [... K] that are not quantised yet, with a weight's e4m3 `values` [N K]. The gradient
# of the dequantised weight goes to `weight`, which has the same shape, and is neither read nor kept.
fp8_linear = define(
    f"fp8_linear(Tensor x, Tensor values, Tensor? bias, int[] borders, Tensor scales, {LORA_ARGUMENTS}) -> Tensor",
    cpu=_fp8_linear,
    fake=lambda x, values, *_: product_like(x, values),
    backward=Backward(_backward, f"Tensor? weight=None, {MATMUL_BACKWARD.arguments}", unsaved_input),
)
