"""Finds the tokens that a repetition penalty applies to. A row has seen those of its path, up to its own."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from samesum.core.training.prefix_tree import PrefixTree
from samesum.torch_backend.arrays import upload

_NEVER_SEEN = torch.iinfo(torch.int32).max


class SeenTokens(NamedTuple):
    """Holds the paths of all branches one after the other, as P places. All tensors are int64."""

    tokens: Tensor  # [P]: the token that is read in each place
    rows: Tensor  # [P]: the row that reads it
    paths: Tensor  # [P]: the branch whose path has the place
    row_branches: Tensor  # [T]: the branch of each row
    spans: Tensor  # [T 2]: the first and the last place that each row has seen
    branch_count: int

    @classmethod
    def of(cls, inputs: Tensor, tree: PrefixTree) -> "SeenTokens":
        """Describe the rows of a tree, which read the tokens `inputs` [T]."""
        branches = np.arange(len(tree.lengths))
        path_lengths = np.array(tree.stops, np.int64)
        row_branches = branches.repeat(tree.lengths)
        first_places = (path_lengths.cumsum() - path_lengths)[row_branches]
        rows = upload(np.concatenate([np.zeros(0, np.int64), *tree.paths()]), inputs.device)
        return cls(
            tokens=inputs[rows],
            rows=rows,
            paths=upload(branches.repeat(path_lengths), inputs.device),
            row_branches=upload(row_branches, inputs.device),
            spans=upload(np.stack([first_places, first_places + tree.positions()], axis=1), inputs.device),
            branch_count=len(branches),
        )

    def among(self, rows: Tensor) -> "SeenTokens":
        """Keep only these rows, which ascend and may repeat. A token then counts from the first that has seen it."""
        return self._replace(
            rows=torch.searchsorted(rows, self.rows), row_branches=self.row_branches[rows], spans=self.spans[rows]
        )

    def first_seen(self, tokens: range) -> Tensor:
        """Return int32 [branches n]: the first row of each path that has seen each of these `tokens`."""
        size = self.branch_count * len(tokens)
        is_outside = (self.tokens < tokens.start) | (self.tokens >= tokens.stop)
        entries = torch.where(is_outside, size, self.paths * len(tokens) + self.tokens - tokens.start)
        table = self.rows.new_full((size + 1,), _NEVER_SEEN, dtype=torch.int32)  # the last entry is spare
        table.scatter_reduce_(0, entries, self.rows.int(), "amin")
        return table[:-1].view(self.branch_count, len(tokens))
