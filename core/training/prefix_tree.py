"""Lays out consecutive sequences as a tree that holds each shared block of 64 tokens once.

A sequence takes its first whole blocks from the branch before it, as far as their tokens agree. Its other rows are a
new branch. So the branches come depth first, and each is a prefill behind a cached prefix.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from samesum.core.numerics.constants import KEY_BLOCK


class PrefixTree(NamedTuple):
    """Says where each branch's rows lie, and which earlier rows they attend to.

    A branch's path is the rows of all its positions from 0 on. Those before its start are the previous branch's.
    """

    lengths: tuple[int, ...]  # the rows of each branch, at least 1
    starts: tuple[int, ...]  # each branch's first position, a multiple of 64

    @classmethod
    def unshared(cls, lengths: Sequence[int]) -> "PrefixTree":
        """Return the tree of whole sequences that share nothing."""
        return cls(tuple(lengths), (0,) * len(lengths))

    @classmethod
    def of_extents(cls, extents: Sequence[Sequence[int]]) -> "PrefixTree":
        """Return the tree whose branches have these extents: a first row, a number of rows, and a path's length."""
        return cls(tuple(rows for _, rows, _ in extents), tuple(stop - rows for _, rows, stop in extents))

    @property
    def first_rows(self) -> tuple[int, ...]:
        """The first row of each branch."""
        return tuple(accumulate(self.lengths, initial=0))[:-1]

    @property
    def stops(self) -> tuple[int, ...]:
        """The position after each branch's last, which is the length of its path."""
        return tuple(start + length for start, length in zip(self.starts, self.lengths, strict=True))

    def positions(self) -> np.ndarray:
        """Return each row's position in its sequences, as int64 [T]."""
        offsets = np.subtract(self.starts, self.first_rows, dtype=np.int64)
        return np.arange(sum(self.lengths)) + np.repeat(offsets, self.lengths)

    def paths(self) -> list[np.ndarray]:
        """Return each branch's path, as the int64 row of each position."""
        return _joined_to_ancestors(self.starts, self.lengths)

    def page_paths(self) -> list[np.ndarray]:
        """Return the int64 page of each block of each branch's path, if the branches fill consecutive pages."""
        shared_pages = [start // KEY_BLOCK for start in self.starts]
        return _joined_to_ancestors(shared_pages, [-(-length // KEY_BLOCK) for length in self.lengths])

    def readers(self, branch: int, position: int) -> range:
        """Return the branches whose paths hold this position of `branch`: that one, and its descendants from there."""
        stop = branch + 1
        while stop < len(self.starts) and self.starts[stop] > position:
            stop += 1
        return range(branch, stop)


def _joined_to_ancestors(shared_counts: Sequence[int], counts: Sequence[int]) -> list[np.ndarray]:
    """Number the branches' items consecutively, and put before each branch's the first items of the previous path."""
    paths = []
    path = np.zeros(0, np.int64)
    first = 0
    for shared_count, count in zip(shared_counts, counts, strict=True):
        path = np.concatenate([path[:shared_count], np.arange(first, first + count)])
        paths.append(path)
        first += count
    return paths


def shared_rows(inputs: np.ndarray, path_inputs: np.ndarray) -> int:
    """Count the rows in the whole blocks with which two sequences of input tokens both begin."""
    shorter = min(len(inputs), len(path_inputs))
    differences = np.flatnonzero(inputs[:shorter] != path_inputs[:shorter])
    common = int(differences[0]) if len(differences) else shorter
    return common // KEY_BLOCK * KEY_BLOCK


class SharedRows(NamedTuple):
    """The rows and targets of some sequences, each held once.

    Sequences that go on from a row with the same token share that target. Target t < T is the first of row t. A row
    at which sequences diverge is a fork, and its further targets come after those T.
    """

    tree: PrefixTree
    tokens: np.ndarray  # int64 [T]: the token that each row reads
    targets: np.ndarray  # int64 [T + F]
    fork_rows: np.ndarray  # int64 [F]: the row of each further target. A row's are in the sequences' order.
    target_indices: tuple[
        np.ndarray, ...
    ]  # for each sequence, the int64 index in `targets` of each token but its first


def share_rows(sequences: Sequence[Sequence[int]]) -> SharedRows:
    """Lay out sequences of at least two tokens as a tree. Each token but a sequence's last is read by a row."""
    arrays = [np.asarray(tokens, np.int64) for tokens in sequences]
    starts = []
    path_inputs = np.zeros(0, np.int64)
    for tokens in arrays:
        starts.append(shared_rows(tokens[:-1], path_inputs))
        if starts[-1] < len(tokens) - 1:
            path_inputs = tokens[:-1]

    branches = [(tokens, start) for tokens, start in zip(arrays, starts, strict=True) if start < len(tokens) - 1]
    tree = PrefixTree(
        lengths=tuple(len(tokens) - 1 - start for tokens, start in branches),
        starts=tuple(start for _, start in branches),
    )
    first_targets = np.concatenate([tokens[start + 1 :] for tokens, start in branches])

    further_targets: dict[tuple[int, int], int] = {}  # the index of each, by its row and token
    target_indices = []
    paths = iter(tree.paths())
    path = np.zeros(0, np.int64)
    for tokens, start in zip(arrays, starts, strict=True):
        if start < len(tokens) - 1:
            path = next(paths)
        indices = path[: len(tokens) - 1].copy()
        for position in np.flatnonzero(first_targets[indices] != tokens[1:]):
            row_and_token = (int(indices[position]), int(tokens[position + 1]))
            indices[position] = further_targets.setdefault(row_and_token, len(first_targets) + len(further_targets))
        target_indices.append(indices)

    return SharedRows(
        tree=tree,
        tokens=np.concatenate([tokens[start:-1] for tokens, start in branches]),
        targets=np.append(first_targets, np.array([token for _, token in further_targets], np.int64)),
        fork_rows=np.array([row for row, _ in further_targets], np.int64),
        target_indices=tuple(target_indices),
    )
