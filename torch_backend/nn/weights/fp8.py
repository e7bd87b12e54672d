"""Loads the weights of FP8 layers. A rank's block gets the values and scales that it has in the quantised whole."""

from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from samesum.core.errors import InputError
from samesum.core.numerics.formats import ceil_div
from samesum.core.numerics.fp8 import BLOCK, BLOCKWISE, TENSOR, TOKEN
from samesum.torch_backend.arrays import to_torch
from samesum.torch_backend.nn.linear import Linear
from samesum.torch_backend.nn.weights.readers import Reader
from samesum.torch_backend.nn.weights.shards import ParameterShard, Span
from samesum.torch_backend.ops.matmuls import library_scaled_linear
from samesum.torch_backend.ops.matmuls.quantize import quantize_weight


class Format(NamedTuple):
    """How an FP8 layer holds the weights of one source. A first load sets it, and an update keeps it."""

    layer: Linear
    scheme: str | None  # None if an FP8 checkpoint has left this layer's projections unquantised
    has_row_scales: bool = False  # the checkpoint has scales for each row, so the rows of a block cannot share one
    input_scale: float | None = None  # the static one of `fp8-tensor`, if the source has it


def is_linear_weight(shard: ParameterShard) -> bool:
    """Say whether a shard is the weight of a linear layer, which is the only kind that may be in FP8."""
    return isinstance(shard.layer, Linear) and shard.parameter is shard.layer.weight


def _projection(span: Span) -> str:
    """Return the name of a weight's projection, by which a checkpoint knows its scales."""
    projection, _, _ = span.name.rpartition(".")
    return projection


def _stored_scales(reader: Reader, span: Span) -> np.ndarray | None:
    """Return the scales of a whole weight that the reader gives in FP8, and None for any other."""
    return reader.checkpoint.stored_scales(_projection(span)) if reader.checkpoint else None


def _static_input_scale(reader: Reader, projection: str) -> float | None:
    """Return the scale that `fp8-tensor` gives a projection's input, or None if the source has none."""
    checkpoint = reader.checkpoint
    if checkpoint is None:
        return None
    static = replace(checkpoint, spec=replace(checkpoint.spec, quantization=TENSOR))
    return None if static.needs_calibration else static.input_scale(projection)


def format_for(shard: ParameterShard, reader: Reader) -> Format:
    """Choose the format of a linear layer's weight, and change nothing. Raises `InputError` if none fits."""
    layer = cast(Linear, shard.layer)
    checkpoint = reader.checkpoint
    projection = _projection(shard.spans[0])
    scheme = layer.scheme
    has_row_scales = False
    if checkpoint and checkpoint.weight_scales:
        stored_scheme = checkpoint.spec.quantization
        if layer.layout.quantization != stored_scheme:
            raise InputError(
                f"{checkpoint.name} is stored in {stored_scheme}; use Layout(quantization={stored_scheme!r})"
            )
        if not checkpoint.scheme(projection):
            scheme = None
        in_fp8 = [span.name for span in shard.spans if _stored_scales(reader, span) is not None]
        if in_fp8 and not scheme:
            raise InputError(f"tensor {in_fp8[0]} is in FP8, but was not in the last checkpoint; make a new module")
        has_row_scales = any(
            len(checkpoint.weight_scales.get(_projection(span), ())) == span.whole_shape[0] for span in shard.spans
        )
    if scheme != TENSOR or layer.input_scale is None:
        return Format(layer, scheme, has_row_scales)

    input_scale = _static_input_scale(reader, projection)
    if input_scale is None and layer.input_scale.isnan().any():
        raise InputError(
            f"{TENSOR} needs static scales, and {projection} has none; load a checkpoint that is stored in it"
        )
    return Format(layer, scheme, has_row_scales, input_scale)


def set_format(weight_format: Format) -> None:
    """Give a layer's weight and scales the dtype and shapes of a format. A tensor moves only if those change."""
    layer = weight_format.layer
    if layer.scales is None:
        return
    if not weight_format.scheme:
        layer.weight.data = layer.weight.new_empty(layer.weight.shape, dtype=layer.layout.dtype)
        layer.scheme = layer.scales = layer.input_scale = None
        return
    by_block = layer.scheme == BLOCKWISE and layer.has_whole_blocks and not weight_format.has_row_scales
    layer.rows_per_scale = BLOCK if by_block else 1
    scale_rows = len(layer.weight) // layer.rows_per_scale
    if len(layer.scales) != scale_rows:
        layer.scales.data = layer.scales.new_empty((scale_rows, *layer.scales.shape[1:]))
    layer.in_library = not layer.layout.invariant and library_scaled_linear.takes(layer.weight, layer.scales)
    if layer.input_scale is not None and weight_format.input_scale is not None:
        layer.input_scale.fill_(weight_format.input_scale)


def _whole_blocks(side: slice) -> slice:
    """Widen a slice to the borders of the scales' blocks."""
    return slice(side.start // BLOCK * BLOCK, ceil_div(side.stop, BLOCK) * BLOCK)


def _read(reader: Reader, shard: ParameterShard, span: Span, scheme: str) -> tuple[Tensor, Tensor]:
    """Return a span's values in FP8, and scales for each of its rows."""
    device = shard.parameter.device
    outputs, inputs = span.whole_shape
    rows, columns = span.slices
    stored_scales = _stored_scales(reader, span)
    if stored_scales is not None:
        values = reader.read(span.name, span.slices, shard.dtype, device)
        scales = to_torch(stored_scales, device)
        rows_per_scale = 1 if len(scales) == outputs else BLOCK if scheme == BLOCKWISE else outputs
    else:
        # A scale depends on all values that share it, so those are read too. From here on, `rows` and `columns` count
        # from the corner of what was read.
        read_rows = slice(0, outputs) if scheme == TENSOR else _whole_blocks(rows)
        read_columns = _whole_blocks(columns) if scheme == BLOCKWISE else slice(0, inputs)
        values, scales = quantize_weight(reader.read(span.name, (read_rows, read_columns), shard.dtype, device), scheme)
        rows = slice(rows.start - read_rows.start, rows.stop - read_rows.start)
        columns = slice(columns.start - read_columns.start, columns.stop - read_columns.start)
        values = values[rows, columns]
        rows_per_scale = {TENSOR: outputs, TOKEN: 1, BLOCKWISE: BLOCK}[scheme]

    row_scales = scales[torch.arange(rows.start, rows.stop, device=device) // rows_per_scale]
    if scheme == BLOCKWISE:
        return values, row_scales[:, ceil_div(columns.start, BLOCK) : ceil_div(columns.stop, BLOCK)]
    return values, row_scales[:, 0]


def is_quantized(shard: ParameterShard) -> bool:
    """Say whether a shard is a weight that its layer holds in FP8."""
    return is_linear_weight(shard) and bool(shard.layer.scheme)


def copy_quantized(reader: Reader, shard: ParameterShard, span: Span) -> None:
    """Copy one span of an FP8 weight into its layer, with its scales."""
    layer = cast(Linear, shard.layer)
    assert layer.scheme and layer.scales is not None
    values, row_scales = _read(reader, shard, span, layer.scheme)
    shard.view(span).copy_(values)
    scales = row_scales[:: layer.rows_per_scale]
    layer.scales.narrow(0, span.first_row // layer.rows_per_scale, len(scales)).copy_(scales)
