"""The whole model: its embedding, its blocks, its final norm and its head."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from flax import nnx
from jax import Array

from samesum.core.model import tensors
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.shards import cut_points
from samesum.core.numerics.constants import LEAVES, VOCABULARY_UNIT
from samesum.core.progress import note
from samesum.jax_reference import ieee
from samesum.jax_reference.arrays import pad_rows, xp
from samesum.jax_reference.model import layers
from samesum.jax_reference.model.group import ONE_DEVICE, Group
from samesum.jax_reference.model.modules.block import Block
from samesum.jax_reference.model.modules.run import Pass
from samesum.jax_reference.model.parameters import parameter


class Decoder(nnx.Module):
    """Holds a checkpoint's weights in `dtype`. The functions of this module run it."""

    def __init__(self, checkpoint: Checkpoint, dtype: str, *, blocks: Any = None) -> None:
        """Read all the weights, but for the blocks' if a sequence of `blocks` is given."""
        self.name = checkpoint.name
        self.spec = checkpoint.spec
        self.dtype = dtype
        with ieee.float64_on_cpu():
            self.embedding = parameter(checkpoint, tensors.EMBEDDING, dtype)
            if blocks is None:
                blocks = nnx.List([Block(checkpoint, layer, dtype) for layer in range(self.spec.layers)])
            self.blocks: Sequence[Block] = blocks
            self.final_norm = parameter(checkpoint, tensors.FINAL_NORM, dtype)
            if not self.spec.tied_head:
                self.head = parameter(checkpoint, tensors.HEAD, dtype)

    def __getattr__(self, name: str) -> nnx.Param:
        """Give the embedding as a tied `head`.

        JAX flattens a parameter that two attributes hold into two leaves, which would split its gradient.
        """
        if name == "head":
            return self.embedding
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    @property
    def vocabulary_borders(self) -> tuple[int, ...]:
        """The first token of each of the vocabulary's leaves, and then its size."""
        return cut_points(self.spec.vocabulary, VOCABULARY_UNIT, LEAVES)


def embedded(model: Decoder, tokens: Any, group: Group = ONE_DEVICE) -> tuple[Array, Any]:
    """Return the scaled embeddings [T D] of the tokens [T], and a first residual of -0.0, which changes no sum."""
    scale = model.spec.embedding_scale_in(model.dtype)
    rows = group.embed(tokens, model.embedding.get_value(), model.vocabulary_borders)
    x = layers.times(rows, scale, model.dtype)
    return x, xp.full(x.shape, -0.0)


def hidden_states(model: Decoder, run: Pass, report: Callable[[str], None] = note) -> np.ndarray:
    """Run the blocks eagerly, and return the hidden states [T D] after the final norm, held in float64."""
    tokens = np.concatenate([chunk.tokens for chunk in run.chunks])
    x, residual = embedded(model, pad_rows(tokens, run.least_rows))
    run.keep(0, "embedding_sum", x)
    for layer in range(len(model.blocks)):  # no variable keeps a block, which may have been read for this step alone
        report(f"JAX: layer {layer + 1} of {len(model.blocks)}")
        x, residual = model.blocks[layer](x, residual, run)
    x, _ = run.add_norm(x, residual, model.final_norm, model.spec, len(model.blocks), "final")
    return np.asarray(x)[: len(tokens)]


def logits_of(model: Decoder, hidden: Any, arithmetic: str) -> Array:
    """Apply the head, the logit scale and any soft cap: [T D] -> fp32 [T V]."""
    logits = layers.logits(hidden, model.head.get_value(), arithmetic)
    logits = layers.times(logits, model.spec.logit_scale, "float32")
    if model.spec.logit_cap:
        return layers.soft_cap(logits, model.spec.logit_cap)
    return logits
