"""Trees of additions over ranks. A tree is a rank, or a pair of trees."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import TypeAlias, TypeVar

Tree: TypeAlias = "int | tuple[Tree, Tree]"
Term = TypeVar("Term")


def fold(trees: Iterable[Tree]) -> Tree:
    """Join trees from left to right: ((a + b) + c) + ..."""
    return reduce(lambda left, right: (left, right), trees)


def rotation(ranks: int, first: int) -> Tree:
    """Return the tree that adds the ranks one by one round the ring, starting at `first`."""
    return fold((first + step) % ranks for step in range(ranks))


def pairwise(ranks: int) -> Tree:
    """Return the tree that joins neighbours level by level. An odd one out is carried to the next level."""
    level: list[Tree] = list(range(ranks))
    while len(level) > 1:
        level = [fold(level[i : i + 2]) for i in range(0, len(level), 2)]
    return level[0]


def interleaved(ranks: int, lanes: int) -> Tree:
    """Return the tree in which each of `lanes` accumulators adds every `lanes`-th rank, and these are then folded."""
    return fold(fold(range(lane, ranks, lanes)) for lane in range(min(lanes, ranks)))


def nccl_tree(ranks: int, node: int = 0) -> Tree:
    """Return NCCL's binary tree over one-GPU nodes. A node adds its children's sums to its own value."""
    if node == 0:
        children = [1 << ((ranks - 1).bit_length() - 1)] if ranks > 1 else []
    else:
        below = above = (node & -node) // 2
        while node + above >= ranks:
            above //= 2
        children = [node + offset for offset in (-below, above) if offset]
    return fold([node, *(nccl_tree(ranks, child) for child in children)])


def depths(tree: Tree) -> dict[int, int]:
    """Return how many additions each rank's term goes through."""
    if isinstance(tree, int):
        return {tree: 0}
    return {rank: depth + 1 for side in tree for rank, depth in depths(side).items()}


def text(tree: Tree) -> str:
    """Write a tree as a formula, such as ((0 + 1) + 2)."""
    return str(tree) if isinstance(tree, int) else f"({text(tree[0])} + {text(tree[1])})"


def canonical(tree: Tree) -> Tree:
    """Return the tree with the lowest rank first in every addition. That keeps the sum, as addition commutes."""
    if isinstance(tree, int):
        return tree
    left, right = sorted(map(canonical, tree), key=lambda side: min(depths(side)))
    return left, right


def from_subtree_sizes(ranks: Sequence[int], sizes: Mapping[tuple[int, int], int]) -> "Tree | None":
    """Rebuild a canonical tree over the ascending `ranks`, or return None if no tree fits.

    `sizes[a, b]` is the number of ranks in the smallest subtree that holds both a and b, for a < b.
    """
    if len(ranks) == 1:
        return ranks[0]
    right = [rank for rank in ranks[1:] if sizes[ranks[0], rank] == len(ranks)]
    left = [rank for rank in ranks if rank not in right]
    if not right or any(sizes[min(a, b), max(a, b)] != len(ranks) for a in left for b in right):
        return None
    left_tree, right_tree = from_subtree_sizes(left, sizes), from_subtree_sizes(right, sizes)
    return None if left_tree is None or right_tree is None else (left_tree, right_tree)


@dataclass(frozen=True)
class Sum:
    """How one element is summed: along `tree` in fp32, rounded to the dtype after each add if `narrow`."""

    tree: Tree
    narrow: bool

    def evaluate(
        self, terms: Sequence[Term], add: Callable[[Term, Term], Term], to_dtype: Callable[[Term], Term]
    ) -> Term:
        """Return the sum of `terms`, given a backend's fp32 addition and its rounding to the dtype."""
        if self.narrow:
            return _walk(self.tree, terms, lambda a, b: to_dtype(add(a, b)))
        return to_dtype(_walk(self.tree, terms, add))


def _walk(tree: Tree, terms: Sequence[Term], add: Callable[[Term, Term], Term]) -> Term:
    """Add up the terms along a tree.

    This is no closure, because a recursive one refers to itself, and keeps the terms until the next garbage collection.
    """
    return terms[tree] if isinstance(tree, int) else add(_walk(tree[0], terms, add), _walk(tree[1], terms, add))
