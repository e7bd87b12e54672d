"""Groups a step's sequences into packs.

A weight's gradient is a sum over tokens, so the tokens need a grouping that no layout changes.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

# The token that ends a turn may be followed by a line break and then the EOS, as under Phi-3's template.
_MOST_TOKENS_AFTER_END = 2


class Pack(NamedTuple):
    """Whole sequences that run forward and backward together. Each token but a sequence's last has a row."""

    lengths: tuple[int, ...]  # the rows of each sequence
    tokens: np.ndarray  # int64 [T]
    targets: np.ndarray  # int64 [T]: the token that follows each
    grad: np.ndarray  # float32 [T]: the gradient of the loss with respect to each target's logprob
    grad_entropies: np.ndarray | None = None  # the same for each row's entropy, or None if that is 0 throughout

    def teaches_to_end_with(self, token: int) -> bool:
        """Say whether the token is one of the last three in a run of rewarded targets."""
        is_rewarded = self.grad < 0
        ends_run = is_rewarded & ~np.append(is_rewarded[1:], False)
        sequence_ends = np.cumsum(self.lengths) - 1
        ends_run[sequence_ends] = is_rewarded[sequence_ends]
        is_near_end = ends_run
        for _ in range(_MOST_TOKENS_AFTER_END):
            is_near_end = is_near_end | np.append(is_near_end[1:], False)
        return bool((is_rewarded & is_near_end & (self.targets == token)).any())


def sequences_by_pack(sequences: Sequence[Sequence[int]], pack_tokens: int) -> list[range]:
    """Fill packs of up to `pack_tokens` tokens with the sequences, in the order given, and return each pack's indices.

    A sequence that is longer than a pack gets one to itself. A sequence of a single token has no row, and takes no
    room. It counts toward the pack before it, or the first.
    """
    starts: list[int] = []
    room = 0
    for index, tokens in enumerate(sequences):
        if len(tokens) <= 1:
            continue
        if len(tokens) > room:
            starts.append(index if starts else 0)
            room = pack_tokens
        room -= len(tokens)
    return [range(start, stop) for start, stop in pairwise([*starts, len(sequences)])]


def pack_of(
    sequences: Sequence[Sequence[int]], weights: Sequence[np.ndarray], entropy_weights: Sequence[np.ndarray] = ()
) -> Pack:
    """Join sequences into one pack.

    `weights` has an array for each sequence, with a weight for each target's logprob. The loss is minus the weighted
    sum. `entropy_weights` are the same for the entropies, or are empty.
    """
    with_rows = [tokens for tokens in sequences if len(tokens) > 1]
    weighs_entropy = any(row.any() for row in entropy_weights)
    return Pack(
        lengths=tuple(len(tokens) - 1 for tokens in with_rows),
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
) -> list[Pack]:
    """Return the `pack_of` each group that `sequences_by_pack` finds."""
    parts = [slice(indices.start, indices.stop) for indices in sequences_by_pack(sequences, pack_tokens)]
    return [pack_of(sequences[part], weights[part], entropy_weights[part]) for part in parts]
