"""One forward pass, as both backends take it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from samesum.core.numerics.constants import KEY_BLOCK
from samesum.core.numerics.formats import ceil_div
from samesum.core.serving.sampling import Draw


@dataclass(frozen=True)
class Chunk:
    """Consecutive tokens of one sequence, whose earlier tokens are in the cache."""

    start: int  # the position of the first token
    tokens: tuple[int, ...]
    targets: tuple[int, ...]  # for each token, whose logprob is wanted next: a token, BEST_TOKEN or NO_TARGET
    pages: tuple[int, ...]  # the sequence's pages of the KV cache
    draw: Draw | None = None  # samples the last token's BEST_TOKEN instead

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)


class StepOutput(NamedTuple):
    """One entry for each token of the step that has a target."""

    tokens: np.ndarray  # int64: the target, with BEST_TOKEN resolved
    logprobs: np.ndarray  # float32
    best: np.ndarray  # int64: the most likely token
    hidden: np.ndarray | None = None  # [rows, D] after the final norm, if asked for


class CacheSize(NamedTuple):
    pages: int
    longest: int  # tokens in the longest sequence

    @property
    def tokens(self) -> int:
        return self.pages * KEY_BLOCK


class Runner(Protocol):
    def step(self, chunks: Sequence[Chunk], *, keep_hidden: bool = False) -> StepOutput: ...

    def finish(self) -> None:
        """Returns when the other DP replicas have no steps left either."""


def pages_for(tokens: int) -> int:
    return ceil_div(tokens, KEY_BLOCK)
