"""Llama, Qwen2 and Qwen3 in plain tensor-parallel form: row-parallel matmul, all-reduce, add and norm.

`forward` calls only our ops and never branches on the token count, so it can be traced once and rewritten.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from samesum.core.model import tensors
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.shards import shard_of
from samesum.core.numerics.constants import BEST_TOKEN
from samesum.core.settings import Settings
from samesum.torch_backend import ops, padded_scaled_mm
from samesum.torch_backend.comm import collective_ops
from samesum.torch_backend.comm.group import Group
from samesum.torch_backend.model.weights import Projection, ShardReader


class Batch(NamedTuple):
    """One step's inputs. `ops` describes them."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    extents: Tensor
    host_extents: Tensor
    pages: Tensor
    cos: Tensor
    sin: Tensor


class Linear(nn.Module):
    def __init__(self, projection: Projection, settings: Settings, borders: Sequence[int] = ()) -> None:
        super().__init__()
        self.name, self.scheme, self.dtype = projection.name, projection.scheme, getattr(torch, settings.dtype)
        for name in ("weight", "bias", "scales", "input_scale"):
            self.register_buffer(name, getattr(projection, name))
        self.borders, self.invariant = list(borders) or [0, projection.weight.shape[1]], settings.invariance != "off"
        by_library = (
            projection.scales is not None
            and not self.invariant
            and padded_scaled_mm.takes(projection.weight, projection.scales)
        )
        self.scaled_linear = ops.library_scaled_linear if by_library else ops.scaled_linear

    def forward(self, x: Tensor) -> Tensor:
        if self.scheme:
            packed = ops.quantize(x, self.scheme, self.borders, self.input_scale)
            return self.scaled_linear(packed, self.weight, self.bias, self.borders, self.scales, self.dtype)
        if self.invariant:
            return ops.linear(x, self.weight, self.bias, self.borders)
        return ops.library_linear(x, self.weight, self.bias)


class Attention(nn.Module):
    def __init__(self, reader: ShardReader, layer: int, settings: Settings) -> None:
        super().__init__()
        self.qkv = Linear(reader.qkv(layer), settings)
        self.out = Linear(reader.out(layer), settings, reader.shard.attention.local)
        self.norms = None if (norms := reader.qk_norms(layer)) is None else nn.Buffer(norms)
        self.eps, self.group = reader.config.norm_eps, reader.config.heads_per_kv
        self.skipped = reader.shard.heads.start % self.group
        self.attend = ops.library_attention if settings.invariance == "off" else ops.attention

    def forward(self, x: Tensor, batch: Batch, cache: Tensor) -> Tensor:
        """[T D] -> partial [T D], summed over this rank's heads only"""
        q = ops.rope(self.qkv(x), batch.positions, batch.slots, batch.cos, batch.sin, self.norms, self.eps, cache)
        return self.out(self.attend(q, cache, batch.extents, batch.host_extents, batch.pages, self.group, self.skipped))


class Block(nn.Module):
    def __init__(self, reader: ShardReader, layer: int, settings: Settings) -> None:
        super().__init__()
        self.attention_norm = nn.Buffer(reader.read(f"{tensors.layer_prefix(layer)}input_layernorm.weight"))
        self.attention = Attention(reader, layer, settings)
        self.mlp_norm = nn.Buffer(reader.read(f"{tensors.layer_prefix(layer)}post_attention_layernorm.weight"))
        self.gate_up = Linear(reader.gate_up(layer), settings)
        self.down = Linear(reader.down(layer), settings, reader.shard.mlp.local)

    def mlp(self, x: Tensor) -> Tensor:
        """[T D] -> partial [T D], summed over this rank's F/r only"""
        return self.down(ops.swiglu(self.gate_up(x)))


class Transformer(nn.Module):
    def __init__(self, checkpoint: Checkpoint, settings: Settings, group: Group) -> None:
        super().__init__()
        self.config, self.settings, self.group = checkpoint.config, settings, group
        self.shard = shard_of(self.config, group.size, group.rank, in_leaves=settings.in_leaves)
        reader = ShardReader(checkpoint, self.shard, settings.dtype, group.device)
        self.embedding = nn.Buffer(reader.vocabulary_rows(tensors.EMBEDDING))
        self.blocks = nn.ModuleList(Block(reader, layer, settings) for layer in range(self.config.layers))
        self.final_norm = nn.Buffer(reader.read(tensors.FINAL_NORM))
        self.head = self.embedding if self.config.tied_head else nn.Buffer(reader.vocabulary_rows(tensors.HEAD))

    def all_reduce(self, partial: Tensor) -> Tensor:
        if self.group.size == 1:
            return partial
        if self.settings.invariance == "off" and self.settings.order is None:
            return collective_ops.library_all_reduce(partial, self.group._name)
        return collective_ops.all_reduce(partial, str(self.settings.reduction), self.group._name)

    def forward(self, batch: Batch, caches: Sequence[Tensor]) -> Tensor:
        """-> [T D] after the final norm, on every rank"""
        eps = self.config.norm_eps
        blocks: list[Block] = list(self.blocks)  # type: ignore[arg-type]
        next_norms = [block.attention_norm for block in blocks[1:]] + [self.final_norm]
        residual = self.all_reduce(ops.embed(batch.tokens, self.embedding, self.shard.vocabulary.start))
        x = ops.norm(residual, blocks[0].attention_norm, eps)
        for layer, block in enumerate(blocks):
            x, residual = ops.add_norm(
                self.all_reduce(block.attention(x, batch, caches[layer])), residual, block.mlp_norm, eps
            )
            x, residual = ops.add_norm(self.all_reduce(block.mlp(x)), residual, next_norms[layer], eps)
        return x

    def logprobs(self, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """[T D], [T] -> the targets with BEST_TOKEN resolved, and their logprobs"""
        first, ranks = self.shard.vocabulary.start, self.group.size
        logits = (ops.library_logits if self.settings.invariance == "off" else ops.logits)(hidden, self.head)
        best = self.group.all_gather(ops.best_logit(logits, first)).view(ranks, -1).amax(0)
        tokens = torch.where(targets == BEST_TOKEN, 0x7FFFFFFF - (best & 0x7FFFFFFF), targets)
        terms = self.group.all_gather(ops.softmax_terms(logits, best, tokens, first)).view(ranks, -1, 2).sum(0)
        return tokens, ops.logprobs(terms)
