"""Quantises a rank's new weights into an FP8 layer, with the values and scales that they have in the whole tensors."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from samesum.core.numerics.formats import ceil_div
from samesum.core.numerics.fp8 import BLOCK, BLOCKWISE
from samesum.torch_backend import ops
from samesum.torch_backend.arrays import upload
from samesum.torch_backend.nn.experts import GroupedLinear
from samesum.torch_backend.nn.linear import Linear, RowParallelLinear
from samesum.torch_backend.nn.weights.shards import Span
from samesum.torch_backend.ops.matmuls.quantize import in_blocks, scales_of, to_e4m3

ELEMENTS_AT_ONCE = 1 << 25  # so many of a weight are widened to fp32 at a time


class Fp8Weight:
    """The trained `spans` of an FP8 layer's weight.

    A scale depends on the largest magnitude in a row or block of a whole tensor. So each rank fills a table with the
    largest that it holds of each, and where shards may cut them, the ranks take the maximum of their tables.
    """

    def __init__(self, layer: Linear, spans: Sequence[Span]) -> None:
        self._layer = layer
        self._is_blockwise = layer.scheme == BLOCKWISE
        block_rows = BLOCK if self._is_blockwise else 1
        table_rows = []  # for each trained row
        held_rows = []  # its row in the layer's weight
        self._table_height = 0
        for span in spans:
            rows = np.arange(span.ranges[0].start, span.ranges[0].stop)
            table_rows.append(self._table_height + rows // block_rows)
            held_rows.append(span.first_row + np.arange(len(rows)))
            self._table_height += ceil_div(span.whole_shape[0], block_rows)
        device = layer.layout.device
        self._table_rows = upload(np.concatenate(table_rows).astype(np.int32), device)
        self._held_rows = upload(np.concatenate(held_rows).astype(np.int32), device)

        # Split inputs cut every row, but no block. Split outputs cut no row, but may cut a block. An expert is whole.
        may_be_cut = isinstance(layer, RowParallelLinear) != self._is_blockwise and not isinstance(layer, GroupedLinear)
        self._group = layer.layout.peers if may_be_cut else ""

    def _by_scale(self, rows: Tensor) -> Tensor:
        """Group each row's columns by their scale: [n K] -> [n scales columns]."""
        return in_blocks(rows) if self._is_blockwise else rows[:, None]

    def _row_scales(self, pieces: Sequence[Tensor]) -> Tensor:
        """Return the scales [rows n] of the trained rows, which come in `pieces`."""
        # The padding gives a maximum to a rank that has no columns.
        largest = torch.cat([pad(self._by_scale(piece).abs(), (0, 1)).amax(-1) for piece in pieces]).float()
        table = largest.new_zeros((1, self._table_height, largest.shape[1]))
        table[0].scatter_reduce_(0, self._table_rows.long()[:, None].expand_as(largest), largest, "amax")
        if self._group:
            table = ops.all_gather(table, rows=None, group=self._group, dim=0)
        return scales_of(table.movedim(0, -1))[..., 0].index_select(0, self._table_rows)

    def store(self, flat: Tensor) -> None:
        """Quantise the flattened spans, in the model's dtype, into the layer. All TP ranks call this together."""
        layer = self._layer
        assert layer.scales is not None
        rows_at_once = max(ELEMENTS_AT_ONCE // max(layer.width, 1), 1)
        pieces = flat.view(len(self._held_rows), layer.width).split(rows_at_once)
        row_scales = self._row_scales(pieces)
        held_rows = self._held_rows.long()
        weight_bytes = layer.weight.data.view(torch.uint8)
        for piece, scales, rows in zip(
            pieces, row_scales.split(rows_at_once), held_rows.split(rows_at_once), strict=True
        ):
            values = to_e4m3(self._by_scale(piece).float(), scales[..., None]).flatten(1)[:, : layer.width]
            weight_bytes.index_copy_(0, rows, values.view(torch.uint8))
        step = layer.rows_per_scale
        new_scales = row_scales[::step] if self._is_blockwise else row_scales[:, 0]
        layer.scales.index_copy_(0, held_rows[::step] // step, new_scales)
