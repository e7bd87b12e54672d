"""The dense mixer."""

from torch import Tensor

from samesum.core.errors import require_positive_number
from samesum.core.model.spec import ActivationSpec, MlpSpec, require_part
from samesum.core.numerics.constants import fp32
from samesum.torch_backend.nn.layout import Layer, Layout, times
from samesum.torch_backend.nn.linear import ColumnParallelLinear, RowParallelLinear
from samesum.torch_backend.ops.rows import swiglu


def activated(x: Tensor, spec: ActivationSpec) -> Tensor:
    return swiglu.activated(x, spec.kind, spec.alpha, spec.limit)


class Mlp(Layer):
    """A gated MLP. `output_scale` multiplies what the last projection reads, and its bias."""

    def __init__(self, width: int, spec: MlpSpec, *, output_scale: float = 1.0, layout: Layout | None = None) -> None:
        super().__init__(layout)
        self.spec, layout = require_part("the spec", spec, MlpSpec), self.layout
        joins = ("gate_proj", "up_proj")
        self.gate_up_proj = ColumnParallelLinear(width, spec.width, bias=spec.bias, joins=joins, layout=layout)
        self.down_proj = RowParallelLinear(spec.width, width, bias=spec.bias, layout=layout)
        self.output_scale = self.down_proj.bias_scale = fp32(require_positive_number("output_scale", output_scale))

    def forward(self, x: Tensor) -> Tensor:
        """[..., D] -> [..., D], on every rank"""
        return self.down_proj(times(activated(self.gate_up_proj(x), self.spec.activation), self.output_scale))
