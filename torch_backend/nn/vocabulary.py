"""The two ends of a model. Each rank holds some rows of the vocabulary."""

import torch
from torch import Tensor

from samesum.core.errors import InputError, require_positive, require_positive_number
from samesum.core.numerics.constants import MAX_VOCABULARY, fp32
from samesum.torch_backend import ops
from samesum.torch_backend.nn.layout import Layer, Layout, require_rows, times
from samesum.torch_backend.ops.checked.vocabulary import checked_tokens
from samesum.torch_backend.ops.gradients import tie
from samesum.torch_backend.ops.vocabulary.split_softmax import SplitSoftmax, in_pieces


class Table(Layer):
    def __init__(self, vocabulary: int, width: int, *, scale: float = 1.0, layout: Layout | None = None) -> None:
        super().__init__(layout)
        self.vocabulary, self.width = (
            require_positive("the vocabulary", vocabulary),
            require_positive("the width", width),
        )
        if self.vocabulary > MAX_VOCABULARY:
            raise InputError(f"the vocabulary is {vocabulary}; the limit is {MAX_VOCABULARY}")
        self.rows, self.scale = (
            self.layout.shard.vocabulary(self.vocabulary),
            fp32(require_positive_number("scale", scale)),
        )
        self.first, self.weight = self.rows.start, self.layout.parameter(len(self.rows), self.width)

    def extra_repr(self) -> str:
        return f"{self.vocabulary} x {self.width}, held: {list(self.weight.shape)}"


class Embedding(Table):
    """`scale` multiplies the result."""

    def forward(self, tokens: Tensor) -> Tensor:
        """[T] -> [T D], on every rank"""
        if self.layout.checked:
            tokens = checked_tokens("the tokens", tokens, self.vocabulary, self.layout.device)
        return self.layout.all_reduce(times(ops.embed(tokens, self.weight, self.first), self.scale))


class Head(Table):
    """`scale` multiplies the logits. `head.weight = embedding.weight` ties it."""

    def forward(self, hidden: Tensor) -> Tensor:
        """[T D] -> float32 [T V/r]: the logits of the tokens `rows`"""
        require_rows(self, hidden, self.width, flat=True)
        return times((ops.logits if self.layout.invariant else ops.library_logits)(hidden, self.weight), self.scale)

    def logprobs(self, hidden: Tensor, targets: Tensor, *, temperature: float = 1.0) -> Tensor:
        """[T D], [T] -> float32 [T], on every rank"""
        require_rows(self, hidden, self.width, flat=True)
        if self.layout.checked:
            targets = checked_tokens("the targets", targets, self.vocabulary, self.layout.device, hidden.shape[0])
        parts = [
            softmax_of(self).of_targets(self(rows), wanted, temperature)
            for rows, wanted in in_pieces(self.vocabulary, hidden, targets)
        ]
        return tie(torch.cat(parts), [hidden, self.weight], "logprobs")


def softmax_of(head: Head) -> SplitSoftmax:
    return SplitSoftmax(head.first, head.layout.size, head.layout.channel)
