"""Groups a step's sequences into packs.

A weight's gradient is a sum over tokens, so the tokens need a grouping that no layout changes.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from samesum.core.training.prefix_tree import PrefixTree, SharedRows, share_rows, shared_rows

# The token that ends a turn may be followed by a line break and then the EOS, as under Phi-3's template.
_MOST_TOKENS_AFTER_END = 2


class Sharing(NamedTuple):
    """What a pack whose sequences share rows has besides. `PrefixTree` and `SharedRows` define the fields."""

    starts: tuple[int, ...]
    fork_rows: np.ndarray
    target_indices: tuple[np.ndarray, ...]


class Pack(NamedTuple):
    """Whole sequences that run forward and backward together. Each token but a sequence's last has a row.

    With `sharing`, the T rows are the branches of a tree, and its forks have F further targets. Without, F is 0.
    """

    lengths: tuple[int, ...]  # the rows of each sequence, or of each branch
    tokens: np.ndarray  # int64 [T]
    targets: np.ndarray  # int64 [T + F]: the token that follows each row, and then the further targets
    grad: np.ndarray  # float32 [T + F]: the gradient of the loss with respect to each target's logprob
    grad_entropies: np.ndarray | None = None  # the same for the entropy in its place, or None if that is 0 throughout
    sharing: Sharing | None = None  # None if no row is shared

    @property
    def tree(self) -> PrefixTree:
        """The layout of the rows."""
        return PrefixTree(self.lengths, self.sharing.starts) if self.sharing else PrefixTree.unshared(self.lengths)

    def by_token(self, by_target: np.ndarray) -> np.ndarray:
        """Spread a value for each target over the sequences' tokens, without each sequence's first."""
        return by_target[np.concatenate(self.sharing.target_indices)] if self.sharing else by_target

    def teaches_to_end_with(self, token: int) -> bool:
        """Say whether the token is one of the last three in a run of rewarded targets."""
        is_rewarded = self.by_token(self.grad) < 0
        ends_run = is_rewarded & ~np.append(is_rewarded[1:], False)
        sequence_lengths = [len(indices) for indices in self.sharing.target_indices] if self.sharing else self.lengths
        sequence_ends = np.cumsum(sequence_lengths) - 1
        ends_run[sequence_ends] = is_rewarded[sequence_ends]
        is_near_end = ends_run
        for _ in range(_MOST_TOKENS_AFTER_END):
            is_near_end = is_near_end | np.append(is_near_end[1:], False)
        return bool((is_rewarded & is_near_end & (self.by_token(self.targets) == token)).any())


def sequences_by_pack(
    sequences: Sequence[Sequence[int]], pack_tokens: int, *, share_prefixes: bool = False
) -> list[range]:
    """Fill packs of up to `pack_tokens` tokens with the sequences, in the order given, and return each pack's indices.

    A sequence that is longer than a pack gets one to itself. A sequence of a single token has no row, and takes no
    room. It counts toward the pack before it, or the first. With `share_prefixes`, nor do the blocks that a sequence
    shares with its pack take room.
    """
    starts: list[int] = []
    room = 0
    path_inputs = np.zeros(0, np.int64)  # those of the pack's last branch
    for index, tokens in enumerate(sequences):
        if len(tokens) <= 1:
            continue
        inputs = np.asarray(tokens[:-1], np.int64) if share_prefixes else path_inputs
        shared = shared_rows(inputs, path_inputs) if share_prefixes else 0
        if len(tokens) - shared > room:
            starts.append(index if starts else 0)
            room = pack_tokens
            shared = 0
        room -= len(tokens) - shared
        if shared < len(inputs):
            path_inputs = inputs
    return [range(start, stop) for start, stop in pairwise([*starts, len(sequences)])]


def _gradient_by_target(rows: SharedRows, weights: Sequence[np.ndarray]) -> np.ndarray:
    """Return minus the sum of each target's weights, which are added in the sequences' order in fp32."""
    grad = np.full(len(rows.targets), -0.0, np.float32)
    with np.errstate(over="ignore", invalid="ignore"):  # The step refuses a gradient that is not finite.
        for indices, sequence_weights in zip(rows.target_indices, filter(len, weights), strict=True):
            grad[indices] -= np.asarray(sequence_weights, np.float32)
    return grad


def pack_of(
    sequences: Sequence[Sequence[int]],
    weights: Sequence[np.ndarray],
    entropy_weights: Sequence[np.ndarray] = (),
    *,
    share_prefixes: bool = False,
) -> Pack:
    """Join sequences into one pack, which with `share_prefixes` holds their shared blocks once.

    `weights` has an array for each sequence, with a weight for each target's logprob. The loss is minus the weighted
    sum. `entropy_weights` are the same for the entropies, or are empty.
    """
    with_rows = [tokens for tokens in sequences if len(tokens) > 1]
    lengths = tuple(len(tokens) - 1 for tokens in with_rows)
    weighs_entropy = any(row.any() for row in entropy_weights)
    if share_prefixes and (rows := share_rows(with_rows)).tree.lengths != lengths:
        return Pack(
            lengths=rows.tree.lengths,
            tokens=rows.tokens,
            targets=rows.targets,
            grad=_gradient_by_target(rows, weights),
            grad_entropies=_gradient_by_target(rows, entropy_weights) if weighs_entropy else None,
            sharing=Sharing(rows.tree.starts, rows.fork_rows, rows.target_indices),
        )
    return Pack(
        lengths=lengths,
        tokens=np.concatenate([tokens[:-1] for tokens in with_rows], dtype=np.int64),
        targets=np.concatenate([tokens[1:] for tokens in with_rows], dtype=np.int64),
        grad=-np.concatenate(weights, dtype=np.float32),
        grad_entropies=-np.concatenate(entropy_weights, dtype=np.float32) if weighs_entropy else None,
    )


def packs_of(
    sequences: Sequence[Sequence[int]],
    weights: Sequence[np.ndarray],
    pack_tokens: int,
    entropy_weights: Sequence[np.ndarray] = (),
    *,
    share_prefixes: bool = False,
) -> list[Pack]:
    """Return the `pack_of` each group that `sequences_by_pack` finds."""
    by_pack = sequences_by_pack(sequences, pack_tokens, share_prefixes=share_prefixes)
    parts = [slice(indices.start, indices.stop) for indices in by_pack]
    return [
        pack_of(sequences[part], weights[part], entropy_weights[part], share_prefixes=share_prefixes) for part in parts
    ]
