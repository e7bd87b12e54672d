"""Where the tokens of a forward pass stand in their sequences."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from samesum.core.errors import InputError
from samesum.core.model.attention_arguments import checked_lengths
from samesum.core.model.spec import AttentionSpec
from samesum.core.numerics.formats import ceil_div, next_power_of_two
from samesum.core.numerics.query_scale import QueryScale
from samesum.core.numerics.rope import Rope, rope_tables
from samesum.core.scheduling.batches import PADDING_TOKEN, BatchArrays, batch_arrays, whole_sequences
from samesum.core.scheduling.steps import Chunk, pages_for
from samesum.core.training.prefix_tree import PrefixTree
from samesum.torch_backend.arrays import to_torch, upload
from samesum.torch_backend.nn.layer import Layer

Tables = dict[str, tuple[Tensor, ...]]  # those of `position_tables`, by `table_key`


def table_key(spec: AttentionSpec) -> str:
    """Return a name that is the same for all layers which can share their `position_tables`."""
    return f"{spec.rope} {spec.rope_size} {spec.query_scale}"


def position_tables(
    rope: Rope, rope_size: int, query_scale: QueryScale | None, positions: int
) -> tuple[np.ndarray, ...]:
    """Return RoPE's cosines and sines [positions d/2], and then any factors of the queries [positions]."""
    cos, sin = rope_tables(rope, rope_size, positions)
    return (cos, sin) if query_scale is None else (cos, sin, query_scale.at(np.arange(positions)))


@lru_cache(maxsize=4)
def _tables_on(
    device: torch.device, rope: Rope, rope_size: int, query_scale: QueryScale | None, positions: int
) -> tuple[Tensor, ...]:
    with torch.inference_mode(False):  # a later call may be in grad mode
        return tuple(to_torch(table, device) for table in position_tables(rope, rope_size, query_scale, positions))


def tables_for(specs: Iterable[AttentionSpec], positions: int, device: torch.device) -> Tables:
    """Return the `position_tables` of these layers, for so many positions."""
    return {
        table_key(spec): _tables_on(device, spec.rope, spec.rope_size, spec.query_scale, positions) for spec in specs
    }


class Batch(NamedTuple):
    """What `Attention` and `Experts` need to know of their rows. Make one with `of`, as the fields may change."""

    # The first six and `host_extents` are described in `ops.softmax_attention`.
    # A layer with a window has slots and pages of its own.
    positions: Tensor
    slots: Tensor
    extents: Tensor
    pages: Tensor
    window_slots: Tensor
    window_pages: Tensor
    adapter_slots: Tensor  # int32, with each row's adapter. It is empty if no row has one.
    state_slots: Tensor  # as in `BatchArrays`. It is empty if no layer keeps a state.
    histories: Tensor  # the same
    host_extents: Tensor
    tables: Tables
    cache_pages: int  # the number of pages in a layer's cache
    capacity: int  # the most rows that any rank dispatches to experts
    plan: Tensor | None = None  # with which decode reads shared pages once
    window_plan: Tensor | None = None

    @classmethod
    def of(cls, model: nn.Module, lengths: Sequence[int]) -> "Batch":
        """Describe rows that are whole sequences of these lengths, one after the other, for the layers in `model`."""
        layers = [layer for layer in model.modules() if isinstance(layer, Layer)]
        if not layers:
            raise InputError(f"the {type(model).__name__} has no samesum layer")
        specs = {layer.spec for layer in layers if isinstance(getattr(layer, "spec", None), AttentionSpec)}
        layout = layers[0].layout
        tree = PrefixTree.unshared(checked_lengths(lengths))
        return batch_of(specs, tree, layout.device, layout.size)  # type: ignore[arg-type]


def _tree_arrays(tree: PrefixTree) -> BatchArrays:
    """Lay out a tree's branches on consecutive pages, each as a chunk behind the pages of its path."""
    if not any(tree.starts):
        return whole_sequences(tree.lengths)
    chunks = [
        Chunk(start, (PADDING_TOKEN,) * length, (), tuple(pages.tolist()))
        for start, length, pages in zip(tree.starts, tree.lengths, tree.page_paths(), strict=True)
    ]
    return batch_arrays(chunks, sum(tree.lengths), pages_for(max(tree.stops)), padding_apart=False)


def batch_of(specs: Iterable[AttentionSpec], tree: PrefixTree, device: torch.device, ranks: int = 1) -> Batch:
    """Describe the rows of a tree, or of whole sequences, for attention layers of these specs on so many TP ranks."""
    arrays = _tree_arrays(tree)
    slots = upload(arrays.slots, device)
    pages = upload(arrays.pages, device)
    return Batch(
        positions=upload(arrays.positions, device),
        slots=slots,
        extents=upload(arrays.extents, device),
        pages=pages,
        window_slots=slots,
        window_pages=pages,
        adapter_slots=slots.new_empty(0, dtype=torch.int32),
        state_slots=to_torch(arrays.state_slots, device),
        histories=to_torch(arrays.histories, device),
        host_extents=to_torch(arrays.extents),
        tables=tables_for(specs, next_power_of_two(max(tree.stops, default=1)), device),
        cache_pages=sum(map(pages_for, tree.lengths)),
        capacity=ceil_div(sum(tree.lengths), ranks),
    )


def require_batch(batch: Batch | None, x: Tensor) -> None:
    """Raise `InputError` unless `batch` describes the rows of x."""
    if not isinstance(batch, Batch):
        raise InputError(f"the batch is a {type(batch).__name__}; give Batch.of(model, lengths)")
    if batch.slots.shape[0] != x.shape[0] or batch.slots.device != x.device:
        raise InputError(
            f"there are {len(x)} rows on {x.device}, but the batch has {len(batch.slots)} on {batch.slots.device}"
        )
