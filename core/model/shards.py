"""Which heads, MLP columns and vocabulary rows a rank owns, and where its dot products restart."""

import math
from dataclasses import dataclass

from samesum.core.errors import InputError
from samesum.core.model.config import ModelConfig
from samesum.core.numerics import trees
from samesum.core.numerics.constants import LEAVES, MLP_UNIT
from samesum.core.numerics.formats import ceil_div
from samesum.core.numerics.fp8 import BLOCK, BLOCKWISE


def cut_points(length: int, unit: int, parts: int) -> tuple[int, ...]:
    """The `parts + 1` borders that cut `length` at multiples of `unit`. Parts may be empty."""
    units = ceil_div(length, unit)
    return tuple(min(ceil_div(part * units, parts) * unit, length) for part in range(parts + 1))


def leaf_unit(unit: int, scheme: str | None) -> int:
    """Under block scales, no cut of K may run through a block."""
    return math.lcm(unit, BLOCK) if scheme == BLOCKWISE else unit


def leaf_borders(length: int, leaves: int, scheme: str | None = None) -> tuple[int, ...]:
    """For the ops that users call with a count of leaves."""
    if leaves not in (1, 2, 4, LEAVES):
        raise InputError(f"leaves is {leaves!r}; use 1, 2, 4 or {LEAVES}")
    return cut_points(length, leaf_unit(MLP_UNIT, scheme), leaves)


def owned_leaves(ranks: int, rank: int) -> range:
    """The subtree of the 8 leaves that sits where `rank` sits in the pairwise tree over `ranks`."""
    depth = trees.depths(trees.pairwise(ranks))
    first = sum(LEAVES >> depth[before] for before in range(rank))
    return range(first, first + (LEAVES >> depth[rank]))


def expert_borders(experts: int, ranks: int) -> tuple[int, ...]:
    """Each rank's first expert, and the end. An expert is never split: the leaves are ranges of their ids."""
    leaves = cut_points(experts, 1, LEAVES)
    return (*(leaves[owned_leaves(ranks, rank).start] for rank in range(ranks)), experts)


@dataclass(frozen=True)
class Cuts:
    """A rank's part of a row-parallel K: the borders of its chains, in columns of the whole K."""

    borders: tuple[int, ...]

    @classmethod
    def of(cls, length: int, unit: int, ranks: int, rank: int, *, in_leaves: bool) -> "Cuts":
        parts = owned_leaves(ranks, rank) if in_leaves else range(rank, rank + 1)
        return cls(cut_points(length, unit, LEAVES if in_leaves else ranks)[parts.start : parts.stop + 1])

    @property
    def columns(self) -> slice:
        return slice(self.borders[0], self.borders[-1])

    @property
    def local(self) -> list[int]:
        """The borders, counted from the rank's first column."""
        return [border - self.borders[0] for border in self.borders]


@dataclass(frozen=True)
class Shard:
    attention: Cuts
    mlp: Cuts
    heads: range
    kv_heads: range  # every KV head that one of `heads` reads, so neighbours may hold copies
    vocabulary: range


def vocabulary_borders(config: ModelConfig, ranks: int) -> tuple[int, ...]:
    return cut_points(config.vocabulary, 16, ranks)


def shard_of(config: ModelConfig, ranks: int, rank: int, *, in_leaves: bool) -> Shard:
    size, group = config.head_size, config.heads_per_kv
    attention = Cuts.of(config.heads * size, leaf_unit(size, config.quantization), ranks, rank, in_leaves=in_leaves)
    heads = range(attention.borders[0] // size, attention.borders[-1] // size)
    return Shard(
        attention=attention,
        mlp=Cuts.of(config.mlp_width, leaf_unit(MLP_UNIT, config.quantization), ranks, rank, in_leaves=in_leaves),
        heads=heads,
        kv_heads=range(heads.start // group, ceil_div(heads.stop, group)) if heads else range(0),
        vocabulary=range(*vocabulary_borders(config, ranks)[rank : rank + 2]),
    )
