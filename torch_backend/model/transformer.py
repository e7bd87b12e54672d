"""The model in plain tensor-parallel form: row-parallel matmul, all-reduce, add and norm.

`forward` calls only our ops and never branches on the token count, so it can be traced once and rewritten.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from samesum.core.model import tensors
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.shards import shard_of, vocabulary_borders
from samesum.core.numerics.constants import BEST_TOKEN
from samesum.core.serving.settings import Settings
from samesum.torch_backend import ops
from samesum.torch_backend.model.experts import Mixture
from samesum.torch_backend.model.linear import Linear
from samesum.torch_backend.model.sampling import sample, whole_rows
from samesum.torch_backend.model.weights import ShardReader
from samesum.torch_backend.ranks.group import Group


class Batch(NamedTuple):
    """One step's inputs. `ops` describes them."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    extents: Tensor
    pages: Tensor
    cos: Tensor
    sin: Tensor
    host_extents: Tensor
    capacity: int  # the most rows that any rank dispatches


def _times(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else ops.times(x, factor)


class Attention(nn.Module):
    def __init__(self, reader: ShardReader, layer: int, settings: Settings) -> None:
        super().__init__()
        self.qkv = Linear(reader.qkv(layer), settings)
        self.out = Linear(reader.out(layer), settings, reader.shard.attention.local)
        self.norms = None if (norms := reader.qk_norms(layer)) is None else nn.Buffer(norms)
        self.config, self.eps, self.group = reader.config, reader.config.norm_eps, reader.config.heads_per_kv
        self.skipped = reader.shard.heads.start % self.group
        self.attend = ops.library_attention if settings.invariance == "off" else ops.attention

    def forward(self, x: Tensor, batch: Batch, cache: Tensor) -> Tensor:
        """[T D] -> partial [T D], summed over this rank's heads only"""
        q = ops.rope(self.qkv(x), batch.positions, batch.slots, batch.cos, batch.sin, self.norms, self.eps, cache)
        layout = (batch.extents, batch.host_extents, batch.pages, self.group, self.skipped)
        return self.out(_times(self.attend(q, cache, *layout, self.config.score_scale), self.config.residual_scale))


class Mlp(nn.Module):
    def __init__(self, reader: ShardReader, layer: int, settings: Settings) -> None:
        super().__init__()
        self.gate_up = Linear(reader.gate_up(layer), settings)
        self.down = Linear(reader.down(layer), settings, reader.shard.mlp.local)

    def forward(self, x: Tensor) -> Tensor:
        """[T D] -> partial [T D], summed over this rank's F/r only"""
        return self.down(ops.swiglu(self.gate_up(x)))


class Block(nn.Module):
    def __init__(self, reader: ShardReader, layer: int, settings: Settings, group: Group) -> None:
        super().__init__()
        self.attention_norm = nn.Buffer(reader.read(f"{tensors.layer_prefix(layer)}input_layernorm.weight"))
        self.attention = Attention(reader, layer, settings)
        self.mlp_norm = nn.Buffer(reader.read(f"{tensors.layer_prefix(layer)}post_attention_layernorm.weight"))
        experts = reader.config.experts_in(layer)
        self.mlp = Mixture(reader, layer, experts, settings, group) if experts else Mlp(reader, layer, settings)


class Transformer(nn.Module):
    """`everyone` has the ranks of all DP replicas, and `group` those of this one."""

    def __init__(self, checkpoint: Checkpoint, settings: Settings, everyone: Group) -> None:
        super().__init__()
        self.config, self.settings, self.everyone, self.group = checkpoint.config, settings, everyone, everyone.replica
        self.shard = shard_of(self.config, self.group.size, self.group.rank, in_leaves=settings.in_leaves)
        reader = ShardReader(checkpoint, self.shard, settings.dtype, everyone.device)
        self.embedding = nn.Buffer(reader.vocabulary_rows(tensors.EMBEDDING))
        self.blocks = nn.ModuleList(Block(reader, layer, settings, everyone) for layer in range(self.config.layers))
        self.final_norm = nn.Buffer(reader.read(tensors.FINAL_NORM))
        self.head = self.embedding if self.config.tied_head else nn.Buffer(reader.vocabulary_rows(tensors.HEAD))
        mixtures = [module for module in self.modules() if isinstance(module, Mixture)]
        self.expert_sites = {"experts": len(mixtures), "dispatch": sum(module.dispatches for module in mixtures)}

    def load_weights(self, checkpoint: Checkpoint) -> None:
        """Copies in the tensors of `checkpoint.updates`, a layer at a time. Addresses stay, so graphs stay valid."""
        reader = ShardReader(checkpoint, self.shard, self.settings.dtype, self.group.device)
        for name, target in ((tensors.EMBEDDING, self.embedding), (tensors.HEAD, self.head)):
            if name in checkpoint.updates:
                target.copy_(reader.vocabulary_rows(name))
        self.final_norm.copy_(reader.read(tensors.FINAL_NORM))
        for layer, block in enumerate(self.blocks):
            if any(name.startswith(tensors.layer_prefix(layer)) for name in checkpoint.updates):
                block.load_state_dict(Block(reader, layer, self.settings, self.everyone).state_dict())

    def watch_inputs(self) -> dict[str, float]:
        largest: dict[str, float] = {}

        def watch(linear: Linear, inputs: tuple[Tensor, ...]) -> None:
            rows = linear.rows_read(*inputs)
            largest[linear.name] = np.maximum(
                largest.get(linear.name, 0.0), rows.abs().max().item() if rows.numel() else 0
            )

        for module in self.modules():
            if isinstance(module, Linear):
                module.register_forward_pre_hook(watch)
        return largest

    def all_reduce(self, partial: Tensor, order: str | None = None) -> Tensor:
        if self.group.size == 1:
            return partial
        if self.settings.invariance == "off" and self.settings.order is None:
            return ops.library_all_reduce(partial, self.group.channel.name)
        return ops.all_reduce(
            partial, str(self.settings.order or order or self.settings.reduction), self.group.channel.name
        )

    def _mlp(self, mlp: Mlp | Mixture, x: Tensor, batch: Batch) -> Tensor:
        """[T D] -> [T D]. Experts meet in the leaves' order in `batch` mode too, because DP changes who owns them."""
        if isinstance(mlp, Mlp):
            return self.all_reduce(mlp(x))
        if mlp.dispatches:
            return mlp.dispatched(x, batch.slots, batch.capacity)
        return self.all_reduce(mlp(x, batch.slots), "pairwise-narrow")

    def forward(self, batch: Batch, caches: Sequence[Tensor]) -> Tensor:
        """-> [T D] after the final norm, on every rank"""
        eps = self.config.norm_eps
        blocks: list[Block] = list(self.blocks)  # type: ignore[arg-type]
        next_norms = [block.attention_norm for block in blocks[1:]] + [self.final_norm]
        embedded = ops.embed(batch.tokens, self.embedding, self.shard.vocabulary.start)
        residual = self.all_reduce(_times(embedded, self.config.embedding_scale))
        x = ops.norm(residual, blocks[0].attention_norm, eps)
        for layer, block in enumerate(blocks):
            attended = self.all_reduce(block.attention(x, batch, caches[layer]))
            x, residual = ops.add_norm(attended, residual, block.mlp_norm, eps)
            x, residual = ops.add_norm(self._mlp(block.mlp, x, batch), residual, next_norms[layer], eps)
        return x

    def logprobs(
        self, hidden: Tensor, targets: Tensor, draws: Tensor | None, *, nucleus: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """[T D], [T] -> the targets with BEST_TOKEN resolved or sampled, their logprobs, and the best tokens"""
        first, ranks = self.shard.vocabulary.start, self.group.size
        logits = (ops.library_logits if self.settings.invariance == "off" else ops.logits)(hidden, self.head)
        logits = _times(logits, self.config.logit_scale)
        best = self.group.all_gather(ops.best_logit(logits, first)).view(ranks, -1).amax(0)
        tokens = torch.where(targets == BEST_TOKEN, best_tokens := 0x7FFFFFFF - (best & 0x7FFFFFFF), targets)
        if draws is not None:
            whole = whole_rows(logits, vocabulary_borders(self.config, ranks), self.group)
            tokens = torch.where(draws[:, 0] > 0, sample(whole, best, draws, nucleus=nucleus), tokens)
        terms = self.group.all_gather(ops.softmax_terms(logits, best, tokens, first)).view(ranks, -1, 2).sum(0)
        return tokens, ops.logprobs(terms), best_tokens
