"""Which heads, MLP columns and vocabulary rows a rank owns, and where its dot products restart."""

import math
from dataclasses import dataclass

from samesum.core.errors import InputError
from samesum.core.model.spec import AttentionSpec
from samesum.core.numerics import trees
from samesum.core.numerics.constants import LEAVES, MLP_UNIT, VOCABULARY_UNIT
from samesum.core.numerics.formats import ceil_div
from samesum.core.numerics.fp8 import BLOCK, BLOCKWISE


def cut_points(length: int, unit: int, parts: int) -> tuple[int, ...]:
    """The `parts + 1` borders that cut `length` at multiples of `unit`. Parts may be empty."""
    units = ceil_div(length, unit)
    return tuple(min(ceil_div(part * units, parts) * unit, length) for part in range(parts + 1))


def leaf_unit(unit: int, scheme: str | None) -> int:
    """Under block scales, no cut of K may run through a block."""
    return math.lcm(unit, BLOCK) if scheme == BLOCKWISE else unit


def leaf_borders(length: int, leaves: int, scheme: str | None = None, unit: int = MLP_UNIT) -> tuple[int, ...]:
    """For the ops that users call with a count of leaves."""
    if leaves not in (1, 2, 4, LEAVES):
        raise InputError(f"leaves is {leaves!r}; use 1, 2, 4 or {LEAVES}")
    if not isinstance(unit, int) or unit < 1:
        raise InputError(f"unit is {unit!r}; use a whole number of at least 1")
    return cut_points(length, leaf_unit(unit, scheme), leaves)


def owned_leaves(ranks: int, rank: int, leaves: int = LEAVES) -> range:
    """The subtree of the leaves that sits where `rank` sits in the pairwise tree over `ranks`."""
    depth = trees.depths(trees.pairwise(ranks))
    first = sum(leaves >> depth[before] for before in range(rank))
    return range(first, first + (leaves >> depth[rank]))


def expert_borders(experts: int, ranks: int, leaves: int = LEAVES) -> tuple[int, ...]:
    """Each rank's first expert, and the end. An expert is never split: the leaves are ranges of their ids."""
    borders = cut_points(experts, 1, leaves)
    return (*(borders[owned_leaves(ranks, rank, leaves).start] for rank in range(ranks)), experts)


@dataclass(frozen=True)
class Cuts:
    """A rank's part of a row-parallel K: the borders of its chains, in columns of the whole K."""

    borders: tuple[int, ...]

    @property
    def columns(self) -> range:
        return range(self.borders[0], self.borders[-1])

    @property
    def local(self) -> list[int]:
        """The borders, counted from the rank's first column."""
        return [border - self.borders[0] for border in self.borders]


def vocabulary_borders(vocabulary: int, ranks: int) -> tuple[int, ...]:
    return cut_points(vocabulary, VOCABULARY_UNIT, ranks)


@dataclass(frozen=True)
class Shard:
    """What one rank of a TP group holds of any layer."""

    ranks: int = 1
    rank: int = 0
    in_leaves: bool = True  # whether K is cut into the 8 leaves, or once per rank
    quantization: str | None = None

    def cuts(self, length: int, unit: int = MLP_UNIT) -> Cuts:
        parts = owned_leaves(self.ranks, self.rank) if self.in_leaves else range(self.rank, self.rank + 1)
        borders = cut_points(length, leaf_unit(unit, self.quantization), LEAVES if self.in_leaves else self.ranks)
        return Cuts(borders[parts.start : parts.stop + 1])

    def head_cuts(self, attention: AttentionSpec) -> Cuts:
        """Of the heads' results."""
        return self.cuts(attention.heads * attention.value_size, attention.value_size)

    def heads(self, attention: AttentionSpec) -> range:
        columns = self.head_cuts(attention).columns
        return range(columns.start // attention.value_size, columns.stop // attention.value_size)

    def kv_heads(self, attention: AttentionSpec) -> range:
        """Every KV head that one of `heads` reads, so neighbours may hold copies."""
        heads, group = self.heads(attention), attention.heads_per_kv
        return range(heads.start // group, ceil_div(heads.stop, group)) if heads else range(0)

    def cached_columns(self, attention: AttentionSpec) -> int:
        """For a token. Every rank has a copy of a latent."""
        return attention.latent.width if attention.latent else 2 * len(self.kv_heads(attention)) * attention.head_size

    def vocabulary(self, size: int) -> range:
        return range(*vocabulary_borders(size, self.ranks)[self.rank : self.rank + 2])
