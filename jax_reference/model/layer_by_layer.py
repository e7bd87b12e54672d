"""Runs a model that is too large for the machine's memory, by holding one block's weights at a time."""

from collections.abc import Iterator
from dataclasses import replace

from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.spec import ModelSpec
from samesum.core.scheduling.memory import model_bytes, require_host_memory
from samesum.jax_reference import ieee
from samesum.jax_reference.model.decoder import Decoder
from samesum.jax_reference.model.modules.block import Block


class _BlocksOnDisk:
    """Stands for a model's list of blocks. It reads a block whenever that is asked for, and keeps none."""

    def __init__(self, checkpoint: Checkpoint, dtype: str) -> None:
        self._checkpoint = checkpoint
        self._dtype = dtype

    def __len__(self) -> int:
        return self._checkpoint.spec.layers

    def __getitem__(self, layer: int) -> Block:
        with ieee.float64_on_cpu():
            return Block(self._checkpoint, layer, self._dtype)

    def __iter__(self) -> Iterator[Block]:
        return (self[layer] for layer in range(len(self)))


def _least_bytes(spec: ModelSpec, dtype: str) -> int:
    """Return the bytes of the embedding, the head and the largest block."""
    return max(model_bytes(replace(spec, blocks=(block,)), dtype, 0) for block in spec.block_counts)


class LayerByLayer(Decoder):
    """A decoder that holds only its embedding, final norm and head. Each step reads every block from the checkpoint.

    It serves `ReferenceRunner`, with the bits of a model that is held whole. It cannot be traced or trained.
    """

    def __init__(self, checkpoint: Checkpoint, dtype: str) -> None:
        require_host_memory(_least_bytes(checkpoint.spec, dtype))
        super().__init__(checkpoint, dtype, blocks=_BlocksOnDisk(checkpoint, dtype))
