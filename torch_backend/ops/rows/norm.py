"""RMSNorm, alone or after the residual's add."""

import torch
from torch import Tensor

from samesum.core.numerics.constants import GRADIENT_ROWS
from samesum.torch_backend.ops.collectives.all_gather import all_gather
from samesum.torch_backend.ops.functions import inverse_rms, pairwise_sum
from samesum.torch_backend.ops.gradients import Backward, Gradients, Wanted, refusal
from samesum.torch_backend.ops.library import define, triton_form
from samesum.torch_backend.ops.rows import sum_rows


def norm_on_cpu(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Norm the last dimension in fp32, and round once."""
    wide = x.float().contiguous()
    return (wide * inverse_rms(wide, eps) * weight.float()).to(x.dtype)


def _add_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = (x.float() + residual.float()).to(x.dtype).contiguous()
    return norm_on_cpu(total, weight, eps), total


def backward_on_cpu(grad: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Return the gradient of x, and for each element of x its fp32 term of the weight's gradient."""
    wide = x.float().contiguous()
    scale = inverse_rms(wide, eps)
    normed = wide * scale
    grad_normed = grad.float() * weight.float()
    along_normed = pairwise_sum(grad_normed * normed)
    along_normed /= torch.full_like(along_normed, x.shape[-1])
    grad_x = ((grad_normed - normed * along_normed) * scale).to(x.dtype).contiguous()
    return grad_x, grad.float() * normed


def _norm_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    eps: float,
    grad_residual: Tensor | None,
    bounds: Tensor | None = None,
    is_frozen: bool = False,
) -> tuple[Tensor, Tensor]:
    grad_x, terms = backward_on_cpu(grad, x, weight, eps)
    if grad_residual is not None:
        grad_x = grad_x + grad_residual
    if is_frozen:
        return grad_x, weight.new_empty(0)
    row_bounds = None if bounds is None else bounds * GRADIENT_ROWS
    grad_weight = sum_rows.on_cpu(terms.reshape(-1, len(weight)), row_bounds, GRADIENT_ROWS, weight.dtype)
    return grad_x, grad_weight.flatten()


def _gradients_like(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    eps: float,
    grad_residual: Tensor | None,
    bounds: Tensor | None = None,
    is_frozen: bool = False,
) -> tuple[Tensor, Tensor]:
    groups = 1 if bounds is None else len(bounds) - 1
    return x.new_empty(x.shape), weight.new_empty(0 if is_frozen else groups * len(weight))


# Gives the gradients of a norm's input and weight. The first is rounded before `grad_residual` is added to it, and the
# second has the weight's dtype. `bounds` count blocks of `GRADIENT_ROWS` rows: with them, the weight has a gradient
# for the rows between each two. With `is_frozen` its gradient is empty.
norm_backward = define(
    "norm_backward(Tensor grad, Tensor x, Tensor weight, float eps, Tensor? grad_residual, Tensor? bounds=None, "
    "bool is_frozen=False) -> (Tensor grad_x, Tensor grad_weight)",
    cpu=_norm_backward,
    cuda=triton_form("backward.norm", "norm_backward"),
    fake=_gradients_like,
)


def _backward(
    grad: Tensor,
    wanted: Wanted,
    x: Tensor,
    weight: Tensor,
    eps: float,
    row_group: str,
    grad_residual: Tensor | None = None,
) -> Gradients:
    """Return the gradients of x and the weight.

    If the rows are split over `row_group`, the ranks exchange their blocks' sums, and each adds them all from left to
    right. That is the order that one rank has. A frozen weight needs no exchange.
    """
    grad_dtype = wanted.get("weight", weight.dtype)
    if not row_group or "weight" not in wanted:
        weight = weight.to(torch.promote_types(weight.dtype, grad_dtype))
        is_frozen = "weight" not in wanted
        grad_x, grad_weight = norm_backward(grad, x, weight, eps=eps, grad_residual=grad_residual, is_frozen=is_frozen)
        return {"x": grad_x, "weight": grad_weight}

    if x.dim() != 2 or len(x) % GRADIENT_ROWS:
        raise refusal(f"norm of a rank's rows, unless they are whole blocks of {GRADIENT_ROWS},")
    blocks = len(x) // GRADIENT_ROWS
    bounds = torch.arange(blocks + 1, dtype=torch.int32, device=x.device)
    grad_x, by_block = norm_backward(grad, x, weight.float(), eps=eps, grad_residual=grad_residual, bounds=bounds)
    by_block = all_gather(by_block.view(blocks, -1), rows=None, group=row_group, dim=0)
    return {"x": grad_x, "weight": sum_rows.sum_rows(by_block, bounds=None, block=1, dtype=grad_dtype).flatten()}


def add_norm_backward(
    grad_normed: Tensor | None,
    grad_total: Tensor | None,
    wanted: Wanted,
    total: Tensor,
    weight: Tensor,
    eps: float,
    row_group: str = "",
) -> Gradients:
    """Return the gradients of `add_norm`. x and the residual were added, so they have the same one."""
    grad_normed = torch.zeros_like(total) if grad_normed is None else grad_normed
    grad_total = torch.zeros_like(total) if grad_total is None else grad_total
    gradients = _backward(grad_normed, wanted, total, weight, eps, row_group, grad_residual=grad_total)
    return gradients | {"residual": gradients["x"]}


# Under sequence parallelism, this names the group whose ranks have the other rows.
_ROW_GROUP = 'str row_group=""'

# Norms each row of [... D].
norm = define(
    "norm(Tensor x, Tensor weight, float eps) -> Tensor",
    cpu=norm_on_cpu,
    cuda=triton_form("norm", "norm"),
    fake=lambda x, weight, eps: x.new_empty(x.shape),
    backward=Backward(_backward, _ROW_GROUP),
)
# Rounds x + residual, and gives the norm of that total, and the total.
add_norm = define(
    "add_norm(Tensor x, Tensor residual, Tensor weight, float eps) -> (Tensor normed, Tensor total)",
    cpu=_add_norm,
    cuda=triton_form("norm", "add_norm"),
    fake=lambda x, *_: (x.new_empty(x.shape), x.new_empty(x.shape)),
    backward=Backward(add_norm_backward, _ROW_GROUP),
)
