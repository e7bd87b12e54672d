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

ALIGNMENT = 16  # of a replica's slice, in elements


class Span(NamedTuple):
    """Some rows and columns of a whole tensor."""

    name: str
    ranges: tuple[range, ...]
    is_copy: bool = False  # of what an earlier TP rank holds

    @property
    def size(self) -> int:
        return math.prod(map(len, self.ranges))


class Slot:
    """`held` is the `spans` one after the other, as the loader leaves them: times `scale`, or plus `offset`."""

    def __init__(self, held: Tensor, spans: list[Span], layer: Layer, replica: int, replicas: int) -> None:
        self.held, self._spans, self.dtype = held, spans, layer.layout.dtype
        self.scale = layer.bias_scale if isinstance(layer, Linear) and held is layer.bias else 1.0
        self.offset = layer.offset if isinstance(layer, RMSNorm) else 0.0
        self._starts = list(accumulate((span.size for span in spans), initial=0))
        self.slices = [slice(*ends) for ends in pairwise(cut_points(self._starts[-1], ALIGNMENT, replicas))]
        self.own, self.states = self.slices[replica], dict[str, Tensor]()

    def zeros(self) -> Tensor:
        return self.held.new_zeros(self.own.stop - self.own.start, dtype=torch.float32)

    def _own_spans(self) -> Iterator[tuple[Span, slice, slice]]:
        """Each with this replica's elements, counted in the span and in the replica's slice."""
        for span, (start, stop) in zip(self._spans, pairwise(self._starts), strict=True):
            if (first := max(start, self.own.start)) < (last := min(stop, self.own.stop)):
                yield span, slice(first - start, last - start), slice(first - self.own.start, last - self.own.start)

    @cached_property
    def counted(self) -> list[slice]:
        """Of the replica's slice, the runs that are no copies."""
        runs: list[slice] = []
        for part in (part for span, _, part in self._own_spans() if not span.is_copy):
            runs.append(slice(runs.pop().start, part.stop) if runs and runs[-1].stop == part.start else part)
        return runs

    def load(self, state: str, source: Checkpoint, names: Collection[str] | None) -> None:
        for span, inside, part in self._own_spans():
            if names is None or span.name in names:
                index = (slice(side.start, side.stop) for side in span.ranges)
                values = first_values(source, span.name, dtype_name(self.dtype), *index)
                self.states[state][part] = to_torch(values.ravel()[inside], self.held.device)

    def pieces(self, state: str, names: Collection[str]) -> Iterator[Piece]:
        for span, _, part in self._own_spans():
            if span.name in names and not span.is_copy:
                yield Piece(span.name, span.ranges, to_numpy(self.states[state][part]).copy())


def _linear_spans(layer: Linear, path: str, kind: str, parent: nn.Module) -> list[Span]:
    if getattr(layer, kind) is None or (isinstance(parent, Experts) and not parent.ids):
        return []
    spans, columns = [], (layer.columns,) if kind == "weight" else ()
    for name, part in zip(saved_names(layer, path), layer.parts, strict=True):
        rows = part.rows
        is_shared = isinstance(parent, Attention) and part.name in ("k_proj", "v_proj")
        if isinstance(parent, Attention) and is_shared and rows and parent.heads.start % parent.spec.heads_per_kv:
            spans.append(Span(f"{name}.{kind}", (rows[: parent.spec.head_size], *columns), is_copy=True))
            rows = rows[parent.spec.head_size :]
        spans.append(Span(f"{name}.{kind}", (rows, *columns)))
    return spans


def slots_of(model: CausalLM, modules: Sequence[nn.Module], replica: int, replicas: int) -> list[Slot]:
    """Every rank has as many, though some may be empty."""
    paths, slots = {module: path for path, module in model.named_modules()}, []
    for layer in (layer for module in modules for layer in module.modules() if isinstance(layer, Layer)):
        path, spans = paths[layer], dict[Tensor, list[Span]]()
        if isinstance(layer, Linear):
            parent = model.get_submodule(path.rpartition(".")[0])
            spans[layer.weight] = _linear_spans(layer, path, "weight", parent)
            if layer.has_bias:
                bias = layer.weight.new_empty(0) if layer.bias is None else layer.bias
                spans[bias] = _linear_spans(layer, path, "bias", parent)
        elif isinstance(layer, Table):
            spans[layer.weight] = [Span(f"{path}.weight", (layer.rows, range(layer.width)))]
        else:
            for own, held in layer.named_parameters(recurse=False):
                spans[held] = [Span(saved_name(layer, path, own), tuple(map(range, held.shape)), model.layout.rank > 0)]
        slots += [Slot(held, own, layer, replica, replicas) for held, own in spans.items()]
    return slots
