"""Describes what each parameter of a rank holds of the whole tensors, which a module's path names.

A first load, an update and the optimiser's slots all work from this description.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from samesum.core.model.spec.token_mixers.latent import LATENT
from samesum.core.model.tensors import Shape
from samesum.torch_backend.nn.attention import Attention
from samesum.torch_backend.nn.experts import Experts
from samesum.torch_backend.nn.gated_delta import GatedDelta, Taps
from samesum.torch_backend.nn.latent_attention import LatentAttention
from samesum.torch_backend.nn.layer import Layer
from samesum.torch_backend.nn.linear import Linear, ProjectionShard
from samesum.torch_backend.nn.norm import RMSNorm
from samesum.torch_backend.nn.vocabulary import Table


class Span(NamedTuple):
    """A block of one whole tensor, and its place in the parameter that holds it."""

    name: str  # of the whole tensor
    whole_shape: Shape
    ranges: tuple[range, ...]  # of the block in the whole tensor, one for each dimension
    first_row: int = 0  # of the block in the parameter
    copied_rows: int = 0  # how many of the block's first rows an earlier TP rank holds too

    @property
    def size(self) -> int:
        """The number of elements in the block."""
        return math.prod(map(len, self.ranges))

    @property
    def slices(self) -> tuple[slice, ...]:
        """The slices that cut the block out of the whole tensor."""
        return tuple(slice(side.start, side.stop) for side in self.ranges)

    def without_copies(self) -> "Span":
        """Return the part of the block that no earlier TP rank holds, which may be empty."""
        if not self.copied_rows:
            return self
        rows, *other_ranges = self.ranges
        ranges = (rows[self.copied_rows :], *other_ranges)
        return Span(self.name, self.whole_shape, ranges, first_row=self.first_row + self.copied_rows)


class ParameterShard(NamedTuple):
    """A parameter of this rank, and the blocks of whole tensors that it holds, one below the other.

    A whole tensor's values are multiplied by `scale` in fp32 and rounded to `dtype`, and then get `offset` added in
    fp32. The weight of an FP8 layer is quantised after the rounding.
    """

    layer: nn.Module
    parameter: Tensor
    spans: list[Span]
    dtype: torch.dtype
    scale: float = 1.0
    offset: float = 0.0
    is_placeholder: bool = False  # a rank with no expert holds the first one, for its shapes, and never runs it

    def view(self, span: Span) -> Tensor:
        """Return the rows of the parameter that hold one of its spans."""
        if not span.ranges:
            return self.parameter
        return self.parameter.narrow(0, span.first_row, len(span.ranges[0]))


def tensor_name(*path: str) -> str:
    """Join the parts of a path with dots, leaving out empty ones such as the root module's."""
    return ".".join(filter(None, path))


def projection_names(layer: Linear, path: str) -> list[str]:
    """Return the name of each projection that the layer at `path` holds, without ".weight"."""
    parent_path, _, _ = path.rpartition(".")
    return [tensor_name(parent_path, part.name) if part.name else path for part in layer.projections]


def _copied_rows(part: ProjectionShard, parent: nn.Module | None) -> int:
    """Count the first rows of a projection's part that an earlier TP rank holds too."""
    if isinstance(parent, Attention) and part.name in ("k_proj", "v_proj") and part.rows:
        # If this rank's query heads start inside a group, an earlier rank holds that group's KV head too.
        return parent.spec.head_size if parent.heads.start % parent.spec.heads_per_kv else 0
    if isinstance(parent, LatentAttention) and part.name in ("q_a_proj", LATENT):
        return len(part.rows) if parent.layout.rank else 0
    return part.copied_rows


def _linear_shards(layer: Linear, path: str, parent: nn.Module | None) -> Iterator[ParameterShard]:
    """Yield the shard of a linear layer's weight, and that of its bias if any rank has one."""
    weight_spans = []
    bias_spans = []
    first_row = 0
    for projection, part in zip(projection_names(layer, path), layer.projections, strict=True):
        weight_span = Span(
            name=tensor_name(projection, "weight"),
            whole_shape=(part.outputs, layer.inputs),
            ranges=(part.rows, layer.columns),
            first_row=first_row,
            copied_rows=_copied_rows(part, parent),
        )
        weight_spans.append(weight_span)
        if layer.has_bias:
            bias_span = Span(tensor_name(projection, "bias"), (part.outputs,), (range(0),))
            if layer.bias is not None:
                bias_span = bias_span._replace(
                    ranges=(part.rows,), first_row=first_row, copied_rows=weight_span.copied_rows
                )
            bias_spans.append(bias_span)
        first_row += len(part.rows)

    dtype = layer.layout.dtype
    is_placeholder = isinstance(parent, Experts) and not parent.ids
    yield ParameterShard(layer, layer.weight, weight_spans, dtype, is_placeholder=is_placeholder)
    if layer.has_bias:
        # A rank that does not add the bias gets an empty shard, so that all ranks have the same list.
        bias = layer.weight.new_empty(0, dtype=dtype) if layer.bias is None else layer.bias
        yield ParameterShard(layer, bias, bias_spans, dtype, scale=layer.bias_scale, is_placeholder=is_placeholder)


def _taps_shard(layer: Taps, name: str) -> ParameterShard:
    """Return the shard of a convolution's weight, which has a span for each of q, k and v."""
    _, *other_sizes = layer.weight.shape
    spans = []
    first_row = 0
    for rows, copied_rows in layer.blocks:
        spans.append(
            Span(name, (layer.channels, *other_sizes), (rows, *map(range, other_sizes)), first_row, copied_rows)
        )
        first_row += len(rows)
    return ParameterShard(layer, layer.weight, spans, layer.weight.dtype)


def _saved_tensors(layer: nn.Module) -> dict[str, Tensor]:
    """Return a module's own parameters, and those of its own buffers that its state dict has, by name."""
    buffers = dict(layer.named_buffers(recurse=False))
    saved_names = layer.state_dict(keep_vars=True).keys() if buffers else ()
    saved_buffers = {name: buffer for name, buffer in buffers.items() if name in saved_names}
    return {**dict(layer.named_parameters(recurse=False)), **saved_buffers}


def _whole_span(layer: nn.Module, name: str, parameter: Tensor) -> Span:
    """Return the span of a parameter that every rank holds whole."""
    shape = tuple(parameter.shape)
    is_copy = isinstance(layer, Layer) and layer.layout.rank > 0
    return Span(name, shape, tuple(map(range, shape)), copied_rows=shape[0] if is_copy and shape else 0)


def layer_shards(layer: nn.Module, path: str, parent: nn.Module | None) -> Iterator[ParameterShard]:
    """Yield a shard for each of a module's own parameters. A module that is not one of ours holds whole tensors.

    `path` is the module's name among the whole tensors, and `parent` is the module that it belongs to, if any.
    """
    weight_name = tensor_name(path, "weight")
    if isinstance(layer, Linear):
        yield from _linear_shards(layer, path, parent)
    elif isinstance(layer, Table):
        span = Span(weight_name, (layer.vocabulary, layer.width), (layer.rows, range(layer.width)))
        yield ParameterShard(layer, layer.weight, [span], layer.weight.dtype)
    elif isinstance(layer, RMSNorm):
        span = _whole_span(layer, weight_name, layer.factors)
        yield ParameterShard(layer, layer.factors, [span], layer.layout.dtype, offset=layer.offset)
    elif isinstance(layer, Taps):
        yield _taps_shard(layer, weight_name)
    elif isinstance(layer, GatedDelta):  # its own parameters have a number for each value head
        for name, parameter in _saved_tensors(layer).items():
            span = Span(tensor_name(path, name), (layer.spec.heads,), (layer.heads,))
            yield ParameterShard(layer, parameter, [span], parameter.dtype)
    else:
        for name, parameter in _saved_tensors(layer).items():
            span = _whole_span(layer, tensor_name(path, name), parameter)
            yield ParameterShard(layer, parameter, [span], parameter.dtype)


def shards_of(module: nn.Module, prefix: str = "") -> list[ParameterShard]:
    """Return the shards of all layers in a module whose path is `prefix`. A shared parameter has one for each layer."""
    layers = dict(module.named_modules(prefix=prefix))
    shards: list[ParameterShard] = []
    for path, layer in layers.items():
        parent_path, _, _ = path.rpartition(".")
        shards += layer_shards(layer, path, None if layer is module else layers[parent_path])
    return shards
