"""The matmul, the norms and the activation."""

from torch import Tensor

from samesum.core.errors import InputError, require_choice
from samesum.core.model.shards import equal_borders, leaf_borders
from samesum.core.numerics.constants import MLP_UNIT
from samesum.core.numerics.formats import DTYPES, dtype_name
from samesum.torch_backend import ops
from samesum.torch_backend.arrays import describe
from samesum.torch_backend.ops.gradients import wants_gradient


def require_shape(name: str, tensor: Tensor | None, shape: tuple[int, ...], like: Tensor) -> None:
    """A kernel would read past the end of a tensor of another shape."""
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
    if weight.dim() != 2 or weight.shape[1] != _width(x):
        raise InputError(f"cannot multiply {list(x.shape)} by a weight with (N, K) = {tuple(weight.shape)}")
    require_shape("the weight", weight, tuple(weight.shape), x)
    require_shape("the bias", bias, (weight.shape[0],), x)
    return list(leaf_borders(int(weight.shape[1]), leaves, None, unit))


def check_norm(x: Tensor, residual: Tensor | None, weight: Tensor, residual_shape: tuple[int, ...]) -> None:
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
    """[..., K] and a weight [N, K] -> [..., N]. K is cut into 1, 2, 4 or 8 `leaves`, which meet pairwise.

    The cuts fall on multiples of `unit`. The model's `o_proj` has its head size there. For the gradient of x, N is cut
    into `output_leaves` equal ones.
    """
    borders = checked_borders(x, weight, bias, leaves, unit)
    cuts = list(equal_borders(int(weight.shape[0]), output_leaves))
    if wants_gradient(x, weight, bias):
        return ops.projection(x, [weight], bias, borders, "linear", cuts, output_leaves, "")
    return ops.linear(x, weight, bias, borders)


def norm(x: Tensor, weight: Tensor, *, eps: float = 1e-5) -> Tensor:
    """RMSNorm over the last dimension."""
    check_norm(x, None, weight, ())
    return ops.norm(x, weight, eps)


def add_norm(x: Tensor, residual: Tensor, weight: Tensor, *, eps: float = 1e-5) -> tuple[Tensor, Tensor]:
    """The RMSNorm of x + residual, and that sum."""
    check_norm(x, residual, weight, tuple(x.shape))
    return ops.add_norm(x, residual, weight, eps)


def swiglu(x: Tensor) -> Tensor:
    """[..., 2F], the gate first -> silu(gate) * up, [..., F]."""
    require_choice("dtype", dtype_name(x.dtype), DTYPES)
    if _width(x) % 2:
        raise InputError(f"the width is {x.shape[-1]}; give the gate and the up projection side by side")
    return ops.swiglu(x)
