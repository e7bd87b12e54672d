"""Copies the trained blocks of a parameter into one flat tensor, and back."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch import Tensor

from samesum.torch_backend.nn.weights.shards import Span


class _Run(NamedTuple):
    """Blocks of one shape, which start in a parameter's first column and lie equally far apart."""

    first_row: int
    rows: int
    columns: int
    blocks: int = 1
    step: int = 0  # from one block's first row to the next one's

    def followed_by(self, block: "_Run") -> "_Run | None":
        """Return this run with one more block, or None if that does not continue it."""
        distance = block.first_row - self.first_row
        if block.columns != self.columns:
            return None
        if self.blocks == 1 and distance == self.rows:
            return self._replace(rows=self.rows + block.rows)
        if block.rows == self.rows and (self.blocks == 1 or distance == self.blocks * self.step):
            return self._replace(blocks=self.blocks + 1, step=distance // self.blocks)
        return None


class TrainedBlocks:
    """The spans of a parameter that are trained, flattened one after the other.

    They may be all of it. But a joined matmul can have frozen projections, and an adapter's ranks are padded. Spans
    that lie at even steps, as the experts' do, are copied together.
    """

    def __init__(self, parameter: Tensor, spans: Iterable[Span]) -> None:
        self._row_length = parameter.shape[-1] if parameter.dim() > 1 else 1
        self._runs: list[_Run] = []
        for span in spans:
            if not span.size:
                continue
            rows = len(span.ranges[0])
            block = _Run(span.first_row, rows, columns=span.size // rows)
            if self._runs and (longer_run := self._runs[-1].followed_by(block)):
                self._runs[-1] = longer_run
            else:
                self._runs.append(block)
        self._sizes = [run.blocks * run.rows * run.columns for run in self._runs]
        self._is_whole = sum(self._sizes) == parameter.numel()

    def _views(self, tensor: Tensor) -> Iterator[Tensor]:
        """Yield each run as a view [blocks rows columns] of a contiguous tensor."""
        row_length = self._row_length
        for run in self._runs:
            start = tensor.storage_offset() + run.first_row * row_length
            yield tensor.as_strided((run.blocks, run.rows, run.columns), (run.step * row_length, row_length, 1), start)

    def flattened(self, tensor: Tensor) -> Tensor:
        """Return the trained elements of the parameter or of its gradient. If that is all of them, it is a view."""
        if self._is_whole:
            return tensor.flatten()
        flat = tensor.new_empty(sum(self._sizes))
        for piece, view in zip(flat.split(self._sizes), self._views(tensor.contiguous()), strict=True):
            piece.view(view.shape).copy_(view)
        return flat

    def store(self, flat: Tensor, parameter: Tensor) -> None:
        """Write into the parameter what has been changed in its `flattened` elements."""
        if not self._is_whole:
            for piece, view in zip(flat.split(self._sizes), self._views(parameter), strict=True):
                view.copy_(piece.view(view.shape))
