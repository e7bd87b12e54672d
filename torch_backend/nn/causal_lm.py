"""The model that the engine runs, in plain tensor-parallel form: row-parallel matmul, all-reduce, add and norm.

Its modules have transformers' names. `forward` never branches on the token count, so it can be traced once, and the
passes rewrite that graph.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self, cast

import torch
from torch import Tensor, nn

from samesum.core.errors import InputError
from samesum.core.model.checkpoint import open_checkpoint
from samesum.core.model.spec import BlockSpec, MlpSpec, ModelSpec, require_part
from samesum.core.model.tensors import norm_names
from samesum.core.numerics.formats import dtype_name
from samesum.core.numerics.orders import Order
from samesum.core.scheduling.memory import model_bytes, require_host_memory
from samesum.core.text.prompts import as_tokens, require_fit
from samesum.torch_backend.nn.attention import Attention
from samesum.torch_backend.nn.batch import Batch
from samesum.torch_backend.nn.experts import Experts
from samesum.torch_backend.nn.latent_attention import LatentAttention
from samesum.torch_backend.nn.layout import Layer, Layout
from samesum.torch_backend.nn.mlp import Mlp
from samesum.torch_backend.nn.norm import RMSNorm
from samesum.torch_backend.nn.vocabulary import Embedding, Head
from samesum.torch_backend.nn.weights.loading import load_weights
from samesum.torch_backend.ranks.group import Group

ROWS_AT_ONCE = 8192  # `logprobs` takes whole sequences until a pass has this many tokens


class Block(nn.Module):
    def __init__(self, width: int, spec: BlockSpec, layout: Layout) -> None:
        super().__init__()
        scale, self._norm_names = spec.residual_scale, norm_names(spec)
        for name in self._norm_names.values():
            self.add_module(name, RMSNorm(width, eps=spec.norm_eps, offset=spec.norm_offset, layout=layout))
        attention = LatentAttention if spec.attention.latent else Attention
        self.self_attn = attention(width, spec.attention, output_scale=scale, layout=layout)
        self.mlp = (
            Mlp(width, spec.mixer, output_scale=scale, layout=layout)
            if isinstance(spec.mixer, MlpSpec)
            else Experts(width, spec.mixer, output_scale=scale, layout=layout)
        )

    @property
    def norms(self) -> dict[str, RMSNorm]:
        """By the name of its result."""
        return {op: getattr(self, name) for op, name in self._norm_names.items()}

    def forward(self, x: Tensor, residual: Tensor | None, batch: Batch, cache: Tensor | None) -> tuple[Tensor, Tensor]:
        """The next norm adds the result to the residual."""
        norms = self.norms
        x, residual = (norms["attention_norm"](x), x) if residual is None else norms["attention_norm"](x, residual)
        x = self.self_attn(x, batch, cache)
        if "attention_output_norm" in norms:
            x = norms["attention_output_norm"](x)
        x, residual = norms["mlp_norm"](x, residual)
        x = self.mlp(x) if isinstance(self.mlp, Mlp) else self.mlp(x, batch)
        return norms["mlp_output_norm"](x) if "mlp_output_norm" in norms else x, residual


class Decoder(nn.Module):
    def __init__(self, spec: ModelSpec, layout: Layout) -> None:
        super().__init__()
        scale = spec.embedding_scale_in(dtype_name(layout.dtype))
        self.embed_tokens = Embedding(spec.vocabulary, spec.width, scale=scale, layout=layout)
        self.layers = nn.ModuleList(Block(spec.width, block, layout) for block in spec.blocks)
        self.norm = RMSNorm(spec.width, eps=spec.norm_eps, offset=spec.norm_offset, layout=layout)

    def forward(self, tokens: Tensor, batch: Batch, caches: Sequence[Tensor] | None) -> Tensor:
        x, residual = self.embed_tokens(tokens), None
        for layer, block in enumerate(self.layers):
            x, residual = block(x, residual, batch, None if caches is None else caches[layer])
        return self.norm(x, residual)[0]


class CausalLM(Layer):
    """`from_pretrained` makes one with its weights. All ranks make the same calls with the same tokens."""

    def __init__(self, spec: ModelSpec, *, layout: Layout | None = None) -> None:
        super().__init__(layout)
        self.spec = require_part("the spec", spec, ModelSpec)
        self.model = Decoder(spec, self.layout)
        self.lm_head = Head(spec.vocabulary, spec.width, scale=spec.logit_scale, cap=spec.logit_cap, layout=self.layout)
        if spec.tied_head:
            self.lm_head.weight = self.model.embed_tokens.weight

    @classmethod
    def from_pretrained(
        cls,
        model: str | Path,
        *,
        group: Group | None = None,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype = "auto",
        invariance: str = "full",
        order: str | Order | None = None,
        quantization: str | None = None,
        revision: str | None = None,
        layers: int | None = None,
        load_format: str = "auto",
        seed: int = 0,
        max_model_len: int | None = None,
        bits_version: int | None = None,
    ) -> Self:
        """From a hub name, a folder or a preset. `group` and `device` are `Layout`'s, and the rest the engine's."""
        checkpoint = open_checkpoint(
            model,
            revision=revision,
            layers=layers,
            load_format=load_format,
            seed=seed,
            quantization=quantization,
            max_model_len=max_model_len,
        )
        spec = checkpoint.spec
        dtype = checkpoint.default_dtype() if dtype == "auto" else dtype
        layout = Layout(
            group,
            device=device,
            dtype=dtype,
            invariance=invariance,
            order=order,
            quantization=spec.quantization,
            bits_version=bits_version,
        )
        if layout.device.type == "cpu":
            require_host_memory(model_bytes(spec, dtype_name(layout.dtype), 0) // layout.size)
        load_weights(loaded := cls(spec, layout=layout), checkpoint)
        if group:
            with group.channel.patiently():  # a peer may read its shard more slowly
                group.channel.peers.agree("the end of loading")
        return loaded

    @property
    def blocks(self) -> list[Block]:
        return cast(list[Block], list(self.model.layers))

    def forward(self, tokens: Tensor, batch: Batch, caches: Sequence[Tensor] | None = None) -> Tensor:
        """[T] -> [T D] after the final norm, on every rank"""
        return self.model(tokens, batch, caches)

    def logprobs(self, token_ids: Iterable[Sequence[int]], *, temperature: float = 1.0) -> list[Tensor]:
        """For each sequence, float32: the logprob of each token after the first. They are `Engine.score`'s."""
        if isinstance(token_ids, str) or not isinstance(token_ids, Iterable):
            raise InputError(f"token_ids is a {type(token_ids).__name__}; give a list of sequences of tokens")
        passes: list[list[tuple[int, ...]]] = []
        for index, given in enumerate(token_ids):
            tokens = require_fit(where := f"token_ids[{index}]", as_tokens(where, given), self.spec)
            if not passes or sum(map(len, passes[-1])) + len(tokens) > ROWS_AT_ONCE:
                passes.append([])
            passes[-1].append(tokens)
        return [own for sequences in passes for own in self._score(sequences, temperature)]

    def _score(self, sequences: list[tuple[int, ...]], temperature: float) -> Sequence[Tensor]:
        lengths = [len(tokens) - 1 for tokens in sequences]
        inputs, targets = (
            torch.tensor([token for tokens in sequences for token in tokens[part]], dtype=torch.int64, device="cpu").to(
                self.layout.device
            )
            for part in (slice(-1), slice(1, None))
        )
        if not any(lengths):
            return inputs.float().split(lengths)
        hidden = self(inputs, Batch.of(self, lengths))
        return self.lm_head.logprobs(hidden, targets, temperature=temperature).split(lengths)
