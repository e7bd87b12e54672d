"""RMSNorm, alone or after the residual's add."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samesum.core.numerics.constants import GRADIENT_ROWS
from samesum.torch_backend.ops.functions import inverse_rms, pairwise_sum
from samesum.torch_backend.ops.gradients import Rule
from samesum.torch_backend.ops.library import define, triton_form
from samesum.torch_backend.ops.rows import sum_rows


def norm_on_cpu(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float().contiguous()
    return (wide * inverse_rms(wide, eps) * weight.float()).to(x.dtype)


def _add_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    residual = (x.float() + residual.float()).to(x.dtype).contiguous()
    return norm_on_cpu(residual, weight, eps), residual


def backward_on_cpu(grad: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The gradient of x, and each element's fp32 term of the weight's."""
    wide, weighted = x.float().contiguous(), grad.float() * weight.float()
    along = pairwise_sum(weighted * (normed := wide * (scale := inverse_rms(wide, eps))))
    along /= torch.full_like(along, x.shape[-1])
    return ((weighted - normed * along) * scale).to(x.dtype).contiguous(), grad.float() * normed


def _backward(
    grad: Tensor, x: Tensor, weight: Tensor, eps: float, passed: Tensor | None, bounds: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    own, terms = backward_on_cpu(grad, x, weight, eps)
    blocks = None if bounds is None else bounds * GRADIENT_ROWS
    of_weight = sum_rows.on_cpu(terms.reshape(-1, len(weight)), blocks, GRADIENT_ROWS, weight.dtype)
    return own if passed is None else own + passed, of_weight.flatten()


def _gradients_like(_: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    groups = 1 if len(rest) < 3 or rest[2] is None else len(rest[2]) - 1
    return x.new_empty(x.shape), weight.new_empty(groups * len(weight))


# -> the gradients of x and the weight. The first is rounded before a gradient that `passed` the norm by is added.
# `bounds` count whole blocks of rows, and the weight then has a gradient for the rows between each two.
norm_backward = define(
    "norm_backward(Tensor grad, Tensor x, Tensor weight, float eps, Tensor? passed, Tensor? bounds=None) "
    "-> (Tensor, Tensor)",
    cpu=_backward,
    cuda=triton_form("backward.norm", "norm_backward"),
    fake=_gradients_like,
)


def add_norm_backward(
    _: object, grads: Sequence[Tensor | None], sums: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    grad, passed = (torch.zeros_like(sums) if x is None else x for x in grads)
    both, of_weight = norm_backward(grad, sums, weight, eps, passed)
    return both, both, of_weight


norm = define(
    "norm(Tensor x, Tensor weight, float eps) -> Tensor",
    cpu=norm_on_cpu,
    cuda=triton_form("norm", "norm"),
    fake=lambda x, *_: x.new_empty(x.shape),
    backward=Rule(lambda _, *given: given, lambda _, *given: norm_backward(*given, None)),
)
# -> the norm of x + residual, and that sum
add_norm = define(
    "add_norm(Tensor x, Tensor residual, Tensor weight, float eps) -> (Tensor, Tensor)",
    cpu=_add_norm,
    cuda=triton_form("norm", "add_norm"),
    fake=lambda x, *_: (x.new_empty(x.shape), x.new_empty(x.shape)),
    backward=Rule(lambda results, _, __, *given: (results[1], *given), add_norm_backward),
)
