"""Finds the blocks of tokens that a batch's consecutive sequences share, and gives each sequence their results."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from samesum.core.training.packs import Sharing
from samesum.core.training.prefix_tree import PrefixTree, share_rows
from samesum.integrations.transformers.padding import Sequences
from samesum.torch_backend import ops
from samesum.torch_backend.arrays import to_numpy, to_torch


class SharedBatch(NamedTuple):
    """Holds a batch's sequences as a tree of T rows. `SharedRows` defines the arrays."""

    tree: PrefixTree
    tokens: np.ndarray
    targets: np.ndarray
    sharing: Sharing

    @property
    def target_of_tokens(self) -> np.ndarray:
        """The index of the target after each token that is read, through all sequences."""
        return np.concatenate(self.sharing.target_indices)

    @property
    def row_of_tokens(self) -> np.ndarray:
        """The row that reads each of those tokens."""
        return np.append(np.arange(len(self.tokens)), self.sharing.fork_rows)[self.target_of_tokens]


def shared_batch(input_ids: Tensor, sequences: Sequences, *, reads_last: bool) -> SharedBatch | None:
    """Lay out the sequences in `input_ids` [B T] as a tree, or return None if they share no block.

    With `reads_last`, a sequence's last token has a row too, whose target means nothing.
    """
    tokens = to_numpy(input_ids).ravel()[sequences.places]
    by_sequence = np.split(tokens, np.cumsum(sequences.lengths)[:-1])
    if reads_last:
        by_sequence = [np.append(sequence, 0) for sequence in by_sequence]
    with_rows = [sequence for sequence in by_sequence if len(sequence) > 1]
    if not with_rows:
        return None
    rows = share_rows([sequence.tolist() for sequence in with_rows])
    if len(rows.tokens) == sum(len(sequence) - 1 for sequence in with_rows):
        return None
    sharing = Sharing(rows.tree.starts, rows.fork_rows, rows.target_indices)
    return SharedBatch(rows.tree, rows.tokens, rows.targets, sharing)


def spread(values: Tensor, indices: np.ndarray) -> Tensor:
    """Return `values[indices]`, for `values` [N D]. A row's gradients are added in the order of `indices`, in fp32."""
    return ops.embed(to_torch(indices, values.device), values, first=0)
