"""A weight's gradient is a sum over tokens, so the tokens need a grouping that no layout changes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# The token that ends a turn may be followed by a line break and then the EOS, as under Phi-3's template.
_MOST_TOKENS_AFTER_END = 2


class Pack(NamedTuple):
    """Whole sequences, with a row for each token but the last."""

    lengths: tuple[int, ...]  # in rows
    tokens: np.ndarray  # int64 [T]
    targets: np.ndarray  # int64 [T]
    grad: np.ndarray  # float32 [T]: the loss's, by the targets' logprobs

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
    """In the order given. A longer sequence is a pack by itself, and one of a single token is left out."""
    groups: list[list[int]] = []
    room = 0
    for index, tokens in enumerate(sequences):
        if len(tokens) > 1:
            if len(tokens) > room:
                groups, room = [*groups, []], pack_tokens
            groups[-1].append(index)
            room -= len(tokens)
    return [
        Pack(
            tuple(len(sequences[index]) - 1 for index in group),
            np.concatenate([sequences[index][:-1] for index in group], dtype=np.int64),
            np.concatenate([sequences[index][1:] for index in group], dtype=np.int64),
            -np.concatenate([weights[index] for index in group], dtype=np.float32),
        )
        for group in groups
    ]
