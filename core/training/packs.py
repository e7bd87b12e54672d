"""Groups a step's sequences into packs.

A weight's gradient is a sum over tokens, so the tokens need a grouping that no layout changes.
"""

from collections.abc import Sequence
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


def packs_of(sequences: Sequence[Sequence[int]], weights: Sequence[np.ndarray], pack_tokens: int) -> list[Pack]:
    """Fill packs of up to `pack_tokens` tokens with the sequences, in the order given.

    `weights` has an array for each sequence, with a weight for each target's logprob. The loss is minus the weighted
    sum. A sequence that is longer than a pack gets one to itself, and a sequence of a single token is left out.
    """
    indices_by_pack: list[list[int]] = []
    room = 0
    for index, tokens in enumerate(sequences):
        if len(tokens) <= 1:
            continue
        if len(tokens) > room:
            indices_by_pack.append([])
            room = pack_tokens
        indices_by_pack[-1].append(index)
        room -= len(tokens)
    return [
        Pack(
            lengths=tuple(len(sequences[index]) - 1 for index in indices),
            tokens=np.concatenate([sequences[index][:-1] for index in indices], dtype=np.int64),
            targets=np.concatenate([sequences[index][1:] for index in indices], dtype=np.int64),
            grad=-np.concatenate([weights[index] for index in indices], dtype=np.float32),
        )
        for indices in indices_by_pack
    ]
