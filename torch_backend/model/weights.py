"""Reads one rank's shard of a checkpoint, with the projections that share an input joined."""

from collections.abc import Sequence

import torch
from torch import Tensor

from samesum.core.model import tensors
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.shards import Cuts, Shard
from samesum.torch_backend.arrays import to_torch

Projection = tuple[Tensor, Tensor | None]  # the weight and the bias


class ShardReader:
    def __init__(self, checkpoint: Checkpoint, shard: Shard, dtype: str, device: torch.device) -> None:
        self.config, self.shard = checkpoint.config, shard
        self._checkpoint, self._dtype, self._device = checkpoint, dtype, device

    def read(self, name: str, rows: slice = slice(None), columns: slice = slice(None)) -> Tensor:
        return to_torch(self._checkpoint.read(name, self._dtype, rows, columns), self._device)

    def vocabulary_rows(self, name: str) -> Tensor:
        return self.read(name, slice(self.shard.vocabulary.start, self.shard.vocabulary.stop))

    def _column_parallel(self, parts: Sequence[tuple[str, slice]], *, bias: bool) -> Projection:
        def join(kind: str) -> Tensor:
            return torch.cat([self.read(f"{name}.{kind}", rows) for name, rows in parts])

        return join("weight"), join("bias") if bias else None

    def _row_parallel(self, name: str, cuts: Cuts, *, bias: bool) -> Projection:
        first = cuts.columns.start == 0  # the bias is added once, by the rank with the first columns
        return self.read(f"{name}.weight", columns=cuts.columns), self.read(f"{name}.bias") if bias and first else None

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
