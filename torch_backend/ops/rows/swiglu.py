"""The MLP's activation."""

from torch import Tensor

from samesum.core.numerics.constants import LOG2_E
from samesum.torch_backend.ops.functions import exp2
from samesum.torch_backend.ops.library import define, triton_form


def on_cpu(x: Tensor) -> Tensor:
    gate, up = x.float().contiguous().tensor_split(2, dim=-1)
    return (gate / (1 + exp2(gate * -LOG2_E)) * up).to(x.dtype)


# [... 2F], the gate first -> [... F]
swiglu = define(
    "swiglu(Tensor x) -> Tensor",
    cpu=on_cpu,
    cuda=triton_form("activation", "swiglu"),
    fake=lambda x: x.new_empty((*x.shape[:-1], x.shape[-1] // 2)),
)
