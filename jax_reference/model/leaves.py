"""Which heads and columns each of the 8 leaves holds, and the sum over the leaves that hold copies of one."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from samesum.core.model.shards import Heads, Shard
from samesum.core.numerics.constants import LEAVES
from samesum.jax_reference.model.functions import pairwise_sum


def borders_of(leaves: np.ndarray) -> list[int]:
    """Return the first item of each leaf and then the item count, from each item's leaf in ascending order."""
    return np.searchsorted(leaves, range(LEAVES + 1)).tolist()


def take_or_zero(x: Array, indices: Sequence[int] | np.ndarray | Array, axis: int) -> Array:
    """Take `indices` along an axis, where an index of -1 gives zeros."""
    one_more = [(0, int(other == axis)) for other in range(x.ndim)]
    return jnp.take(
        jnp.pad(x, one_more), indices if isinstance(indices, Array) else np.array(indices), axis, mode="wrap"
    )


def across_leaves(terms: Array, leaves: np.ndarray, places: np.ndarray) -> Array:
    """Sum [terms ...] -> [places ...], in the pairwise fp32 tree over the leaves.

    Term i comes from `leaves[i]` and belongs to `places[i]`. A leaf gives each place one term at most.
    """
    by_leaf = jnp.full((places.max() + 1, *terms.shape[1:], LEAVES), -0.0)
    by_leaf = by_leaf.at[places, ..., leaves].set(terms)
    return pairwise_sum(by_leaf)[..., 0]


class LeafColumns(NamedTuple):
    """The columns of a projection's result as the leaves hold them, with a KV head or a key head once for each copy."""

    columns: np.ndarray  # [n]: the column of the whole result that each stands for
    leaves: np.ndarray  # [n]: the leaf that holds each

    @classmethod
    def of_heads(cls, heads: np.ndarray, leaves: np.ndarray, size: int) -> "LeafColumns":
        """Return the columns of these `heads`, each of which has `size` and is held by its entry of `leaves`."""
        return cls((heads[:, None] * size + np.arange(size)).ravel(), np.repeat(leaves, size))

    @classmethod
    def between(cls, borders: Sequence[int]) -> "LeafColumns":
        """Return the columns of leaves that lie between these borders, and so share none."""
        return cls(np.arange(borders[-1]), np.repeat(np.arange(len(borders) - 1), np.diff(borders)))

    @property
    def borders(self) -> list[int]:
        """The first of each leaf's columns, and then their count."""
        return borders_of(self.leaves)

    def add_copies(self, terms: Array) -> Array:
        """Turn a weight's gradient [n ...] into that of the whole weight, by adding any copies across the leaves."""
        if len(self.columns) > self.columns.max() + 1:
            return across_leaves(terms, self.leaves, self.columns)
        is_in_order = (np.diff(self.columns) > 0).all()
        return terms if is_in_order else terms[np.argsort(self.columns)]


class KvCopies(NamedTuple):
    """Each leaf has its own copy of every KV head that it reads, with a gradient from its own query heads only."""

    leaves: np.ndarray  # [copies]: the leaf that holds each copy
    kv_heads: np.ndarray  # [copies]: the KV head that it copies
    readers: np.ndarray  # [copies most]: the query heads that read it, padded with -1

    @classmethod
    def of(cls, spec: Heads, quantization: str | None = None) -> "KvCopies":
        """List the distinct pairs of a leaf and a KV head, ordered by leaf. Block scales move the leaves' borders."""
        shards = [Shard(LEAVES, leaf, quantization=quantization) for leaf in range(LEAVES)]
        leaf_of_head = [shard.rank for shard in shards for _ in shard.heads(spec)]
        kv_of_head = np.arange(spec.heads) // spec.heads_per_kv
        pairs = np.stack([leaf_of_head, kv_of_head])
        distinct, first_reader, counts = np.unique(pairs, axis=1, return_index=True, return_counts=True)
        places = np.arange(counts.max())
        readers = np.where(places < counts[:, None], first_reader[:, None] + places, -1)
        return cls(leaves=distinct[0], kv_heads=distinct[1], readers=readers)

    @property
    def reader_leaves(self) -> np.ndarray:
        """The leaf of each query head, [heads]."""
        return np.repeat(self.leaves, (self.readers >= 0).sum(axis=1))

    def query_columns(self, size: int) -> LeafColumns:
        """Return how the leaves hold a result that has `size` columns for each query head."""
        return LeafColumns.of_heads(np.arange(len(self.reader_leaves)), self.reader_leaves, size)

    def kv_columns(self, size: int) -> LeafColumns:
        """Return how the leaves hold a result that has `size` columns for each KV head."""
        return LeafColumns.of_heads(self.kv_heads, self.leaves, size)
