"""What the DP replicas do in a step: graph or eager, the padded size, split or not."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from samesum.core.settings.settings import Settings


class Load(NamedTuple):
    """One replica's work. An idle one has no tokens, and counts as decoding."""

    tokens: int
    decode: bool  # every sequence has one token


class Decision(NamedTuple):
    graph: bool
    split: bool
    rows: int  # this replica's tokens, with padding
    most: int  # the rows of the fullest replica that it talks to; with none, nobody runs

    @property
    def batches(self) -> list[tuple[int, int]]:
        """`rows` and `most` for each micro-batch."""
        if self.split:
            return [(self.rows // 2,) * 2, (self.rows - self.rows // 2,) * 2]
        return [(self.rows, self.most)] if self.most else []


def decide(loads: Sequence[Load], replica: int, settings: Settings) -> Decision:
    """Only expert parallelism makes replicas talk. Then all get the same decision, apart from `rows` if unpadded.

    A graph's split follows its padded size, so each size has one graph. A half may be all padding.
    """
    own = loads[replica]
    loads = loads if settings.enable_expert_parallel else [own]
    most, decode = max(load.tokens for load in loads), all(load.decode for load in loads)
    sizes = settings.capture_sizes
    if graph := decode and 0 < most <= max(sizes, default=0):
        most = sizes[bisect_left(sizes, most)]
    threshold = settings.dbo_decode_token_threshold if decode else settings.dbo_prefill_token_threshold
    split = settings.enable_dbo and most >= max(threshold, 2)
    return Decision(graph, split, most if graph or split else own.tokens, most)
