"""The MLP's other activations, as `ActivationSpec` describes them."""

from torch import Tensor

from samesum.core.model.spec import CLAMPED
from samesum.core.numerics.constants import GELU, to_exponent
from samesum.torch_backend.ops.functions import exp2
from samesum.torch_backend.ops.library import define, triton_form


def on_cpu(x: Tensor, kind: str, alpha: float, limit: float) -> Tensor:
    gate, up = x.float().contiguous().tensor_split(2, dim=-1)
    if kind == CLAMPED:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit) + 1
    exponent = gate * (to_exponent(alpha) if kind == CLAMPED else gate * gate * GELU[0] + GELU[1])
    return (gate / (1 + exp2(exponent)) * up).to(x.dtype)


# [... 2F], the gate first -> [... F]
glu = define(
    "glu(Tensor x, str kind, float alpha, float limit) -> Tensor",
    cpu=on_cpu,
    cuda=triton_form("activation", "glu"),
    fake=lambda x, *_: x.new_empty((*x.shape[:-1], x.shape[-1] // 2)),
)
