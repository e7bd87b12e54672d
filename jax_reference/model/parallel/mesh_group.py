"""The collectives of the model on a mesh, and where a device keeps its leaves.

All devices run one program, so each has room for the same number of leaves, and each leaf for as many columns as the
widest. Zeros fill the room that is left, and change no chain. A collective only moves bits: every sum is the
reference's own.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from samesum.core.model.shards import Heads, cut_points
from samesum.core.model.spec import ExpertsSpec
from samesum.core.model.spec.token_mixers.gated_delta import InputPart
from samesum.core.numerics.constants import LEAVES
from samesum.core.numerics.formats import DTYPES, ceil_div
from samesum.core.numerics.orders import Order, all_reduce_spans
from samesum.jax_reference import ieee
from samesum.jax_reference.collectives import sum_spans
from samesum.jax_reference.model import layers
from samesum.jax_reference.model.group import Group, HeldExperts, HeldHeads
from samesum.jax_reference.model.leaves import KvCopies, LeafColumns, borders_of, take_or_zero

TP = "tp"
DP = "dp"


def columns_by_rank(borders: Sequence[int], ranks: int) -> np.ndarray:
    """Deal the leaves between `borders` to the ranks, and return each rank's columns [ranks n], padded with -1."""
    leaves = len(borders) - 1
    table = np.full((ranks, ceil_div(leaves, ranks), max(np.diff(borders))), -1)
    for rank, (first, stop) in enumerate(pairwise(cut_points(leaves, 1, ranks))):
        for place, leaf in enumerate(range(first, stop)):
            table[rank, place, : borders[leaf + 1] - borders[leaf]] = range(borders[leaf], borders[leaf + 1])
    return table.reshape(ranks, -1)


def expert_borders(spec: ExpertsSpec, ranks: int) -> tuple[int, ...]:
    """Return each rank's first expert, and then the expert count. A rank has whole leaves."""
    leaf_borders = cut_points(spec.count, 1, spec.leaves)
    return tuple(leaf_borders[leaf] for leaf in cut_points(spec.leaves, 1, ranks))


def _look_up(values: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return `values[indices]`, with -1 for an index of -1."""
    return np.concatenate([values, np.full_like(values[:1], -1)])[indices]


@dataclass(frozen=True)
class MeshGroup(Group):
    """A device inside `shard_map`, with its place on the axis "tp". `Group` says what each method gives."""

    ranks: int
    rank: Array
    sequence_parallel: bool
    tokens: int = 0  # of the pack

    def for_pack(self, tokens: int) -> "MeshGroup":
        """Return the group for a pass over so many tokens."""
        return replace(self, tokens=tokens)

    def own_row(self, by_rank: Any) -> Array:
        """Select this device's row of a table: [ranks ...] -> [...]."""
        return jnp.asarray(by_rank)[self.rank]

    def _padded_tokens(self, x: Array, axis: int) -> Array:
        """Pad the tokens' axis with zeros, so that the ranks divide it."""
        return jnp.pad(x, [(0, -self.tokens % self.ranks * (other == axis)) for other in range(x.ndim)])

    def exchange_partials(self, partials: Array, leaves: int, dtype: str) -> Array:
        """Move the terms of an all-reduce, or under SP those of a reduce-scatter."""
        holds_a_subtree = leaves % self.ranks == 0
        if holds_a_subtree:  # then it adds its own leaves first, and sends one term
            spans = all_reduce_spans(Order("pairwise-narrow"), len(partials), partials[0].size, DTYPES[dtype].itemsize)
            partials = sum_spans(partials, spans, dtype)[None]
        if self.sequence_parallel:
            terms = lax.all_to_all(self._padded_tokens(partials, 1), TP, split_axis=1, concat_axis=0, tiled=True)
        else:
            terms = lax.all_gather(partials, TP, tiled=True)
        return terms if holds_a_subtree else terms[np.flatnonzero(columns_by_rank(range(leaves + 1), self.ranks) >= 0)]

    def all_tokens(self, x: Array) -> Array:
        return lax.all_gather(x, TP, tiled=True)[: self.tokens] if self.sequence_parallel else x

    def own_tokens(self, x: Array) -> Array:
        if not self.sequence_parallel:
            return x
        return self.own_row(self._padded_tokens(x, 0).reshape(self.ranks, -1, *x.shape[1:]))

    def all_columns(self, x: Array, borders: Sequence[int], axis: int) -> Array:
        gathered = lax.all_gather(x, TP, axis=axis, tiled=True)
        return jnp.take(gathered, np.flatnonzero(columns_by_rank(borders, self.ranks) >= 0), axis)

    def own_columns(self, x: Any, borders: Sequence[int], axis: int) -> Array:
        return take_or_zero(x, self.own_row(columns_by_rank(borders, self.ranks)), axis)

    def embed(self, tokens: Array, table: Array, borders: Sequence[int]) -> Array:
        rows = self.table_rows(tokens, borders)
        bits = jnp.where((rows < len(table))[:, None], ieee.to_bits(layers.embed(rows, table)), 0)
        return self.own_tokens(ieee.from_bits(lax.psum(bits, TP)))  # integers, of which only one is not zero

    def table_rows(self, tokens: Array, borders: Sequence[int]) -> Array:
        by_rank = columns_by_rank(borders, self.ranks)
        row_count = by_rank.shape[1]
        places = jnp.asarray(np.flatnonzero(by_rank >= 0))[tokens]
        return jnp.where(places // row_count == self.rank, places % row_count, row_count)

    def held_borders(self, borders: Sequence[int]) -> tuple[int, ...]:
        widest = int(max(np.diff(borders)))
        return tuple(leaf * widest for leaf in range(ceil_div(LEAVES, self.ranks) + 1))

    def first_leaf_bias(self, bias: Array | None) -> Array | None:
        if bias is None:
            return None
        no_bias = ieee.raw_bits(jnp.full_like(bias, -0.0))  # which changes no sum
        return lax.bitcast_convert_type(jnp.where(self.rank == 0, ieee.raw_bits(bias), no_bias), bias.dtype)

    def clear_empty_leaves(self, partials: Array, borders: Sequence[int]) -> Array:
        is_filled = self.own_columns(np.diff(borders) > 0, range(LEAVES + 1), 0)
        return jnp.where(is_filled[:, None, None], partials, -0.0)

    def held_columns(self, columns: LeafColumns) -> np.ndarray:
        """Return all of the result's columns, because the device's weight already has a copy for each leaf."""
        return np.arange(self.held_borders(columns.borders)[-1])

    def add_copies(self, terms: Array, columns: LeafColumns) -> Array:
        """Leave the copies' gradients apart. They are added as they return to where the weight is stored."""
        return terms

    def held_parts(
        self, parts: dict[str, InputPart], leaf_columns: Callable[[], Mapping[str, LeafColumns]]
    ) -> dict[str, InputPart]:
        """Return parts that follow each other in their projections."""
        columns = leaf_columns()
        row_counts: Counter[str] = Counter()
        held = {}
        for name, part in parts.items():
            held[name] = InputPart(part.projection, row_counts[part.projection] + self.held_columns(columns[name]))
            row_counts[part.projection] += len(held[name].rows)
        return held

    def held_heads(self, copies: KvCopies) -> HeldHeads:
        heads_by_rank = columns_by_rank(borders_of(copies.reader_leaves), self.ranks)
        copies_by_rank = columns_by_rank(borders_of(copies.leaves), self.ranks)
        _, head_on_device = np.nonzero(heads_by_rank >= 0)
        _, copy_on_device = np.nonzero(copies_by_rank >= 0)
        copy_of_head, place_in_copy = np.nonzero(copies.readers >= 0)
        places = copy_on_device[copy_of_head] * copies.readers.shape[1] + place_in_copy
        return HeldHeads(
            kv_heads=np.arange(copies_by_rank.shape[1]),
            readers=self.own_row(_look_up(_look_up(head_on_device, copies.readers), copies_by_rank)),
            places=self.own_row(_look_up(places, heads_by_rank)),
        )

    def in_equal_groups(self, kv: Array, spec: Heads, quantization: str | None) -> Array:
        """Give each query head a KV head of its own. One that is padding gets zeros."""
        heads = self.held_heads(KvCopies.of(spec, quantization))
        return take_or_zero(kv, heads.places // heads.readers.shape[1], 1)

    def held_experts(self, spec: ExpertsSpec, leaves: np.ndarray) -> HeldExperts:
        leaves_by_rank = columns_by_rank(range(spec.leaves + 1), self.ranks)
        _, leaf_on_device = np.nonzero(leaves_by_rank >= 0)
        return HeldExperts(expert_borders(spec, self.ranks), leaf_on_device[leaves], leaves_by_rank.shape[1])
