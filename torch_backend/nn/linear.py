"""Projections, in the layout's dtype or in FP8."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from samesum.core.errors import InputError, require_positive
from samesum.core.numerics.constants import MLP_UNIT
from samesum.core.numerics.formats import ceil_div
from samesum.core.numerics.fp8 import BLOCK, BLOCKWISE, TENSOR
from samesum.torch_backend import ops
from samesum.torch_backend.nn.differentiable import side_by_side
from samesum.torch_backend.nn.layout import Layer, Layout, as_layout, require_rows
from samesum.torch_backend.ops.gradients import tie


class Part(NamedTuple):
    """The rows that a rank holds of one saved weight."""

    name: str | None  # of the module that it is saved as, beside this one. None is this one.
    outputs: int
    rows: range


class Linear(Layer):
    """This rank's parts, one below the other. `borders` cut its `columns` of the whole weights into chains."""

    _is_split = True
    bias: Tensor | None
    scales: Tensor | None  # as `ops.scaled_linear` takes them
    input_scale: Tensor | None

    def __init__(
        self,
        parts: Sequence[Part],
        inputs: int,
        borders: Sequence[int],
        *,
        bias: bool,
        layout: Layout | None,
        takes_fp8: bool = True,
    ) -> None:
        super().__init__(layout)
        layout, self.parts, self.inputs = self.layout, tuple(parts), inputs
        self.columns, self.borders = range(borders[0], borders[-1]), [border - borders[0] for border in borders]
        self.scheme, self.bias_scale = layout.quantization if takes_fp8 else None, 1.0
        rows, self.width = sum(len(part.rows) for part in parts), len(self.columns)
        self.weight = layout.parameter(rows, self.width, dtype=torch.float8_e4m3fn if self.scheme else None)
        self.has_bias = bias  # on some rank
        # The rank with the first columns adds it.
        self.register_parameter("bias", layout.parameter(rows) if bias and not self.columns.start else None)
        # With whole blocks, the kernel can take one scale a tile.
        self.has_whole_blocks = not any(part.rows.start % BLOCK or part.rows.stop % BLOCK for part in parts)
        blocks = (rows // BLOCK if self.has_whole_blocks else rows, ceil_div(self.width, BLOCK))
        shape = blocks if self.scheme == BLOCKWISE else (rows,)
        for name, size, held in (("scales", shape, self.scheme), ("input_scale", (1,), self.scheme == TENSOR)):
            self.register_buffer(name, layout.parameter(*size, dtype=torch.float32).data if held else None)
        self.in_library = False  # known once the scales are loaded: their shape follows the checkpoint's
        self.form = "linear" if layout.invariant else "library_linear"
        self.cuts, self.leaves, self._peers = [0, rows], 1, ""  # the last arguments of `ops.projection`

    def partial(self, x: Tensor) -> Tensor:
        """Summed over this rank's columns only."""
        require_rows(self, x, self.width)
        if self.scheme:
            multiply = ops.library_scaled_linear if self.in_library else ops.scaled_linear
            product = multiply(quantized(self, x), self.weight, self.bias, self.borders, self.scales, self.layout.dtype)
            return tie(product, [x], "scaled_linear")
        if self._is_differentiated(x):
            return ops.projection(
                x, [self.weight], self.bias, self.borders, self.form, self.cuts, self.leaves, self._peers
            )
        if self.layout.invariant:
            return ops.linear(x, self.weight, self.bias, self.borders)
        return ops.library_linear(x, self.weight, self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.partial(x)

    def extra_repr(self) -> str:
        outputs = " + ".join(str(part.outputs) for part in self.parts[:3]) + " + ..." * (len(self.parts) > 3)
        return f"{self.inputs} -> {outputs}, held: {list(self.weight.shape)}"


def quantized(layer: Linear, x: Tensor) -> Tensor:
    """As the layer's matmul takes it."""
    return ops.quantize(x, layer.scheme, layer.borders, layer.input_scale) if layer.scheme else x


class ColumnParallelLinear(Linear):
    """[..., K] -> [..., N/r]: the outputs `rows`, which a `RowParallelLinear` with the same `unit` reads.

    `joins` names several projections of `out_features` each, which then run as one matmul, side by side.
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
        inputs, outputs = require_positive("in_features", in_features), require_positive("out_features", out_features)
        if isinstance(joins, str):
            raise InputError(f"joins is {joins!r}; give a list of names")
        self.rows = (layout := as_layout(layout)).shard.cuts(outputs, require_positive("unit", unit)).columns
        parts = [Part(name, outputs, self.rows) for name in joins] or [Part(None, outputs, self.rows)]
        super().__init__(parts, inputs, (0, inputs), bias=bias, layout=layout)
        borders = layout.shard.in_backward.cuts(outputs, unit).local
        self.cuts, self.leaves, self._peers = side_by_side(borders, len(parts)), len(borders) - 1, layout.peers


class RowParallelLinear(Linear):
    """[..., K/r] -> [..., N], summed over the ranks. K is cut at multiples of `unit`, and this rank reads `columns`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        bias: bool = False,
        unit: int = MLP_UNIT,
        layout: Layout | None = None,
    ) -> None:
        inputs, outputs = require_positive("in_features", in_features), require_positive("out_features", out_features)
        cuts = (layout := as_layout(layout)).shard.cuts(inputs, require_positive("unit", unit))
        super().__init__([Part(None, outputs, range(outputs))], inputs, cuts.borders, bias=bias, layout=layout)

    def forward(self, x: Tensor) -> Tensor:
        return self.layout.all_reduce(self.partial(x))
