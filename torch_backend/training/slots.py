"""A rank's parameters as the optimiser sees them: flat, cut among the replicas, and placed in the whole tensors."""

import math
from collections.abc import Collection, Iterator
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple, cast

import torch
from torch import Tensor

from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.shards import cut_points
from samesum.core.numerics.formats import dtype_name
from samesum.core.numerics.tensor_digests import word_at
from samesum.core.training.learner import Piece, first_values
from samesum.torch_backend.arrays import to_numpy, to_torch
from samesum.torch_backend.nn.linear import Linear
from samesum.torch_backend.nn.weights.fp8 import is_quantized
from samesum.torch_backend.nn.weights.shards import ParameterShard, Span
from samesum.torch_backend.training.blocks import TrainedBlocks
from samesum.torch_backend.training.digester import PlacedRun
from samesum.torch_backend.training.fp8_weights import Fp8Weight

ALIGNMENT = 16  # a replica's slice starts at a multiple of this many elements


class _Overlap(NamedTuple):
    """The elements of a span that lie in one replica's slice of the flattened spans."""

    span: Span
    in_span: slice  # their place in the flattened span
    in_slice: slice  # their place in the replica's slice


class Slot:
    """One parameter of this rank, with the optimiser's states for this DP replica's slice of its trained spans.

    Attributes:
        weight: The parameter.
        blocks: Flattens the trained spans of the parameter, or of its gradient.
        dtype, scale, offset: The model's dtype, and what the parameter's values are multiplied by or get added.
        slices: Each replica's slice of those flattened spans.
        is_sliced: Whether there are several, so that other replicas hold the same parameter.
        local_slice: This replica's slice, which has `local_size` elements.
        states: The optimiser's fp32 states for that slice, by name.
    """

    def __init__(self, shard: ParameterShard, dtype: torch.dtype, replica: int, replicas: int) -> None:
        self.weight = shard.parameter
        self.dtype = dtype
        self.scale = shard.scale
        self.offset = shard.offset
        self._spans = [] if shard.is_placeholder else shard.spans
        self.blocks = TrainedBlocks(self.weight, self._spans)
        self._is_quantized = is_quantized(shard)
        self._fp8 = Fp8Weight(cast(Linear, shard.layer), self._spans) if self._is_quantized and self._spans else None
        self._span_borders = list(accumulate((span.size for span in self._spans), initial=0))
        slice_borders = cut_points(self._span_borders[-1], ALIGNMENT, replicas)
        self.slices = [slice(start, stop) for start, stop in pairwise(slice_borders)]
        self.is_sliced = replicas > 1
        self.local_slice = self.slices[replica]
        self.local_size = self.local_slice.stop - self.local_slice.start
        self.states: dict[str, Tensor] = {}

    def flat_weight(self) -> Tensor:
        """Return room for new values of the flattened spans, which `store` takes. It may be the weight itself."""
        if self._is_quantized:
            return self.weight.new_empty(self._span_borders[-1], dtype=self.dtype)
        return self.blocks.flattened(self.weight)

    def store(self, flat_weight: Tensor) -> None:
        """Make new values of the flattened spans the weight's. In FP8, all TP ranks call this together."""
        if self._fp8:
            self._fp8.store(flat_weight)
        else:
            self.blocks.store(flat_weight, self.weight)

    def _overlaps(self, *, with_copies: bool) -> Iterator[_Overlap]:
        """Yield each span's overlap with this replica's slice. Without copies, a span lacks its `copied_rows`."""
        local = self.local_slice
        for whole_span, span_stop in zip(self._spans, self._span_borders[1:], strict=True):
            span = whole_span if with_copies else whole_span.without_copies()
            span_start = span_stop - span.size
            start = max(span_start, local.start)
            stop = min(span_stop, local.stop)
            if start < stop:
                in_span = slice(start - span_start, stop - span_start)
                in_slice = slice(start - local.start, stop - local.start)
                yield _Overlap(span, in_span, in_slice)

    @cached_property
    def counted_runs(self) -> list[slice]:
        """The runs of this replica's slice that count toward the gradient's norm, as they are not copies."""
        runs: list[slice] = []
        for _, _, in_slice in self._overlaps(with_copies=False):
            if runs and runs[-1].stop == in_slice.start:
                runs[-1] = slice(runs[-1].start, in_slice.stop)
            else:
                runs.append(in_slice)
        return runs

    def load(self, state: str, source: Checkpoint, names: Collection[str] | None) -> None:
        """Read this replica's slice of a state from `source`, for the named tensors or for all."""
        for span, in_span, in_slice in self._overlaps(with_copies=True):
            if names is None or span.name in names:
                values = first_values(source, span.name, dtype_name(self.dtype), *span.slices)
                self.states[state][in_slice] = to_torch(values.ravel()[in_span], self.weight.device)

    def pieces(self, state: str, names: Collection[str]) -> Iterator[Piece]:
        """Yield this replica's pieces of a state for the named tensors, leaving out what an earlier rank holds too."""
        for span, _, in_slice in self._overlaps(with_copies=False):
            if span.name in names:
                yield Piece(span.name, span.ranges, to_numpy(self.states[state][in_slice]).copy())

    def placed_runs(self, state: str) -> Iterator[PlacedRun]:
        """Yield views of the same elements as `pieces` does for all tensors, with their places in the whole tensors."""
        for span, in_span, in_slice in self._overlaps(with_copies=False):
            corner = 0  # the position of the span's first element
            for side, size in zip(span.ranges, span.whole_shape, strict=True):
                corner = corner * size + side.start
            columns = math.prod(map(len, span.ranges[1:]))  # no rank cuts a dimension after the second
            gap = math.prod(span.whole_shape[1:]) - columns
            rows, first_column = divmod(in_span.start, columns)
            first_word = word_at(span.name, corner + in_span.start + rows * gap)
            yield PlacedRun(self.states[state][in_slice], first_word, first_column, columns, gap)
