"""The last step of the gated delta layer: an RMSNorm of each head's result, times the SiLU of its gate."""

from torch import Tensor

from samesum.torch_backend.ops.delta.steps import silu
from samesum.torch_backend.ops.functions import inverse_rms
from samesum.torch_backend.ops.library import define, triton_form


def by_head(x: Tensor, size: int) -> Tensor:
    """Turn [T (H size)] into fp32 [T H size]."""
    return x.float().unflatten(1, (x.shape[1] // size, size))


def on_cpu(x: Tensor, projected: Tensor, gate_column: int, weight: Tensor, eps: float) -> Tensor:
    """Compute `gated_norm`."""
    wide = by_head(x, len(weight))
    gate = by_head(projected.narrow(1, gate_column, x.shape[1]), len(weight))
    return (wide * inverse_rms(wide, eps) * weight.float() * silu(gate)).flatten(1).to(x.dtype)


on_gpu = triton_form("delta.gated_norm", "gated_norm")

# Norms each head of x [T (H V)] with the weight [V], multiplies by the SiLU of the columns of `projected` from
# `gate_column` on, and rounds once.
gated_norm = define(
    "gated_norm(Tensor x, Tensor projected, int gate_column, Tensor weight, float eps) -> Tensor",
    cpu=on_cpu,
    cuda=on_gpu,
    fake=lambda x, *_: x.new_empty(x.shape),
)
