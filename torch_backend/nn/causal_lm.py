"""The model that the engine and the trainer run, in plain tensor-parallel form: matmul, all-reduce, add and norm.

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
from samesum.core.model.spec import ModelSpec, require_part
from samesum.core.numerics.formats import dtype_name
from samesum.core.numerics.orders import Order
from samesum.core.scheduling.memory import model_bytes, require_host_memory
from samesum.core.text.prompts import as_tokens, require_fit
from samesum.torch_backend.nn.batch import Batch
from samesum.torch_backend.nn.block import Block
from samesum.torch_backend.nn.layer import Layer
from samesum.torch_backend.nn.layout import Layout
from samesum.torch_backend.nn.norm import RMSNorm
from samesum.torch_backend.nn.vocabulary import Embedding, Head
from samesum.torch_backend.nn.weights.loading import load_weights
from samesum.torch_backend.ranks.group import Group

ROWS_AT_ONCE = 8192  # `logprobs` takes whole sequences until a pass has this many tokens


class Decoder(nn.Module):
    """The embedding, the blocks and the final norm."""

    def __init__(self, spec: ModelSpec, layout: Layout) -> None:
        super().__init__()
        scale = spec.embedding_scale_in(dtype_name(layout.dtype))
        self.embed_tokens = Embedding(spec.vocabulary, spec.width, scale=scale, layout=layout)
        self.layers = nn.ModuleList(Block(spec.width, block, layout) for block in spec.blocks)
        self.norm = RMSNorm(spec.width, eps=spec.norm_eps, offset=spec.norm_offset, layout=layout)

    def forward(self, tokens: Tensor, batch: Batch, caches: Sequence[Tensor] | None) -> Tensor:
        """Turn tokens [T] into hidden states [T D]. `caches` has a cache for each block."""
        x = self.embed_tokens(tokens)
        residual = None
        for layer, block in enumerate(self.layers):
            x, residual = block(x, residual, batch, None if caches is None else caches[layer])
        return self.norm(x, residual)[0]


class CausalLM(Layer):
    """A whole model, which `from_pretrained` makes with its weights. All ranks must make the same calls."""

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
        """Load this rank's shard of the model with this hub name, folder or preset.

        `group` and `device` are those of `Layout`, and the other options are the engine's. Raises `InputError` for a
        model that cannot be read, or does not fit in memory.
        """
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
        loaded = cls(spec, layout=layout)
        load_weights(loaded, checkpoint)
        if group:
            with group.channel.patiently():  # a peer may read its shard more slowly
                group.channel.peers.agree("the end of loading")
        return loaded

    @property
    def blocks(self) -> list[Block]:
        """The blocks, from the first to the last."""
        return cast(list[Block], list(self.model.layers))

    def forward(self, tokens: Tensor, batch: Batch, caches: Sequence[Tensor] | None = None) -> Tensor:
        """Turn tokens [T] into the hidden states [T D] after the final norm, on every rank."""
        return self.model(tokens, batch, caches)

    def logprobs(self, token_ids: Iterable[Sequence[int]], *, temperature: float = 1.0) -> list[Tensor]:
        """Return, for each sequence, the float32 logprob of each token after the first. They equal `Engine.score`'s."""
        if isinstance(token_ids, str) or not isinstance(token_ids, Iterable):
            raise InputError(f"token_ids is a {type(token_ids).__name__}; give a list of sequences of tokens")
        passes: list[list[tuple[int, ...]]] = []
        for index, sequence in enumerate(token_ids):
            name = f"token_ids[{index}]"
            tokens = require_fit(name, as_tokens(name, sequence), self.spec)
            if not passes or sum(map(len, passes[-1])) + len(tokens) > ROWS_AT_ONCE:
                passes.append([])
            passes[-1].append(tokens)
        return [logprobs for sequences in passes for logprobs in self._score(sequences, temperature)]

    def _score(self, sequences: list[tuple[int, ...]], temperature: float) -> Sequence[Tensor]:
        """Score some sequences in one forward pass."""

        def joined(part: slice) -> Tensor:
            tokens = [token for sequence in sequences for token in sequence[part]]
            return torch.tensor(tokens, dtype=torch.int64, device="cpu").to(self.layout.device)

        lengths = [len(tokens) - 1 for tokens in sequences]
        inputs = joined(slice(-1))
        targets = joined(slice(1, None))
        if not any(lengths):
            return inputs.float().split(lengths)
        hidden = self(inputs, Batch.of(self, lengths))
        return self.lm_head.logprobs(hidden, targets, temperature=temperature).split(lengths)
