"""Gives a digest of the weights that a rank has in common with its peers in the other DP replicas."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from samesum.core.numerics.tensor_digests import word_at
from samesum.torch_backend.nn import CausalLM
from samesum.torch_backend.nn.experts import GroupedLinear
from samesum.torch_backend.nn.weights.fp8 import is_quantized
from samesum.torch_backend.nn.weights.shards import shards_of
from samesum.torch_backend.training.digester import Digester, PlacedRun
from samesum.torch_backend.training.slots import Slot

# A step reads one of this many parts of each tensor that is not trained. An adapter's step is too short to read all.
TURNS = 8


def _as_integers(tensor: Tensor) -> Tensor:
    """View a contiguous tensor as flat integers of 4 bytes, or of one if its size or its start does not allow that."""
    as_bytes = tensor.data.view(-1).view(torch.uint8)
    return as_bytes if len(as_bytes) % 4 or as_bytes.storage_offset() % 4 else as_bytes.view(torch.int32)


def _by_address(tensors: Iterable[Tensor]) -> dict[int, Tensor]:
    """Return the tensors that have elements as integers, in their order. A tied one comes once."""
    return {tensor.data_ptr(): _as_integers(tensor) for tensor in tensors if tensor.numel()}


def _replicated(model: CausalLM, *, with_experts: bool) -> Iterator[Tensor]:
    """Yield a model's parameters and FP8 scales, with or without those of the routed experts."""
    for shard in shards_of(model):
        if with_experts or not isinstance(shard.layer, GroupedLinear):
            yield shard.parameter
            if is_quantized(shard):
                yield shard.layer.get_buffer("scales")


class SharedWeights:
    """Digests the parameters of the sliced `slots` and the other tensors of the base `model`, as kernels read them.

    `with_experts` says whether the replicas hold the same routed experts.
    """

    def __init__(self, model: CausalLM, slots: Sequence[Slot], *, with_experts: bool) -> None:
        trained = _by_address(slot.weight for slot in slots if slot.is_sliced)
        replicated = _by_address(_replicated(model, with_experts=with_experts))
        untrained = [values for address, values in replicated.items() if address not in trained]
        self._digesters = []
        for turn in range(TURNS):
            parts = [*trained.values(), *(values.tensor_split(TURNS)[turn] for values in untrained)]
            self._digesters.append(Digester(PlacedRun(part, word_at(str(index))) for index, part in enumerate(parts)))

    def digest(self, step: int) -> int:
        """Return the digest of the trained parameters, and of this step's part of the other tensors."""
        return self._digesters[step % TURNS].digest()
