"""RMSNorm, alone or after the residual's add."""

from torch import Tensor

from samesum.torch_backend.ops.functions import inverse_rms
from samesum.torch_backend.ops.library import define, triton_form


def norm_on_cpu(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float().contiguous()
    return (wide * inverse_rms(wide, eps) * weight.float()).to(x.dtype)


def _add_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    residual = (x.float() + residual.float()).to(x.dtype).contiguous()
    return norm_on_cpu(residual, weight, eps), residual


norm = define(
    "norm(Tensor x, Tensor weight, float eps) -> Tensor",
    cpu=norm_on_cpu,
    cuda=triton_form("norm", "norm"),
    fake=lambda x, *_: x.new_empty(x.shape),
)
# -> the norm of x + residual, and that sum
add_norm = define(
    "add_norm(Tensor x, Tensor residual, Tensor weight, float eps) -> (Tensor, Tensor)",
    cpu=_add_norm,
    cuda=triton_form("norm", "add_norm"),
    fake=lambda x, *_: (x.new_empty(x.shape), x.new_empty(x.shape)),
)
