"""Projections, in the layout's dtype or in FP8."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samesum.core.errors import InputError, require_positive
from samesum.core.numerics.constants import MLP_UNIT
from samesum.core.numerics.formats import ceil_div
from samesum.core.numerics.fp8 import BLOCK, BLOCKWISE, TENSOR
from samesum.torch_backend import ops
from samesum.torch_backend.nn.layer import Layer
from samesum.torch_backend.nn.layout import Layout, as_layout
from samesum.torch_backend.nn.lora import Lora, forward_keywords
from samesum.torch_backend.ops.gradients import refuse_gradient

Weight = Tensor | list[Tensor]  # a list has a weight for each projection, as another library's model holds them


class ProjectionShard(NamedTuple):
    """Consecutive rows that a rank holds of one saved weight."""

    name: str | None  # of the module that it is saved as, beside this one. None is this one.
    outputs: int  # on all ranks
    rows: range
    copied_rows: int = 0  # how many of the first an earlier rank holds too, if the layer says so itself


class Linear(Layer):
    """This rank's rows of some projections, one below the other, which run as one matmul.

    Args:
        projections: The projections.
        inputs: The width of the whole weights.
        borders: The borders of this rank's chains, among the whole weights' columns.
        bias: Whether the projections have a bias. The rank with the first columns adds it.
        layout: The layout.
        takes_fp8: Whether the layout's quantisation applies.

    Attributes:
        columns: The columns of the whole weights that this rank holds, of which there are `width`.
        bias_scale: A factor that the bias gets as it is loaded.
        output_leaves: How the outputs are cut and summed for the input's gradient, as keywords of `ops.linear`.
        lora: The layer's adapters. Only a copy of the layer has any, as from `with_adapters`.
    """

    _holds_shards = True
    bias: Tensor | None
    scales: Tensor | None  # as `ops.scaled_linear` takes them
    input_scale: Tensor | None  # the static scale of fp8-tensor

    def __init__(
        self,
        projections: Sequence[ProjectionShard],
        inputs: int,
        borders: Sequence[int],
        *,
        bias: bool,
        layout: Layout | None,
        takes_fp8: bool = True,
    ) -> None:
        super().__init__(layout)
        layout = self.layout
        self.projections = tuple(projections)
        self.inputs = inputs
        self.columns = range(borders[0], borders[-1])
        self.width = len(self.columns)
        self.borders = [border - borders[0] for border in borders]
        self.output_leaves: dict[str, object] = {}
        self.scheme = layout.quantization if takes_fp8 else None
        self.lora: Lora | None = None
        self._projection_cuts = list(accumulate((len(projection.rows) for projection in projections), initial=0))
        self._input_group = ""  # names the ranks that hold the other columns

        rows = sum(len(projection.rows) for projection in projections)
        self.weight = layout.parameter(rows, self.width, dtype=torch.float8_e4m3fn if self.scheme else None)
        self.has_bias = bias  # on some rank
        self.bias_scale = 1.0
        self.register_parameter("bias", layout.parameter(rows) if bias and not self.columns.start else None)

        # With whole blocks, the kernel can take one scale for a tile.
        row_borders = [border for projection in projections for border in (projection.rows.start, projection.rows.stop)]
        self.has_whole_blocks = not any(border % BLOCK for border in row_borders)
        block_scales = (rows // BLOCK if self.has_whole_blocks else rows, ceil_div(self.width, BLOCK))
        scales_shape = block_scales if self.scheme == BLOCKWISE else (rows,)
        scales = layout.parameter(*scales_shape, dtype=torch.float32).data if self.scheme else None
        input_scale = layout.parameter(1, dtype=torch.float32).data if self.scheme == TENSOR else None
        self.rows_per_scale = BLOCK if self.scheme == BLOCKWISE and self.has_whole_blocks else 1
        self.register_buffer("scales", scales)
        self.register_buffer("input_scale", input_scale)
        self.in_library = False  # whether PyTorch's FP8 matmul runs, which depends on the scales that are loaded

    def _sum_input_gradient_in_leaves(self, cuts: list[int], leaves: int) -> None:
        """Make the input's gradient a sum over all ranks' leaves. The arguments are those of `input_gradient`."""
        self.output_leaves = {"output_cuts": cuts, "output_leaves": leaves, "output_group": self.layout.peers}

    def _lora_keywords(self, x: Tensor, adapter_slots: Tensor | None) -> dict[str, Any]:
        """Return the keywords that add the term of each row's adapter to the matmul. Without `lora` there are none."""
        if self.lora is None:
            return {}
        return self.lora.keywords(
            x, adapter_slots, borders=self.borders, cuts=self._projection_cuts, group=self._input_group
        )

    def _multiply_in_fp8(
        self, x: Tensor, weight: Any, scales: Tensor | None, bias: Tensor | None, lora: dict[str, Any]
    ) -> Tensor:
        """Run the FP8 matmul that has a backward pass. `weight` has e4m3 values, which a copy holds in fp32."""
        values = weight.detach().to(torch.float8_e4m3fn)
        return ops.fp8_linear(x, values, bias, self.borders, scales, weight=weight, **self.output_leaves, **lora)

    def _multiply(self, x: Tensor, weight: Weight, bias: Tensor | None, lora: dict[str, Any]) -> Tensor:
        """Run the matmul. The engine, the trainer and the patch all come here, except for routed experts.

        PyTorch's matmuls take no adapter, so with one ours run in `off` mode too.
        """
        if self.scheme and not takes_packed_rows(self, x):
            return self._multiply_in_fp8(x, weight, self.scales, bias, lora)
        if self.scheme:
            multiply = ops.library_scaled_linear if self.in_library and not lora else ops.scaled_linear
            packed = quantized(self, x)
            term = forward_keywords(lora)
            product = multiply(packed, weight, bias, self.borders, scales=self.scales, dtype=self.layout.dtype, **term)
            return refuse_gradient(product, [x], f"scaled_linear in {self.scheme}")
        if isinstance(weight, list):
            return ops.joined_linear(x, weight, bias, self.borders, **self.output_leaves, **lora)
        if self.layout.invariant or lora:
            return ops.linear(x, weight, bias, self.borders, **self.output_leaves, **lora)
        return ops.library_linear(x, weight, bias, **self.output_leaves)

    def partial(self, x: Tensor, adapter_slots: Tensor | None = None) -> Tensor:
        """Multiply [... width] by this rank's weight. The result is summed over this rank's columns only.

        `adapter_slots` is that of a `Batch`. Only the engine's layers have adapters to choose among.
        """
        self._require_rows(x, self.width)
        return self._multiply(x, self.weight, self.bias, self._lora_keywords(x, adapter_slots))

    def forward(self, x: Tensor, adapter_slots: Tensor | None = None) -> Tensor:
        """Return this rank's outputs."""
        return self.partial(x, adapter_slots)

    def extra_repr(self) -> str:
        outputs = " + ".join(str(projection.outputs) for projection in self.projections[:3])
        if len(self.projections) > 3:
            outputs += " + ..."
        return f"{self.inputs} -> {outputs}, held: {list(self.weight.shape)}"


def project(layer: Linear, x: Tensor, adapter_slots: Tensor | None) -> Tensor:
    """Call a linear layer. Without adapters it gets x alone, so a user's module can stand in its place."""
    return layer(x) if getattr(layer, "lora", None) is None else layer(x, adapter_slots)


def takes_packed_rows(layer: Linear, x: Tensor) -> bool:
    """Say whether x is quantised before the layer's matmul. One that has a backward pass in FP8 quantises x itself."""
    return bool(layer.scheme) and (layer.scheme == TENSOR or not layer._is_differentiated(x))


def quantized(layer: Linear, x: Tensor) -> Tensor:
    """Return x as the layer's matmul takes it: as packed FP8 rows, or as it is."""
    if not takes_packed_rows(layer, x):
        return x
    return ops.quantize(x, scheme=layer.scheme, borders=layer.borders, scale=layer.input_scale)


class ColumnParallelLinear(Linear):
    """A projection whose outputs are split over the ranks: [..., K] -> [..., N/r].

    This rank has the outputs `rows`, which a `RowParallelLinear` with the same `unit` reads. `joins` names several
    projections of `out_features` each, which then run as one matmul, side by side.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        bias: bool = False,
        unit: int = MLP_UNIT,
        joins: Sequence[str] = (),
        layout: Layout | None = None,
    ) -> None:
        inputs = require_positive("in_features", in_features)
        outputs = require_positive("out_features", out_features)
        if isinstance(joins, str):
            raise InputError(f"joins is {joins!r}; give a list of names")
        layout = as_layout(layout)
        self.rows = layout.shard.cuts(outputs, require_positive("unit", unit)).columns
        projections = [ProjectionShard(name, outputs, self.rows) for name in joins] or [
            ProjectionShard(None, outputs, self.rows)
        ]
        super().__init__(projections, inputs, (0, inputs), bias=bias, layout=layout)

        _, *leaf_stops = layout.shard.in_backward.cuts(outputs, unit).local
        cuts = [index * leaf_stops[-1] + stop for index in range(len(projections)) for stop in leaf_stops]
        self._sum_input_gradient_in_leaves([0, *cuts], leaves=len(leaf_stops))


class RowParallelLinear(Linear):
    """A projection whose inputs are split over the ranks: [..., K/r] -> [..., N], summed over the ranks.

    K is cut at multiples of `unit`, and this rank reads the inputs `columns`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        bias: bool = False,
        unit: int = MLP_UNIT,
        layout: Layout | None = None,
    ) -> None:
        inputs = require_positive("in_features", in_features)
        outputs = require_positive("out_features", out_features)
        layout = as_layout(layout)
        cuts = layout.shard.cuts(inputs, require_positive("unit", unit))
        super().__init__(
            [ProjectionShard(None, outputs, range(outputs))], inputs, cuts.borders, bias=bias, layout=layout
        )
        self._input_group = layout.peers

    def forward(self, x: Tensor, adapter_slots: Tensor | None = None) -> Tensor:
        """Return the whole product, on every rank."""
        return self.layout.all_reduce(self.partial(x, adapter_slots))
