"""Reads one rank's shard of a checkpoint, with the projections that share an input joined."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from samesum.core.model import tensors
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.dummy import dummy_pool
from samesum.core.model.shards import Cuts, Shard
from samesum.core.numerics.formats import DTYPES, ceil_div
from samesum.core.numerics.fp8 import BLOCK, BLOCKWISE, TENSOR, TOKEN
from samesum.torch_backend.arrays import to_torch
from samesum.torch_backend.ops.matmuls.quantize import quantize_weight


class Projection(NamedTuple):
    name: str  # as `tensors.joined_under` gives it
    weight: Tensor
    bias: Tensor | None
    scheme: str | None
    scales: Tensor | None  # as `ops.scaled_linear` takes them
    input_scale: Tensor | None


def _whole_blocks(part: slice) -> slice:
    return slice(part.start // BLOCK * BLOCK, ceil_div(part.stop, BLOCK) * BLOCK)


class ShardReader:
    def __init__(self, checkpoint: Checkpoint, shard: Shard, dtype: str, device: torch.device) -> None:
        self.config, self.shard = checkpoint.config, shard
        self._checkpoint, self._dtype, self._device = checkpoint, dtype, device

    def read(self, name: str, rows: slice = slice(None), columns: slice = slice(None)) -> Tensor:
        checkpoint, shape = self._checkpoint, tensors.tensor_shape(self.config, name)
        if checkpoint.files or name in checkpoint.updates or len(shape) == 1:
            return to_torch(checkpoint.read(name, self._dtype, rows, columns), self._device)
        pool, starts = dummy_pool(checkpoint.seed, name, shape, DTYPES[self._dtype])  # only these cross to the device
        windows = to_torch(pool, self._device).unfold(0, shape[1], 1)[:, columns]
        return windows.index_select(0, to_torch(starts[rows], self._device))

    def vocabulary_rows(self, name: str) -> Tensor:
        return self.read(name, slice(self.shard.vocabulary.start, self.shard.vocabulary.stop))

    def _quantized(self, name: str, scheme: str, rows: slice, columns: slice) -> tuple[Tensor, Tensor]:
        """A part of the weight as it is when quantised whole, with scales for each of its rows."""
        outputs, inputs = tensors.tensor_shape(self.config, f"{name}.weight")
        rows, columns = slice(*rows.indices(outputs)[:2]), slice(*columns.indices(inputs)[:2])
        if (stored := self._checkpoint.stored_scales(name)) is not None:
            values, first = self.read(f"{name}.weight", rows, columns), (0, 0)
            scales = to_torch(stored, self._device)
            each = 1 if len(scales) == outputs else BLOCK if scheme == BLOCKWISE else outputs
        else:  # read all that shares a scale with our part
            each = {TENSOR: outputs, TOKEN: 1, BLOCKWISE: BLOCK}[scheme]
            across = _whole_blocks(columns) if scheme == BLOCKWISE else slice(0, inputs)
            down = slice(0, outputs) if scheme == TENSOR else _whole_blocks(rows)
            values, scales = quantize_weight(self.read(f"{name}.weight", down, across), scheme)
            first = (down.start, across.start)
            values = values[
                rows.start - first[0] : rows.stop - first[0], columns.start - first[1] : columns.stop - first[1]
            ]
        scales = scales[(torch.arange(rows.start, rows.stop, device=self._device) - first[0]) // each]
        blocks = slice(ceil_div(columns.start - first[1], BLOCK), ceil_div(columns.stop - first[1], BLOCK))
        return values, scales[:, blocks] if scheme == BLOCKWISE else scales[:, 0]

    def _holds_whole_blocks(self, name: str, rows: slice) -> bool:
        outputs = tensors.tensor_shape(self.config, f"{name}.weight")[0]
        by_row = len(self._checkpoint.weight_scales.get(name, ())) == outputs
        return not (by_row or any(border % BLOCK for border in rows.indices(outputs)[:2]))

    def _join(self, parts: Sequence[tuple[str, slice]], columns: slice, bias: Tensor | None) -> Projection:
        first = tensors.joined_under(parts[0][0])
        if not (scheme := self._checkpoint.scheme(first)):
            weights = [self.read(f"{name}.weight", rows, columns) for name, rows in parts]
            return Projection(first, weights[0] if len(parts) == 1 else torch.cat(weights), bias, None, None, None)
        quantized = [self._quantized(name, scheme, rows, columns) for name, rows in parts]
        weight, scales = (torch.cat(side) for side in zip(*quantized, strict=True))
        if scheme == BLOCKWISE and all(self._holds_whole_blocks(*part) for part in parts):
            scales = scales[::BLOCK].contiguous()  # no shard cuts a block, so the kernel can take one scale a tile
        static = self._checkpoint.input_scale(first)
        input_scale = None if static is None else torch.tensor([static], dtype=torch.float32, device=self._device)
        return Projection(first, weight, bias, scheme, scales, input_scale)

    def _column_parallel(self, parts: Sequence[tuple[str, slice]], *, bias: bool) -> Projection:
        biases = torch.cat([self.read(f"{name}.bias", rows) for name, rows in parts]) if bias else None
        return self._join(parts, slice(None), biases)

    def _row_parallel(self, name: str, cuts: Cuts, *, bias: bool) -> Projection:
        first = cuts.columns.start == 0  # the bias is added once, by the rank with the first columns
        return self._join([(name, slice(None))], cuts.columns, self.read(f"{name}.bias") if bias and first else None)

    def qkv(self, layer: int) -> Projection:
        size, kv_heads = self.config.head_size, self.shard.kv_heads
        keys = slice(kv_heads.start * size, kv_heads.stop * size)
        parts = zip("qkv", (self.shard.attention.columns, keys, keys), strict=True)
        named = [(f"{tensors.layer_prefix(layer)}self_attn.{name}_proj", rows) for name, rows in parts]
        return self._column_parallel(named, bias=self.config.qkv_bias)

    def qk_norms(self, layer: int) -> Tensor | None:
        if not self.config.qk_norm:
            return None
        return torch.stack([self.read(f"{tensors.layer_prefix(layer)}self_attn.{name}_norm.weight") for name in "qk"])

    def out(self, layer: int) -> Projection:
        name = f"{tensors.layer_prefix(layer)}self_attn.o_proj"
        return self._row_parallel(name, self.shard.attention, bias=self.config.out_bias)

    def gate_up(self, layer: int) -> Projection:
        parts = [(f"{tensors.layer_prefix(layer)}mlp.{name}_proj", self.shard.mlp.columns) for name in ("gate", "up")]
        return self._column_parallel(parts, bias=self.config.mlp_bias)

    def down(self, layer: int) -> Projection:
        name = f"{tensors.layer_prefix(layer)}mlp.down_proj"
        return self._row_parallel(name, self.shard.mlp, bias=self.config.mlp_bias)

    def experts(self, layer: int, ids: range, names: Sequence[str]) -> Projection:
        """One below the other."""
        parts = [(f"{tensors.expert_prefix(layer, e)}{name}_proj", slice(None)) for e in ids for name in names]
        return self._join(parts, slice(None), None)
