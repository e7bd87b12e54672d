"""Which heads, MLP columns and vocabulary rows a rank owns, and where its dot products restart."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple, Protocol

from samesum.core.errors import InputError
from samesum.core.numerics import trees
from samesum.core.numerics.constants import LEAVES, MLP_UNIT, VOCABULARY_UNIT
from samesum.core.numerics.formats import ceil_div
from samesum.core.numerics.fp8 import BLOCK, BLOCKWISE


def cut_points(length: int, unit: int, parts: int) -> tuple[int, ...]:
    """Return the `parts + 1` borders that cut `length` at multiples of `unit`. Parts may be empty."""
    units = ceil_div(length, unit)
    return tuple(min(ceil_div(part * units, parts) * unit, length) for part in range(parts + 1))


def leaf_unit(unit: int, scheme: str | None) -> int:
    """Return the unit at which K may be cut. With block scales, no cut may run through a block."""
    return math.lcm(unit, BLOCK) if scheme == BLOCKWISE else unit


def leaf_borders(length: int, leaves: int, scheme: str | None = None, unit: int = MLP_UNIT) -> tuple[int, ...]:
    """Check a leaf count and a unit that a user gave to an op, and return the borders of the leaves."""
    if leaves not in (1, 2, 4, LEAVES):
        raise InputError(f"leaves is {leaves!r}; use 1, 2, 4 or {LEAVES}")
    if not isinstance(unit, int) or unit < 1:
        raise InputError(f"unit is {unit!r}; use a whole number of at least 1")
    return cut_points(length, leaf_unit(unit, scheme), leaves)


def equal_borders(outputs: int, leaves: int) -> tuple[int, ...]:
    """Return the borders that cut a matmul's outputs into equal leaves, for the gradient of its input."""
    if leaves not in (1, 2, 4, LEAVES) or outputs % leaves:
        raise InputError(f"output_leaves is {leaves!r}; use 1, 2, 4 or {LEAVES}, and a divisor of N = {outputs}")
    return tuple(leaf * outputs // leaves for leaf in range(leaves + 1))


def owned_leaves(ranks: int, rank: int, leaves: int = LEAVES) -> range:
    """Return a rank's leaves: the subtree that sits where `rank` sits in the pairwise tree over `ranks`."""
    depths = trees.depths(trees.pairwise(ranks))
    first = sum(leaves >> depths[earlier_rank] for earlier_rank in range(rank))
    return range(first, first + (leaves >> depths[rank]))


def expert_borders(experts: int, ranks: int, leaves: int = LEAVES) -> tuple[int, ...]:
    """Return each rank's first expert, and then the expert count.

    An expert is never split: the leaves are ranges of expert ids.
    """
    borders = cut_points(experts, 1, leaves)
    return (*(borders[owned_leaves(ranks, rank, leaves).start] for rank in range(ranks)), experts)


@dataclass(frozen=True)
class Cuts:
    """A rank's part of a row-parallel K: the borders of its chains, in columns of the whole K."""

    borders: tuple[int, ...]

    @property
    def columns(self) -> range:
        """Return the columns of the whole K that the rank holds."""
        return range(self.borders[0], self.borders[-1])

    @property
    def local(self) -> list[int]:
        """Return the borders, counted from the rank's first column."""
        return [border - self.borders[0] for border in self.borders]


def vocabulary_borders(vocabulary: int, ranks: int) -> tuple[int, ...]:
    """Return each rank's first token id, and then the vocabulary's size.

    A rank owns whole leaves, unless there are more ranks than leaves.
    """
    if ranks > LEAVES:
        return cut_points(vocabulary, VOCABULARY_UNIT, ranks)
    borders = cut_points(vocabulary, VOCABULARY_UNIT, LEAVES)
    return (*(borders[owned_leaves(ranks, rank).start] for rank in range(ranks)), vocabulary)


class KvCopy(NamedTuple):
    """A leaf's copy of a KV head that it reads. The copy's gradient comes only from that leaf's query heads."""

    leaf: int
    kv_head: int
    first: int  # those query heads are range(first, stop)
    stop: int


def kv_copies(head_borders: Sequence[int], group: int) -> tuple[KvCopy, ...]:
    """Return the KV head copies of the leaves between `head_borders`. A KV head serves `group` query heads."""
    return _kv_copies(tuple(head_borders), group)


@lru_cache(maxsize=256)
def _kv_copies(head_borders: tuple[int, ...], group: int) -> tuple[KvCopy, ...]:
    copies = []
    for leaf, (start, stop) in enumerate(pairwise(head_borders)):
        if stop <= start:
            continue
        for kv_head in range(start // group, ceil_div(stop, group)):
            copies.append(KvCopy(leaf, kv_head, max(kv_head * group, start), min((kv_head + 1) * group, stop)))
    return tuple(copies)


class Heads(Protocol):
    """The sizes by which a token mixer's heads are divided among the ranks."""

    @property
    def heads(self) -> int:
        """Return the number of query heads."""

    @property
    def heads_per_kv(self) -> int:
        """Return the number of query heads that each KV head serves."""

    @property
    def value_size(self) -> int:
        """Return the size of a head's output."""


@dataclass(frozen=True)
class Shard:
    """What one rank of a TP group holds of any layer."""

    ranks: int = 1
    rank: int = 0
    in_leaves: bool = True  # whether K is cut into the 8 leaves, or once per rank
    quantization: str | None = None

    def cuts(self, length: int, unit: int = MLP_UNIT) -> Cuts:
        """Return this rank's part of a K of this `length`, which is cut at multiples of `unit`."""
        if self.in_leaves:
            part_count = LEAVES
            owned = owned_leaves(self.ranks, self.rank)
        else:
            part_count = self.ranks
            owned = range(self.rank, self.rank + 1)
        borders = cut_points(length, leaf_unit(unit, self.quantization), part_count)
        return Cuts(borders[owned.start : owned.stop + 1])

    @property
    def in_backward(self) -> "Shard":
        """Return the shard for the backward pass, which uses leaves in any mode if the rank count divides them."""
        return replace(self, in_leaves=self.in_leaves or not LEAVES % self.ranks)

    def head_cuts(self, spec: Heads) -> Cuts:
        """Return this rank's part of the heads' outputs, which are the K of the output projection."""
        return self.cuts(spec.heads * spec.value_size, spec.value_size)

    def heads(self, spec: Heads) -> range:
        """Return the query heads that this rank holds."""
        columns = self.head_cuts(spec).columns
        return range(columns.start // spec.value_size, columns.stop // spec.value_size)

    def kv_heads(self, spec: Heads) -> range:
        """Return the KV heads that this rank's query heads read. Neighbouring ranks may hold copies of one."""
        heads = self.heads(spec)
        group = spec.heads_per_kv
        return range(heads.start // group, ceil_div(heads.stop, group)) if heads else range(0)

    def vocabulary(self, size: int) -> range:
        """Return the token ids whose rows this rank holds, in a vocabulary of this `size`."""
        return range(*vocabulary_borders(size, self.ranks)[self.rank : self.rank + 2])

    def vocabulary_cuts(self, size: int) -> Cuts:
        """Return this rank's part of the vocabulary, cut into the chains that sum the gradient of the head's input."""
        return replace(self, in_leaves=self.ranks <= LEAVES, quantization=None).cuts(size, VOCABULARY_UNIT)
