"""The steps of a softmax in sequence, with the two exchanges between the ranks."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from samesum.core.scheduling.memory import GPU_LOGITS
from samesum.torch_backend.ops.collectives.all_gather import all_gather
from samesum.torch_backend.ops.vocabulary.best_logit import best_logit
from samesum.torch_backend.ops.vocabulary.softmax_terms import softmax_terms
from samesum.torch_backend.ops.vocabulary.tempered_terms import tempered_terms

LOGIT_ELEMENTS = {"cpu": 1 << 23, "cuda": GPU_LOGITS}  # of the whole vocabulary, held at a time


def in_pieces(vocabulary: int, *by_row: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Of so few rows that their logits can be held. There is at least one."""
    at_once = max(LOGIT_ELEMENTS[by_row[0].device.type] // vocabulary, 1)
    if by_row[0].shape[0] <= at_once:
        return iter([by_row])
    whole_tiles = at_once // 128 * 128
    return zip(*(x.split(whole_tiles or at_once) for x in by_row), strict=True)


class SplitSoftmax(NamedTuple):
    """This rank's logits start at token `first`."""

    first: int = 0
    ranks: int = 1
    channel: str = ""

    def gathered(self, own: Tensor) -> Tensor:
        """[T ...] -> [ranks T ...]"""
        return own[None] if self.ranks == 1 else all_gather(own, None, self.channel, 0).view(self.ranks, *own.shape)

    def best(self, logits: Tensor) -> Tensor:
        """[T V/r] -> `best_logit`'s maximum over the ranks"""
        own = best_logit(logits, self.first)
        return own if self.ranks == 1 else self.gathered(own).amax(0)

    def summed(self, terms: Tensor) -> Tensor:
        return terms if self.ranks == 1 else self.gathered(terms).sum(0)

    def terms(self, logits: Tensor, best: Tensor, tokens: Tensor) -> Tensor:
        return self.summed(softmax_terms(logits, best, tokens, self.first))

    def tempered(self, logits: Tensor, best: Tensor, tokens: Tensor, temperature: float) -> Tensor:
        """As `terms`."""
        if temperature == 1:
            return self.terms(logits, best, tokens)
        return self.summed(tempered_terms(logits, best, tokens, self.first, temperature))
