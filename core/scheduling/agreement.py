"""What the DP replicas do in a step: graph or eager, the padded size, split or not."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from samesum.core.settings.settings import Settings


class Load(NamedTuple):
    """One replica's work in a step. An idle replica has no tokens, and counts as decoding."""

    tokens: int
    decode: bool  # every sequence has one token
    adapted: bool = False  # some row has an adapter


class Decision(NamedTuple):
    """How one replica runs a step."""

    graph: bool
    split: bool  # into two micro-batches, for dual-batch overlap
    rows: int  # this replica's tokens, with padding
    most: int  # the rows of the fullest replica that it talks to; with none, nobody runs
    adapted: bool = False  # some row of those replicas has an adapter, so the layers run with theirs

    @property
    def batches(self) -> list[tuple[int, int]]:
        """Return `rows` and `most` for each micro-batch."""
        if self.split:
            first = self.rows // 2
            second = self.rows - first
            return [(first, first), (second, second)]
        return [(self.rows, self.most)] if self.most else []


def decide(loads: Sequence[Load], replica: int, settings: Settings) -> Decision:
    """Decide how a replica runs a step, from the loads of all replicas.

    Only expert parallelism makes replicas talk. Then all get the same decision, apart from `rows` if it is unpadded.
    A graph's split follows its padded size, so each size has one graph. A half may be all padding.
    """
    tokens = loads[replica].tokens
    if not settings.enable_expert_parallel:
        loads = [loads[replica]]
    most = max(load.tokens for load in loads)
    all_decode = all(load.decode for load in loads)

    sizes = settings.capture_sizes
    graph = all_decode and 0 < most <= max(sizes, default=0)
    if graph:
        most = sizes[bisect_left(sizes, most)]

    threshold = settings.dbo_decode_token_threshold if all_decode else settings.dbo_prefill_token_threshold
    split = settings.enable_dbo and most >= max(threshold, 2)
    rows = most if graph or split else tokens
    return Decision(graph, split, rows, most, adapted=any(load.adapted for load in loads))
