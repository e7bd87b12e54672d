"""Where the tokens of a forward pass stand in their sequences."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor, nn

from samesum.core.errors import InputError
from samesum.core.model.attention_arguments import checked_lengths
from samesum.core.model.spec import AttentionSpec
from samesum.core.numerics.formats import ceil_div, next_power_of_two
from samesum.core.numerics.rope import Rope, rope_tables
from samesum.core.scheduling.batches import whole_sequences
from samesum.core.scheduling.steps import pages_for
from samesum.torch_backend.arrays import to_torch
from samesum.torch_backend.nn.layout import Layer

Tables = dict[str, tuple[Tensor, Tensor]]  # RoPE's cosines and sines, by `table_key`


def table_key(spec: AttentionSpec) -> str:
    return f"{spec.rope} {spec.rope_size}"


@lru_cache(maxsize=4)
def _on_device(rope: Rope, head_size: int, positions: int, device: torch.device) -> tuple[Tensor, Tensor]:
    cos, sin = rope_tables(rope, head_size, positions)
    with torch.inference_mode(False):  # a later call may be in grad mode
        return to_torch(cos, device), to_torch(sin, device)


def tables_for(specs: Iterable[AttentionSpec], positions: int, device: torch.device) -> Tables:
    return {table_key(spec): _on_device(spec.rope, spec.rope_size, positions, device) for spec in specs}


class Batch(NamedTuple):
    """What `Attention` and `Experts` need to know of their rows. Make one with `of`: the fields may change."""

    positions: Tensor
    slots: Tensor
    extents: Tensor
    pages: Tensor
    window_slots: Tensor
    window_pages: Tensor
    host_extents: Tensor
    tables: Tables
    cache_pages: int
    capacity: int  # the most rows that any rank dispatches to experts

    @classmethod
    def of(cls, model: nn.Module, lengths: Sequence[int]) -> "Batch":
        """For the layers in `model`, and rows that are whole sequences of these lengths, one after the other."""
        layers = [layer for layer in model.modules() if isinstance(layer, Layer)]
        if not layers:
            raise InputError(f"the {type(model).__name__} has no samesum layer")
        specs = {spec for layer in layers if isinstance(spec := getattr(layer, "spec", None), AttentionSpec)}
        return batch_of(specs, checked_lengths(lengths), layers[0].layout.device, layers[0].layout.size)


def batch_of(specs: Iterable[AttentionSpec], lengths: Sequence[int], device: torch.device, ranks: int = 1) -> Batch:
    arrays = whole_sequences(lengths)
    positions, slots, extents, pages = (to_torch(x, device) for x in arrays[1:5])
    tables = tables_for(specs, next_power_of_two(max(lengths, default=1)), device)
    sizes = sum(map(pages_for, lengths)), ceil_div(sum(lengths), ranks)
    return Batch(positions, slots, extents, pages, slots, pages, to_torch(arrays.extents), tables, *sizes)


def require_batch(batch: Batch | None, x: Tensor) -> None:
    if not isinstance(batch, Batch):
        raise InputError(f"the batch is a {type(batch).__name__}; give Batch.of(model, lengths)")
    if batch.slots.shape[0] != x.shape[0] or batch.slots.device != x.device:
        raise InputError(
            f"there are {len(x)} rows on {x.device}, but the batch has {len(batch.slots)} on {batch.slots.device}"
        )
