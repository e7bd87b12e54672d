"""Runs the steps of a softmax over a split vocabulary, with the two exchanges between the ranks."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from samesum.core.model.shards import vocabulary_borders
from samesum.core.scheduling.memory import GPU_LOGITS
from samesum.torch_backend.ops.collectives.all_gather import all_gather
from samesum.torch_backend.ops.vocabulary.best_logit import best_logit
from samesum.torch_backend.ops.vocabulary.entropy_terms import entropy_terms
from samesum.torch_backend.ops.vocabulary.softmax_terms import softmax_terms
from samesum.torch_backend.ops.vocabulary.tempered_terms import tempered_terms

# The most logits to hold at a time, counted over the whole vocabulary, by the type of device.
LOGIT_ELEMENTS = {"cpu": 1 << 23, "cuda": GPU_LOGITS}
_ROW_TILE = 128


def in_pieces(vocabulary: int, *by_row: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Cut the tensors alike into pieces of so few rows that their logits fit in memory. There is at least one piece."""
    max_rows = max(LOGIT_ELEMENTS[by_row[0].device.type] // vocabulary, 1)
    if by_row[0].shape[0] <= max_rows:
        return iter([by_row])
    rows_in_whole_tiles = max_rows // _ROW_TILE * _ROW_TILE
    return zip(*(x.split(rows_in_whole_tiles or max_rows) for x in by_row), strict=True)


class SplitSoftmax(NamedTuple):
    """Takes a softmax of logits [T V/r] that are split between the ranks. All ranks get the same results."""

    first: int = 0  # the token at which this rank's logits start
    ranks: int = 1
    channel: str = ""

    def gathered(self, x: Tensor) -> Tensor:
        """Stack every rank's `x`: [T ...] -> [ranks T ...]."""
        if self.ranks == 1:
            return x[None]
        return all_gather(x, rows=None, group=self.channel, dim=0).view(self.ranks, *x.shape)

    def whole(self, logits: Tensor, vocabulary: int) -> Tensor:
        """Gather all ranks' logits, whose widths may differ: [T V/r] -> [T V]."""
        if self.ranks == 1:
            return logits
        widths = [stop - start for start, stop in pairwise(vocabulary_borders(vocabulary, self.ranks))]
        shards = self.gathered(pad(logits, (0, max(widths) - logits.shape[1])))
        return torch.cat([shard[:, :width] for shard, width in zip(shards, widths, strict=True)], dim=1)

    def best(self, logits: Tensor) -> Tensor:
        """Return each row's largest ranking key over the whole vocabulary, as int64 [T]."""
        local_best = best_logit(logits, self.first)
        return local_best if self.ranks == 1 else self.gathered(local_best).amax(0)

    def summed(self, terms: Tensor) -> Tensor:
        """Sum the integers `terms` over the ranks."""
        return terms if self.ranks == 1 else self.gathered(terms).sum(0)

    def terms(self, logits: Tensor, best: Tensor, tokens: Tensor) -> Tensor:
        """Return `softmax_terms` summed over the ranks, the int64 [T 2] that `logprobs` takes."""
        return self.summed(softmax_terms(logits, best=best, tokens=tokens, first=self.first))

    def entropy_terms(self, logits: Tensor, best: Tensor, scales: Tensor, inverse_temperatures: Tensor) -> Tensor:
        """Return `entropy_terms` summed over the ranks."""
        return self.summed(entropy_terms(logits, best, scales, inverse_temperatures))

    def tempered(self, logits: Tensor, best: Tensor, tokens: Tensor, temperature: float) -> Tensor:
        """Return what `terms` does, for a softmax at this temperature."""
        if temperature == 1:
            return self.terms(logits, best, tokens)
        return self.summed(tempered_terms(logits, best=best, tokens=tokens, first=self.first, temperature=temperature))
