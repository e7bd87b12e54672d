"""A rank's parameters as the optimiser sees them: flat, cut among the replicas, and placed in the whole tensors."""

import math
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.shards import cut_points
from samesum.core.numerics.formats import dtype_name
from samesum.core.training.learner import Piece, first_values
from samesum.torch_backend.arrays import to_numpy, to_torch
from samesum.torch_backend.nn import Attention, CausalLM, Experts, RMSNorm
from samesum.torch_backend.nn.layout import Layer
from samesum.torch_backend.nn.linear import Linear
from samesum.torch_backend.nn.loading import saved_name, saved_names
from samesum.torch_backend.nn.vocabulary import Table

ALIGNMENT = 16  # a replica's slice starts at a multiple of this many elements


class Span(NamedTuple):
    """A block of rows and columns in the whole tensor called `name`."""

    name: str
    ranges: tuple[range, ...]  # one for each dimension
    is_copy: bool = False  # an earlier TP rank holds the same block

    @property
    def size(self) -> int:
        return math.prod(map(len, self.ranges))


class Slot:
    """One parameter of this rank, with the optimiser's states for this DP replica's slice of it.

    Attributes:
        weight: The parameter. It holds the spans one after the other, as the loader leaves them: times `scale`, or
            plus `offset`.
        slices: Each replica's slice of the flattened parameter.
        local_slice: This replica's slice, which has `local_size` elements.
        states: The optimiser's fp32 states for that slice, by name.
    """

    def __init__(self, weight: Tensor, spans: list[Span], layer: Layer, replica: int, replicas: int) -> None:
        self.weight = weight
        self.dtype = layer.layout.dtype
        self.scale = layer.bias_scale if isinstance(layer, Linear) and weight is layer.bias else 1.0
        self.offset = layer.offset if isinstance(layer, RMSNorm) else 0.0
        self._spans = spans
        self._span_borders = list(accumulate((span.size for span in spans), initial=0))
        slice_borders = cut_points(self._span_borders[-1], ALIGNMENT, replicas)
        self.slices = [slice(start, stop) for start, stop in pairwise(slice_borders)]
        self.local_slice = self.slices[replica]
        self.local_size = self.local_slice.stop - self.local_slice.start
        self.states: dict[str, Tensor] = {}

    def zeros(self) -> Tensor:
        """Return fp32 zeros with the size of this replica's slice."""
        return self.weight.new_zeros(self.local_size, dtype=torch.float32)

    def _local_spans(self) -> Iterator[tuple[Span, slice, slice]]:
        """Yield each span that overlaps this replica's slice, with the overlap's place in the span and in the slice."""
        local = self.local_slice
        for span, (span_start, span_stop) in zip(self._spans, pairwise(self._span_borders), strict=True):
            start = max(span_start, local.start)
            stop = min(span_stop, local.stop)
            if start < stop:
                in_span = slice(start - span_start, stop - span_start)
                in_slice = slice(start - local.start, stop - local.start)
                yield span, in_span, in_slice

    @cached_property
    def counted_runs(self) -> list[slice]:
        """The runs of this replica's slice that count toward the gradient's norm, as they are not copies."""
        runs: list[slice] = []
        for span, _, in_slice in self._local_spans():
            if span.is_copy:
                continue
            if runs and runs[-1].stop == in_slice.start:
                runs[-1] = slice(runs[-1].start, in_slice.stop)
            else:
                runs.append(in_slice)
        return runs

    def load(self, state: str, source: Checkpoint, names: Collection[str] | None) -> None:
        """Read this replica's slice of a state from `source`, for the named tensors or for all."""
        for span, in_span, in_slice in self._local_spans():
            if names is None or span.name in names:
                index = (slice(side.start, side.stop) for side in span.ranges)
                values = first_values(source, span.name, dtype_name(self.dtype), *index)
                self.states[state][in_slice] = to_torch(values.ravel()[in_span], self.weight.device)

    def pieces(self, state: str, names: Collection[str]) -> Iterator[Piece]:
        """Yield this replica's pieces of a state for the named tensors, leaving out what an earlier rank holds too."""
        for span, _, in_slice in self._local_spans():
            if span.name in names and not span.is_copy:
                yield Piece(span.name, span.ranges, to_numpy(self.states[state][in_slice]).copy())


def _linear_spans(layer: Linear, path: str, kind: str, parent: nn.Module) -> list[Span]:
    """Return the spans of a linear layer's "weight" or "bias", as `kind` says."""
    if getattr(layer, kind) is None or (isinstance(parent, Experts) and not parent.ids):
        return []
    columns = (layer.columns,) if kind == "weight" else ()
    spans = []
    for name, part in zip(saved_names(layer, path), layer.parts, strict=True):
        rows = part.rows
        is_kv = part.name in ("k_proj", "v_proj")
        # If this rank's query heads start inside a group, an earlier rank holds that group's KV head too.
        if isinstance(parent, Attention) and is_kv and rows and parent.heads.start % parent.spec.heads_per_kv:
            spans.append(Span(f"{name}.{kind}", (rows[: parent.spec.head_size], *columns), is_copy=True))
            rows = rows[parent.spec.head_size :]
        spans.append(Span(f"{name}.{kind}", (rows, *columns)))
    return spans


def _spans_by_parameter(model: CausalLM, layer: Layer, path: str) -> dict[Tensor, list[Span]]:
    """Return the spans of each of a layer's own parameters."""
    spans: dict[Tensor, list[Span]] = {}
    if isinstance(layer, Linear):
        parent = model.get_submodule(path.rpartition(".")[0])
        spans[layer.weight] = _linear_spans(layer, path, "weight", parent)
        if layer.has_bias:
            bias = layer.weight.new_empty(0) if layer.bias is None else layer.bias
            spans[bias] = _linear_spans(layer, path, "bias", parent)
    elif isinstance(layer, Table):
        spans[layer.weight] = [Span(f"{path}.weight", (layer.rows, range(layer.width)))]
    else:  # every TP rank holds these whole
        for name, parameter in layer.named_parameters(recurse=False):
            ranges = tuple(map(range, parameter.shape))
            spans[parameter] = [Span(saved_name(layer, path, name), ranges, is_copy=model.layout.rank > 0)]
    return spans


def slots_of(model: CausalLM, modules: Sequence[nn.Module], replica: int, replicas: int) -> list[Slot]:
    """Return a slot for each parameter in `modules`. Every rank gets the same number, though some may be empty."""
    paths = {module: path for path, module in model.named_modules()}
    layers = [layer for module in modules for layer in module.modules() if isinstance(layer, Layer)]
    slots = []
    for layer in layers:
        for parameter, spans in _spans_by_parameter(model, layer, paths[layer]).items():
            slots.append(Slot(parameter, spans, layer, replica, replicas))
    return slots
