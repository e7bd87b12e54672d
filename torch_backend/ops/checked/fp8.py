"""The public FP8 ops, which check their arguments and refuse a gradient.

`a` is e4m3 [..., K] with `a_scale` as `quantize` gives it, or one scale for each row or for all. `b` is e4m3 [K, N],
the transpose of what `quantize_weight` gives, and `b_scale` is the transpose of its scales.
"""

import torch
from torch import Tensor

from samesum.core.errors import InputError, require_choice
from samesum.core.model.shards import leaf_borders
from samesum.core.numerics import fp8
from samesum.core.numerics.constants import MLP_UNIT
from samesum.core.numerics.formats import DTYPES, dtype_name
from samesum.torch_backend import ops, packing
from samesum.torch_backend.arrays import describe
from samesum.torch_backend.ops.fused.operands import Factors
from samesum.torch_backend.ops.gradients import without_backward
from samesum.torch_backend.ops.matmuls.quantize import quantize_weight as unchecked_quantize_weight


def _require_dtype_and_device(name: str, tensor: Tensor, dtype: torch.dtype, device: torch.device) -> None:
    """Raise `InputError` unless the tensor has this dtype and device."""
    if (tensor.dtype, tensor.device) != (dtype, device):
        raise InputError(f"{name} is {describe(tensor)} on {tensor.device}; give {dtype_name(dtype)} on {device}")


def check_static_scale(x: Tensor, scheme: str, scale: Tensor | None) -> None:
    """Raise `InputError` unless there is a static scale exactly when the scheme takes one."""
    require_choice("dtype", dtype_name(x.dtype), DTYPES)
    fp8.check_static_scale(scheme, scale is not None)
    if scale is not None:
        _require_dtype_and_device("the static scale", scale, torch.float32, x.device)
        if scale.numel() != 1:
            raise InputError(f"the static scale is {describe(scale)}; give one number")


def checked_factors(
    a: Tensor,
    weight: Tensor,
    scales: Tensor,
    scheme: str,
    bias: Tensor | None,
    leaves: int,
    dtype: torch.dtype,
    unit: int,
) -> Factors:
    """Check a weight [N K] with its scales and bias, and return them as `ops.scaled_linear` takes them."""
    if weight.dim() != 2 or not a.dim() or weight.shape[1] != a.shape[-1]:
        raise InputError(f"cannot multiply {list(a.shape)} by a weight with (N, K) = {tuple(weight.shape)}")
    require_choice("dtype", dtype_name(dtype), DTYPES)
    _require_dtype_and_device("the weight", weight, torch.float8_e4m3fn, a.device)
    _require_dtype_and_device("the weight's scale", scales, torch.float32, a.device)
    outputs, inputs = weight.shape
    scales = scales if scales.dim() > 1 else scales.reshape(-1, 1)
    fp8.check_weight_scales(scheme, scales.shape, outputs, inputs, "the weight's scale, laid out as [N, K]")
    if bias is not None:
        _require_dtype_and_device("the bias", bias, dtype, a.device)
        if bias.shape != (outputs,):
            raise InputError(f"the bias is {describe(bias)}; give [{outputs}]")
    scales = scales if scheme == fp8.BLOCKWISE else scales[:, 0].expand(outputs)
    return Factors(weight, bias, list(leaf_borders(int(inputs), leaves, scheme, unit)), scales, dtype)


def checked_operands(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    scheme: str,
    bias: Tensor | None,
    leaves: int,
    dtype: torch.dtype,
    unit: int = MLP_UNIT,
) -> tuple[Tensor, Factors]:
    """Check the operands of `scaled_matmul`, and return the packed rows and the factors."""
    weight, scales = (x.T if x.dim() == 2 else x for x in (b, b_scale))
    factors = checked_factors(a, weight, scales, scheme, bias, leaves, dtype, unit)
    _require_dtype_and_device("a", a, torch.float8_e4m3fn, b.device)
    _require_dtype_and_device("a_scale", a_scale, torch.float32, a.device)
    count = fp8.scales_per_row(scheme, a.shape[-1], leaves)
    fp8.check_row_scales(a_scale.shape, a.shape[:-1], count)
    return ops.pack(a, a_scale.expand(*a.shape[:-1], count)), factors


@without_backward
def quantize(
    x: Tensor, *, scheme: str, scale: Tensor | None = None, leaves: int = 1, unit: int = MLP_UNIT
) -> tuple[Tensor, Tensor]:
    """Quantise x [..., K], and return its e4m3 values and their float32 scales.

    The scales are [..., ceil(K / 128)] for `fp8-block`, and otherwise [..., leaves], with the leaves of `linear`.
    `fp8-tensor` takes its static `scale`.
    """
    check_static_scale(x, scheme, scale)
    if not x.dim():
        raise InputError("x has no dimensions; give [..., width]")
    borders = list(leaf_borders(int(x.shape[-1]), leaves, scheme, unit))
    packed = ops.quantize(x, scheme=scheme, borders=borders, scale=scale)
    return packing.unpack(packed, x.shape[-1], fp8.scales_per_row(scheme, x.shape[-1], leaves))


@without_backward
def quantize_weight(weight: Tensor, *, scheme: str) -> tuple[Tensor, Tensor]:
    """Quantise a weight [N, K], and return its e4m3 values and their float32 scales.

    By the scheme, the scales are [1, 1], [N, 1] or [ceil(N / 128), ceil(K / 128)].
    """
    require_choice("scheme", scheme, fp8.SCHEMES)
    require_choice("dtype", dtype_name(weight.dtype), DTYPES)
    if weight.dim() != 2:
        raise InputError(f"the weight has shape {list(weight.shape)}; give [N, K]")
    return unchecked_quantize_weight(weight.detach(), scheme)


@without_backward
def scaled_matmul(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    *,
    scheme: str,
    dtype: torch.dtype = torch.bfloat16,
    bias: Tensor | None = None,
    leaves: int = 1,
    unit: int = MLP_UNIT,
) -> Tensor:
    """Multiply e4m3 `a` [..., K] by `b` [K, N], into [..., N] of `dtype`. The last three options are `linear`'s."""
    packed, factors = checked_operands(a, b, a_scale, b_scale, scheme, bias, leaves, dtype, unit)
    return ops.scaled_linear(packed, *factors)


@without_backward
def scaled_linear(
    x: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    *,
    scheme: str,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    leaves: int = 1,
    unit: int = MLP_UNIT,
) -> Tensor:
    """Quantise x, and multiply it by what `quantize_weight` gave. This is the form that the passes know."""
    check_static_scale(x, scheme, scale)
    factors = checked_factors(x, weight, weight_scales, scheme, bias, leaves, x.dtype, unit)
    return ops.scaled_linear(ops.quantize(x, scheme=scheme, borders=factors.borders, scale=scale), *factors)
