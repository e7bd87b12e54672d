"""The matmul, the norms and the activation."""

from torch import Tensor

from samesum.core.errors import InputError, require_choice
from samesum.core.model.shards import equal_borders, leaf_borders
from samesum.core.numerics.constants import MLP_UNIT
from samesum.core.numerics.formats import DTYPES, dtype_name
from samesum.torch_backend import ops
from samesum.torch_backend.arrays import describe


def require_shape(name: str, tensor: Tensor | None, shape: tuple[int, ...], like: Tensor) -> None:
    """Raise `InputError` unless a tensor has this shape, and the dtype and device of `like`. None passes.

    A kernel would read past the end of a smaller one.
    """
    require_choice("dtype", dtype_name(like.dtype), DTYPES)
    if tensor is not None and (tuple(tensor.shape), tensor.dtype, tensor.device) != (shape, like.dtype, like.device):
        raise InputError(
            f"{name} is {describe(tensor)} on {tensor.device}; "
            f"give {dtype_name(like.dtype)}{list(shape)} on {like.device}"
        )


def _width(x: Tensor) -> int:
    if not x.dim():
        raise InputError("x has no dimensions; give [..., width]")
    return x.shape[-1]


def checked_borders(x: Tensor, weight: Tensor, bias: Tensor | None, leaves: int, unit: int = MLP_UNIT) -> list[int]:
    """Check a matmul's operands, and return the borders of its chains."""
    if weight.dim() != 2 or weight.shape[1] != _width(x):
        raise InputError(f"cannot multiply {list(x.shape)} by a weight with (N, K) = {tuple(weight.shape)}")
    require_shape("the weight", weight, tuple(weight.shape), x)
    require_shape("the bias", bias, (weight.shape[0],), x)
    return list(leaf_borders(int(weight.shape[1]), leaves, None, unit))


def check_norm(x: Tensor, residual: Tensor | None, weight: Tensor, residual_shape: tuple[int, ...]) -> None:
    """Raise `InputError` unless a norm's operands fit each other."""
    if not _width(x):
        raise InputError("cannot norm rows of width 0")
    require_shape("the weight", weight, (x.shape[-1],), x)
    require_shape("the residual", residual, residual_shape, x)


def linear(
    x: Tensor,
    weight: Tensor,
    *,
    bias: Tensor | None = None,
    leaves: int = 1,
    unit: int = MLP_UNIT,
    output_leaves: int = 1,
) -> Tensor:
    """Multiply x [..., K] by a weight [N, K], into [..., N].

    Args:
        x: The input.
        weight: The weight, with the dtype of x.
        bias: A bias [N], which is added before the result is rounded.
        leaves: K is cut into 1, 2, 4 or 8 leaves, which meet pairwise.
        unit: The cuts fall on multiples of this. The model's `o_proj` has its head size here.
        output_leaves: For the gradient of x, N is cut into so many equal leaves.

    Raises:
        InputError: If the shapes, dtypes or leaves do not fit.
    """
    borders = checked_borders(x, weight, bias, leaves, unit)
    cuts = list(equal_borders(int(weight.shape[0]), output_leaves))
    return ops.linear(x, weight, bias, borders, output_cuts=cuts, output_leaves=output_leaves)


def norm(x: Tensor, weight: Tensor, *, eps: float = 1e-5) -> Tensor:
    """Return the RMSNorm of x [..., D] over its last dimension, times `weight` [D]."""
    check_norm(x, None, weight, ())
    return ops.norm(x, weight, eps)


def add_norm(x: Tensor, residual: Tensor, weight: Tensor, *, eps: float = 1e-5) -> tuple[Tensor, Tensor]:
    """Return the RMSNorm of x + residual, and that sum. Both are [..., D], and `weight` is [D]."""
    check_norm(x, residual, weight, tuple(x.shape))
    return ops.add_norm(x, residual, weight, eps)


def swiglu(x: Tensor) -> Tensor:
    """Return silu(gate) * up, [..., F], for x [..., 2F] with the gate first."""
    require_choice("dtype", dtype_name(x.dtype), DTYPES)
    if _width(x) % 2:
        raise InputError(f"the width is {x.shape[-1]}; give the gate and the up projection side by side")
    return ops.swiglu(x)
