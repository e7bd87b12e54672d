"""What a layer asks of the devices that share its leaves."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from samesum.core.model.shards import Heads
from samesum.core.model.spec import ExpertsSpec
from samesum.core.model.spec.token_mixers.gated_delta import InputPart
from samesum.jax_reference.model import layers
from samesum.jax_reference.model.leaves import KvCopies, LeafColumns


class HeldHeads(NamedTuple):
    """A device's copies of KV heads and its query heads, by their indices on that device. -1 is padding."""

    kv_heads: np.ndarray  # [copies]: where the key and value projections' results have each copy
    readers: Any  # [copies most]: the query heads that read each copy
    places: Any  # [heads]: each query head's place in the flattened `readers`


class HeldExperts(NamedTuple):
    """How a mixture's experts are dealt to the devices."""

    borders: tuple[int, ...]  # each device's first expert, and then the expert count
    leaves: np.ndarray  # [E]: which of its device's leaves each expert belongs to
    leaf_count: int  # on each device


class Group:
    """One device that holds all the leaves and all the tokens, so that nothing moves.

    On a mesh a `MeshGroup` takes its place. A layer always gives `borders` as those of the whole model's leaves, and
    arrays as its device holds them.
    """

    def exchange_partials(self, partials: Array, leaves: int, dtype: str) -> Array:
        """Return the terms of the sum over all `leaves`, for this device's tokens, from its partials [parts T D]."""
        return partials

    def all_tokens(self, x: Any) -> Any:
        """Gather the tokens that SP has split: [T/r ...] -> [T ...]."""
        return x

    def own_tokens(self, x: Any) -> Any:
        """Keep this device's tokens under SP: [T ...] -> [T/r ...]."""
        return x

    def all_columns(self, x: Array, borders: Sequence[int], axis: int) -> Array:
        """Gather an axis of which each device has its leaves' part."""
        return x

    def own_columns(self, x: Any, borders: Sequence[int], axis: int) -> Any:
        """Keep this device's leaves' part of an axis."""
        return x

    def embed(self, tokens: Any, table: Array, borders: Sequence[int]) -> Array:
        """Look up the tokens [T] in a table of which this device has its leaves' rows -> [T/r D]."""
        return layers.embed(tokens, table)

    def table_rows(self, tokens: Array, borders: Sequence[int]) -> Array:
        """Return each token's row in this device's part of the table, or one past its end if it is not there."""
        return tokens

    def held_borders(self, borders: Sequence[int]) -> tuple[int, ...]:
        """Return the borders of this device's leaves, among the columns that it holds."""
        return tuple(borders)

    def first_leaf_bias(self, bias: Array | None) -> Array | None:
        """Return what this device's first leaf adds of a row-parallel layer's bias, which only leaf 0 has."""
        return bias

    def clear_empty_leaves(self, partials: Array, borders: Sequence[int]) -> Array:
        """Set to -0.0 the partials [parts T D] of leaves that hold only padding."""
        return partials

    def held_columns(self, columns: LeafColumns) -> np.ndarray:
        """Return where this device's result of a projection has each of its leaves' `columns`."""
        return columns.columns

    def add_copies(self, terms: Array, columns: LeafColumns) -> Array:
        """Turn a gradient for the `held_columns` into that of the weight as this device holds it."""
        return columns.add_copies(terms)

    def held_parts(
        self, parts: dict[str, InputPart], leaf_columns: Callable[[], Mapping[str, LeafColumns]]
    ) -> dict[str, InputPart]:
        """Return where each of a gated delta layer's `parts` lies in this device's input projections."""
        return parts

    def held_heads(self, copies: KvCopies) -> HeldHeads:
        """Return which of this device's query heads read each of its copies of a KV head."""
        return HeldHeads(copies.kv_heads, copies.readers, np.flatnonzero(copies.readers >= 0))

    def in_equal_groups(self, kv: Any, spec: Heads, quantization: str | None) -> Any:
        """Arrange keys or values [T kv d] so that each serves the same number of this device's query heads."""
        return kv

    def held_experts(self, spec: ExpertsSpec, leaves: np.ndarray) -> HeldExperts:
        """Return how the experts are dealt to the devices. `leaves` has each expert's leaf."""
        return HeldExperts((0, spec.count), leaves, spec.leaves)


ONE_DEVICE = Group()
