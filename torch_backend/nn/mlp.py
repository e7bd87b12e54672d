"""The dense feed-forward part of a block."""

from torch import Tensor

from samesum.core.errors import require_positive_number
from samesum.core.model.spec import ActivationSpec, MlpSpec, require_part
from samesum.core.numerics.constants import fp32
from samesum.torch_backend.nn.layer import Layer
from samesum.torch_backend.nn.layout import Layout
from samesum.torch_backend.nn.linear import ColumnParallelLinear, RowParallelLinear, project
from samesum.torch_backend.ops.rows.glu import activate
from samesum.torch_backend.ops.rows.times import scaled

GATE_AND_UP = ("gate_proj", "up_proj")


def activated(gate_up: Tensor, spec: ActivationSpec) -> Tensor:
    """Apply a gated activation to [... 2F], which has the gate first."""
    return activate(gate_up, kind=spec.kind, alpha=spec.alpha, limit=spec.limit)


class Mlp(Layer):
    """A gated MLP. `output_scale` multiplies what the last projection reads, and its bias."""

    def __init__(self, width: int, spec: MlpSpec, *, output_scale: float = 1.0, layout: Layout | None = None) -> None:
        super().__init__(layout)
        self.spec = require_part("the spec", spec, MlpSpec)
        self.output_scale = fp32(require_positive_number("output_scale", output_scale))
        layout = self.layout
        self.gate_up_proj = ColumnParallelLinear(width, spec.width, bias=spec.bias, joins=GATE_AND_UP, layout=layout)
        self.down_proj = RowParallelLinear(spec.width, width, bias=spec.bias, layout=layout)
        self.down_proj.bias_scale = self.output_scale

    def forward(self, x: Tensor, adapter_slots: Tensor | None = None) -> Tensor:
        """Transform each row of [..., D], into [..., D] on every rank. `adapter_slots` is that of a `Batch`."""
        hidden = activated(project(self.gate_up_proj, x, adapter_slots), self.spec.activation)
        return project(self.down_proj, scaled(hidden, self.output_scale), adapter_slots)
